"""Launches CUDA kernels through Triton's real launcher into a stand-in driver, and prints what arrived as JSON.

It replaces the driver for good, so it runs as a process of its own.
"""

import ctypes
import json
import threading
from dataclasses import dataclass
from unittest import mock

import torch

import triton_kernels as kernels
from stand_in_driver import LaunchCallback, StandIn
from triton_kernels import ROWS, WIDTH, source_of

C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float, "fp64": ctypes.c_double}


@dataclass
class DeviceTensor:
    """All that a launch may ask of a CUDA tensor."""

    address: int
    device: int = 0

    def data_ptr(self):
        return self.address

    def get_device(self):
        return self.device


def main():
    cuda, arrivals, argument_types = StandIn(), [], []
    library = cuda.install()

    @LaunchCallback
    def on_launch(config, function, arguments):
        config = config.contents
        values = [kind.from_address(arguments[position]).value for position, kind in enumerate(argument_types)]
        shape = {"grid": list(config.grid), "block": list(config.block), "shared": config.shared_bytes}
        arrivals.append(
            {**shape, "stream": config.stream, "device": cuda.device, "code": function, "arguments": values}
        )

    ctypes.c_void_p.in_dll(library, "report_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value

    def built(kernel):
        argument_types[:] = [C_TYPES.get(kind, ctypes.c_uint64) for _, kind in source_of(kernel).launch.types]
        return kernels.built(kernel)

    def launches(run, *tensors):
        arrivals.clear()
        run(*tensors)
        return list(arrivals)

    def from_another_thread(*tensors):
        def work():
            cuda.stream = 0x900
            run(*tensors)

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    softmax = built(kernels.softmax(ROWS, WIDTH).kernel("cuda:0", rows=5000, width=768))
    run, x, y = softmax((5000, 768)), DeviceTensor(0x7F0000001000), DeviceTensor(0x7F0000002000)
    seen = {
        "aligned": launches(run, x, y),
        "misaligned": launches(run, DeviceTensor(x.address + 4), y) + launches(run, DeviceTensor(x.address + 8), y),
        "other sizes": launches(softmax((77, 528)), x, y),
        "empty": launches(softmax((0, 768)), x, y),
        "other device": launches(run, DeviceTensor(x.address, 1), DeviceTensor(y.address, 1)),
        "other thread": launches(from_another_thread, x, y),
    }
    for dtype in (torch.float64, torch.bfloat16, torch.int64, torch.bool):
        scaled = built(kernels.scaled_by_host(ROWS, dtype).kernel("cuda:0", rows=2**31 + 5))
        factor = torch.tensor(2**40 + 0.1, dtype=torch.float64).to(dtype)
        seen[str(dtype)] = launches(scaled((2**31 + 5,)), x, factor, y)
    packed = built(kernels.doublings([1000, None, 300]).kernel("cuda:0"))
    seen["packed"] = launches(packed(()), *[x, y] * 3)
    with mock.patch("triton.__version__", "99.0.0"):
        later = built(kernels.softmax(ROWS, WIDTH).kernel("cuda:0", rows=5000, width=768))
    seen["unknown release"] = launches(later((5000, 768)), x, y)
    seen["pointer queries"] = ctypes.c_int.in_dll(library, "pointer_queries").value
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
