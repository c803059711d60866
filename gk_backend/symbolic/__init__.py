"""Sizes as SymPy expressions, and the light index algebra used inside kernels."""
