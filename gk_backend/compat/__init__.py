"""Every use of a private PyTorch or Triton name."""

import torch

from gk_backend.compat.versions import OLDEST_TORCH, require

# Before any of those names is imported, since an older PyTorch lacks some.
require("torch", torch.__version__, OLDEST_TORCH)
