"""A CUDA driver that runs nothing, under Triton's real launcher. Installing it lasts as long as the process."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
import threading
from pathlib import Path

import torch

LIBRARY = "libcuda.so.1"


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


#: The type of the driver's `report_launch`: it is given the configuration, the function and the arguments' addresses.
LaunchCallback = ctypes.CFUNCTYPE(None, ctypes.POINTER(LaunchConfig), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))


def under_hollow() -> ctypes.CDLL | None:
    """The driver and the runtime, if `hollow` started this process."""
    process = ctypes.CDLL(None)
    return process if hasattr(process, "hollow_waits") else None


def hollow_count(name: str) -> int:
    """One of the variables `hollow_NAME` of the driver or the runtime."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"hollow_{name}").value


class StandIn(threading.local):
    """Two devices for Triton, and none for PyTorch. As in PyTorch, each thread has its own device and streams."""

    device, stream = 0, 0x500

    def install(self) -> ctypes.CDLL:
        import triton
        from triton.backends.nvidia.driver import CudaDriver

        from gk_backend.compat import triton_compiler

        # PyTorch keeps its first answer, and must not hand the stand-in to the real CUDA runtime.
        torch.cuda.is_available()
        folder = tempfile.TemporaryDirectory()
        _folders.append(folder)
        path, source = Path(folder.name, LIBRARY), Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", source, "-o", path], check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = folder.name
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        if not hasattr(ctypes.CDLL(LIBRARY), "report_launch"):
            raise RuntimeError("this process has loaded a real CUDA driver, which the stand-in cannot replace")
        driver = CudaDriver()
        driver.get_current_device = torch.cuda.current_device = lambda: self.device
        driver.get_current_stream = lambda device: self.stream + device
        driver.get_device_capability = lambda device: divmod(int(os.environ.get("HOLLOW_CC", 90)), 10)
        triton.runtime.driver.set_active(driver)
        # Dynamo keeps a table by these functions, so they must be two.
        torch.cuda._exchange_device = lambda device: self._exchange_device(device)
        torch.cuda._maybe_exchange_device = lambda device: self._exchange_device(device)
        triton_compiler.device_queries = lambda: (driver.get_current_device, driver.get_current_stream)
        return library

    def _exchange_device(self, device: int) -> int:
        before, self.device = self.device, device
        return before


#: Triton links each launcher against the library, so its folder stays until the process ends.
_folders: list[tempfile.TemporaryDirectory[str]] = []
