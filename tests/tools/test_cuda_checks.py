"""CUDA graphs and streams, on PyTorch's real CUDA build over a runtime that computes nothing."""

from stand_ins import HOLLOW, TOOLS, output_of


def test_the_eight_checks():
    assert output_of(*HOLLOW, TOOLS / "check_cuda.py").endswith("8 passed, 0 failed\n")
