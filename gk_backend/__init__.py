from gk_backend.inspector.report import record
