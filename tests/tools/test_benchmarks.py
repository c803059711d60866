"""The benchmarks run, and refuse to time a wrong result."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import chart
import decoding
import demo
import whole_programs
from contender import Contender
from programs import PROGRAMS
from race import race, speedup, summary
from referee import WrongValues, referee
from workloads import WORKLOADS, Size

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"
TINY = Size(0.002)
VISION = ["resnet18", "resnet18_train", "efficientnet_b0", "mnasnet1_0", "convnext_tiny", "vit"]


def run_script(name, *arguments):
    done = subprocess.run([sys.executable, BENCHMARKS / name, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow("|".join([*VISION, "gpt_train"]))
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_gives_finite_results_on_both_sets_of_contents(name):
    work = WORKLOADS[name]
    contender = Contender(*work.build(TINY), work.train)
    assert all(tensor.isfinite().all() for tensor in contender.observed() + contender.observed_anew())


@pytest.mark.slow
@pytest.mark.parametrize("name", VISION)
def test_the_referee_notices_one_wrong_layer_of_a_vision_model(name):
    work = WORKLOADS[name]
    model, images = work.build(TINY)
    check = referee(model, images, work.train, TINY.dtype)
    layers = [part for part, layer in model.named_modules() if type(layer) in (torch.nn.Conv2d, torch.nn.Linear)]
    for part in layers[0], layers[len(layers) // 2], layers[-2]:
        wrong = Contender(model, images, work.train)
        wrong.fn.get_submodule(part).register_forward_hook(lambda _layer, _inputs, y: y + 0.01 * y.roll(1, 1))
        with pytest.raises(WrongValues, match="call 1"):
            check(wrong.observed() + wrong.observed_anew())


def test_race_reports_every_contender(tmp_path):
    out = tmp_path / "race.json"
    printed = run_script("race.py", "gcn", "--backends=eager,graphkernel", "--scale=0.002", f"--json={out}")
    rows = json.loads(out.read_text())["gcn"]
    assert {name for name, row in rows.items() if "ms" in row} == {"eager", "graphkernel", "csr", "floor"}
    assert "segment: graphkernel is" in printed


def test_the_summary_gives_geometric_means_of_speed_and_memory():
    figures = {
        "one": {"eager": (8, 40), "inductor": (4, 80), "ours": (2, 10)},
        "two": {"eager": (8, 5), "inductor": (9, 6), "ours": (1, 5)},
    }
    results = {
        work: {name: {"ms": ms, "peak_mb": mb} for name, (ms, mb) in rows.items()} for work, rows in figures.items()
    }
    expected = "edge: ours is 4.00x as fast as the best of eager, inductor, in 0.50x the lowest peak memory"
    assert summary("edge", results, "ours", ["eager", "inductor"]) == expected


def test_the_microkernel_is_timed_at_each_width():
    printed = run_script("microkernel.py", "--widths", "8", "20", "--rounds=1").splitlines()
    assert [(line.split()[0], line.count("%")) for line in printed[-2:]] == [("8", 4), ("20", 4)]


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


def test_constant_indices_are_declared_anew_when_the_referee_rewrites_them():
    rows = race(WORKLOADS["gcn"], Size(0.02), ["graphkernel"], rounds=1, constant_indices=True)
    assert "ms" in rows["graphkernel"], rows


@pytest.mark.slow("^(?!small_graph_batches)")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_whole_program_is_right(name, tmp_path):
    run_script("whole_programs.py", name, "--scale=0.05", "--checked=2", f"--json={tmp_path / 'figures.json'}")
    assert json.loads((tmp_path / "figures.json").read_text())[name]["speedup"] > 0


def test_a_whole_program_is_checked_result_by_result():
    want = [torch.full((3,), 100.0), torch.ones(3)]
    whole_programs.check([each.clone() for each in want], want)
    with pytest.raises(WrongValues, match="result 1 is off"):
        whole_programs.check([want[0], 1.01 * want[1]], want)


@pytest.mark.slow
def test_the_demo_ends_with_its_figures():
    *_, results, speed, memory, compile_time = run_script("demo.py").splitlines()
    assert "eager's within" in results and "ms a step" in speed and "MB" in memory and "Compile time" in compile_time


def test_the_demo_refuses_a_wrong_result_in_a_later_step():
    with pytest.raises(WrongValues):
        demo.compare(lambda _: [torch.ones(3)], lambda number: [torch.ones(3) + (number == demo.STEPS[-1])], "cpu")


@pytest.mark.slow
def test_decoding_gives_eagers_tokens():
    arguments = "--backends=eager,graphkernel", "--layers=1", "--tokens=4", "--rounds=1", "--dtypes=float32"
    assert run_script("decoding.py", "distilbert/distilgpt2", *arguments).count("4 of 4") == 2


def test_a_decoded_token_may_differ_from_eagers_only_in_a_tie():
    want = torch.tensor([[[8.0, 8.0, 1.0]], [[1.0, 2.0, 3.0]]])
    assert decoding.same_tokens(want + torch.tensor([0, 1e-6, 0]), want) == 1
    with pytest.raises(WrongValues):
        decoding.same_tokens(-want, want)
