"""Imports the package while the names in the arguments, each "module:attribute", are gone from PyTorch."""

import pkgutil
import sys
from importlib import import_module

import_module("torch._dynamo.backends.common")  # PyTorch's own modules need them
places = [target.rpartition("." if "." in target.partition(":")[2] else ":") for target in sys.argv[1:]]
for owner, name in [(pkgutil.resolve_name(owner), name) for owner, _, name in places]:
    if isinstance(owner, type):
        delattr(next(each for each in owner.__mro__ if name in vars(each)), name)
    elif vars(owner).pop(name, None) is None and hasattr(owner, name):  # an entry of a `config` module
        delattr(owner, name)

assert import_module("gk_backend.compat.patches").FAKE_OP.problem() == "is gone"
