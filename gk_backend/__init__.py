from gk_backend.inspector.recording import record
