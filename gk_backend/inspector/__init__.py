"""Reports on what the compiler did."""
