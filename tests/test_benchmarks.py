"""The benchmarks run, and refuse to time a wrong result."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import chart
from contender import Contender
from gpu_check import problems
from kernel_checks import CHECKS
from race import race, speedup
from worker import Worker
from workloads import WORKLOADS, Size

BENCHMARKS = Path(__file__).resolve().parent.parent / "benchmarks"
TINY = Size(0.002)


def run_script(name, *arguments):
    done = subprocess.run([sys.executable, BENCHMARKS / name, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_gives_finite_results_on_both_sets_of_contents(name):
    work = WORKLOADS[name]
    contender = Contender(*work.build(TINY), work.train)
    assert all(tensor.isfinite().all() for tensor in contender.observed() + contender.observed_anew())


def test_race_reports_every_contender(tmp_path):
    out = tmp_path / "race.json"
    printed = run_script("race.py", "gcn", "--backends=eager,graphkernel", "--scale=0.002", f"--json={out}")
    rows = json.loads(out.read_text())["gcn"]
    assert {name for name, row in rows.items() if "ms" in row} == {"eager", "graphkernel", "csr", "floor"}
    assert "segment: graphkernel is" in printed


def test_the_chart_and_its_table_compare_with_the_better_peer(tmp_path):
    times = {"eager": 8, "inductor": 6, "graphkernel": 2, "floor": 0.5}
    results = {"gcn": {name: {"ms": ms, "peak_mb": 10 * ms} for name, ms in times.items()}}
    chart.draw(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    cells = [cell.strip() for cell in chart.table(results).splitlines()[-1].strip("|").split("|")]
    assert cells == ["`gcn`", "8", "6", "2", "3.00x", "4.0x", "20 / 60"]


def slightly_wrong(graph, _example_inputs):
    return lambda *args: [result * 1.001 for result in graph(*args)]


def remembers_its_first_answer(graph, example_inputs):
    answer = graph(*example_inputs)
    return lambda *_: answer


@pytest.mark.parametrize("cheat", [slightly_wrong, remembers_its_first_answer])
def test_race_does_not_time_a_wrong_result(cheat):
    rows = race(WORKLOADS["bias_gelu"], TINY, ["eager", cheat], rounds=1)
    assert rows[cheat].keys() == {"failed"}
    assert "wrong result" in rows[cheat]["failed"]
    assert speedup({"bias_gelu": rows}, cheat, ["eager"]) == 0


def test_worker_outlives_a_crash_and_stops_a_hang():
    worker = Worker(set_up=dict)
    try:
        assert worker.run(partial(os._exit, 3), timeout=300) == {"failed": "the process died with status 3"}
        assert worker.run(partial(dict, launches=1), timeout=300) == {"launches": 1}
        assert "ValueError" in worker.run(partial(int, "one"), timeout=300)["failed"]
        assert worker.run(partial(time.sleep, 3600), timeout=0) == {"timed_out_s": 0}
    finally:
        worker.stop()


def test_an_unreached_check_is_a_problem_and_an_unreached_race_is_not():
    unreached = {"skipped": "not reached"}
    checks = {"passed": {"launches": 1}, "unreached check": unreached}
    races = {"unreached race": unreached, "lost": {"eager": {"ms": 1}, "graphkernel": {"failed": "wrong result"}}}
    assert problems({"checks": checks, "races": races}) == ["unreached check", "lost"]


@pytest.mark.slow
def test_gpu_check_on_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    out = tmp_path / "results.json"
    run_script("../tools/gpu_check.py", "--interpret", "--budget=1200", f"--out={out}")
    results = json.loads(out.read_text())
    assert {name for name, result in results["checks"].items() if result["launches"]} == CHECKS.keys()
    assert "ms" in results["races"]["gcn[bfloat16]"]["graphkernel"]


@pytest.mark.gpu
def test_gpu_check_on_the_gpu(tmp_path):
    out = tmp_path / "results.json"
    run_script("../tools/gpu_check.py", *CHECKS, f"--out={out}")
    assert json.loads(out.read_text())["card"] == torch.cuda.get_device_name()
