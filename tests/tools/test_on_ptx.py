"""The command line of on_ptx.py, and the helpers that give tests the two stand-ins."""

import os
import textwrap

import pytest
import torch

from stand_ins import ON_PTX, from_ptx, output_of, under_hollow
from support import check, compile_strictly

DOUBLING = """
    import multiprocessing, os, torch

    def double(calls):
        compiled = torch.compile(lambda x: x * 2, backend="graphkernel", options={"strict": True, "target": "triton"})
        for _ in range(calls):
            assert compiled(torch.ones(4096)).sum() == 8192

    def double_and_vanish():
        double(2)
        os._exit(0)

    if __name__ == "__main__":
        child = multiprocessing.get_context("spawn").Process(target=double_and_vanish)
        child.start()
        child.join()
        double(1)
        raise SystemExit(child.exitcode)
"""


def script(folder, text, name="script.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name


def test_script_is_main_with_its_arguments_its_folder_and_its_status(tmp_path):
    script(tmp_path, "NAME = 'mine'", "worker.py")  # tools/ has a module of this name
    main = script(tmp_path, "import sys, worker; print(__name__, worker.NAME, sys.argv[1:]); sys.exit(7)")
    printed = output_of(*ON_PTX, main, "--counters", "-m", "x", status=7)
    assert printed == "__main__ mine ['--counters', '-m', 'x']\n0 launches from PTX\n"


def test_module_is_run():
    assert output_of(*ON_PTX, "-m", "base64", "-e", os.devnull) == "0 launches from PTX\n"


@pytest.mark.parametrize("text, status", [("raise ValueError", 1), ("import os; os.kill(os.getpid(), 9)", 137)])
def test_failure_keeps_its_status_and_the_last_line(text, status, tmp_path):
    assert output_of(*ON_PTX, script(tmp_path, text), status=status) == "0 launches from PTX\n"


def test_a_script_must_be_named():
    assert output_of(*ON_PTX, "--counters", status=2) == ""


def test_launches_of_child_processes_are_counted_and_counters_are_printed(tmp_path):
    lines = output_of(*ON_PTX, "--counters", script(tmp_path, DOUBLING)).splitlines()
    assert lines[-1] == "3 launches from PTX"
    loads = [line for line in lines if line.lstrip().startswith("ld.global")]
    assert len(loads) == 2  # each process prints a kernel once
    assert all(line.endswith(f" {4096 * 4 // 32} sectors, 100% used") for line in loads)


def counted_strided_copy():
    from ptx import device

    with device.counting() as launches:
        check(lambda x: x[::8] * 2, torch.randn(8 * 4096), target="triton", exact=True)
    return launches


def test_counters_show_a_strided_load():
    (counters,) = from_ptx(counted_strided_copy)
    loads, stores = counters.total("ld"), counters.total("st")
    assert (loads.accesses, loads.requests, loads.sectors, loads.share_used) == (4096, 4096 // 32, 4096, 1 / 8)
    assert (stores.sectors, stores.share_used) == (4096 // 8, 1)
    assert counters.total().sectors == loads.sectors + stores.sectors
    assert counters.total("atom", "red").requests == 0


def trace_for_the_first_time():
    check(lambda x: torch.cat((x, x)).sin(), torch.randn(5, 8), target="triton")


def test_dynamo_may_start_after_the_stand_in():
    """It then reads the functions of `torch.cuda` that the stand-in has replaced."""
    from_ptx(trace_for_the_first_time)


def gather_out_of_range():
    compile_strictly(lambda x, at: x[at] * 2, target="triton")(torch.randn(5, 8), torch.tensor([1, 5]))


def test_failed_device_assertion_is_a_runtime_error():
    with pytest.raises(RuntimeError, match="device-side assert triggered.*out of range"):
        from_ptx(gather_out_of_range)


def scaled_on_the_device(x, scales):
    from ptx import device

    device.install()
    compiled = compile_strictly(lambda x, scale: x * scale + 1)
    return [compiled(x.cuda(), scale).cpu() for scale in scales]


def test_both_stand_ins_together_compute_on_cuda_tensors_with_a_scalar_passed_by_value():
    x, scales = torch.randn(33, 70), [torch.tensor(2.5), torch.tensor(-0.1)]
    got = under_hollow(scaled_on_the_device, x, scales)
    torch.testing.assert_close(got, [x * scale + 1 for scale in scales], rtol=0, atol=0)
