"""The Program IR: buffers, launches and library calls, in order."""
