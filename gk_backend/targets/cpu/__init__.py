"""Vectorised, threaded C++."""
