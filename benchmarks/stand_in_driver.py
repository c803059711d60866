"""A CUDA driver that runs nothing, under Triton's real launcher. Installing it lasts as long as the process."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from gk_backend.compat import triton_compiler


class StandIn(threading.local):
    """Two devices. As in PyTorch, each thread has its own current device and streams."""

    device, stream = 0, 0x500

    def install(self) -> ctypes.CDLL:
        self.folder = tempfile.TemporaryDirectory()
        path, source = Path(self.folder.name, "libcuda.so.1"), Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", source, "-o", path], check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = self.folder.name
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        driver = CudaDriver()
        driver.get_current_device = torch.cuda.current_device = lambda: self.device
        driver.get_current_stream = lambda device: self.stream + device
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        torch.cuda.device = self.switched_to
        triton_compiler.device_queries = lambda: (driver.get_current_device, driver.get_current_stream)
        return library

    @contextmanager
    def switched_to(self, device: int | torch.device) -> Iterator[None]:
        before, self.device = self.device, device if isinstance(device, int) else device.index
        yield
        self.device = before
