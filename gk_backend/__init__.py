from gk_backend.backend import record
