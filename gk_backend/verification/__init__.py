"""The `verify` option: each launch is held against the interpreter."""
