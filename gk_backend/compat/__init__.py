"""Every use of a private PyTorch name."""
