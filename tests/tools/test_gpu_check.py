"""gpu_check.py: what it runs first, what it survives, and how it judges."""

import json
import os
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

import card_pack
from card import results
from card.sections import Section, sections
from card.venue import Venue
from card.worker import Crew
from gpu_check import Run, selected
from kernel_checks import CHECKS
from stand_ins import HOLLOW, ON_PTX, TOOLS, output_of
from workloads import WORKLOADS

CARD, REHEARSAL = Venue("Some card", is_card=True), Venue("hollow")
GPU_CHECK = TOOLS / "gpu_check.py"
SEGMENT = [name for name, work in WORKLOADS.items() if work.group == "segment"]


def rows(eager=3.0, inductor=2.6, ours=2.0):
    figures = {"eager": eager, "inductor": inductor, "graphkernel": ours}
    return {name: {"ms": ms} if ms else {"failed": "wrong result"} for name, ms in figures.items()}


def test_the_races_that_decide_the_targets_follow_the_smoke_checks():
    smoke, targets, *_ = everything = sections(CARD)
    assert {"runs", "64-bit", "random bits", "segmented"} <= {
        kind for name in smoke.steps for kind in CHECKS[name].needs
    }
    assert {"gcn[float32]", "gcn[float32,constant]", "rope[float32]"} <= targets.steps.keys()
    assert targets.timed and targets.warm_ups.keys() == targets.steps.keys()
    assert sorted(name for each in everything if each.key == "checks" for name in each.steps) == sorted(CHECKS)


def test_words_select_sections_and_steps():
    smoke, targets, halves = selected(sections(CARD), ["smoke", "rope["])
    assert (smoke.steps.keys(), [*targets.steps, *halves.steps]) == (
        sections(CARD)[0].steps.keys(),
        ["rope[float32]", "rope[bfloat16]"],
    )
    with pytest.raises(ValueError, match="no section or step is named ropes"):
        selected(sections(CARD), ["smoke", "ropes"])


def test_targets_are_judged_against_the_better_peer():
    races = {f"{name}[float32{constant}]": rows() for name in SEGMENT for constant in ("", ",constant")}
    judged = results.standings(races, CARD)
    assert [(row["speedup"], row["target"], row["verdict"]) for row in judged.values()] == [
        (pytest.approx(1.3), 1.2, "met"),
        (pytest.approx(1.3), 1.5, "MISSED"),
    ]


@pytest.mark.parametrize(
    "gcn, venue, verdict",
    [
        (results.NOT_REACHED, CARD, "undecided, as races are missing"),
        (rows(inductor=None), CARD, "undecided, as a peer failed"),
        (rows(ours=None), CARD, "MISSED"),
        (rows(), REHEARSAL, "meaningless in a rehearsal"),
    ],
)
def test_a_target_is_met_only_by_every_race_on_a_card(gcn, venue, verdict):
    races = {f"{name}[float32]": rows() for name in SEGMENT} | {"gcn[float32]": gcn}
    assert results.standings(races, venue)["segment[float32]"]["verdict"] == verdict


def test_an_unreached_check_is_a_problem_and_an_unreached_race_is_not():
    checks = {"passed": {"launches": 1}, "unreached check": results.NOT_REACHED}
    races = {"unreached race": results.NOT_REACHED, "lost": rows(ours=None), "gcn[float32]": rows(inductor=None)}
    races["one_hub[float32]"] = rows(inductor=None)  # which decides no target
    found = {"checks": checks, "races": races}
    both = [Section("", "checks", checks, required=True), Section("", "races", races)]
    assert results.problems(found, both, CARD) == ["unreached check", "lost"]
    assert results.problems(found, both, REHEARSAL) == ["unreached check", "lost", "gcn[float32]"]


def test_a_rehearsals_file_is_not_taken_for_a_cards(tmp_path):
    results.write(path := tmp_path / "results.json", results.setting(REHEARSAL), REHEARSAL)
    assert json.loads(path.read_text()).keys() == {results.REHEARSED}
    assert results.read(path, REHEARSAL)["stand_in"] == "hollow"
    with pytest.raises(ValueError, match="another card"):
        results.read(path, CARD)
    assert results.CARD_RESULTS not in results.default_path(REHEARSAL).parents


class InProcess:
    def run(self, steps, alone=False):
        return ((name, step()) for name, step in steps.items())


def test_a_resumed_run_repeats_only_what_did_not_pass(tmp_path):
    earlier = {"checks": {"passed": {"run": 1}, "failed": {"failed": "why"}, "late": results.NOT_REACHED}}
    section = Section("checks", "checks", dict.fromkeys([*earlier["checks"], "new"], partial(dict, run=2)))
    Run(CARD, earlier, out := tmp_path / "results.json", InProcess()).everything([section])
    assert [result["run"] for result in json.loads(out.read_text())["checks"].values()] == [1, 2, 2, 2]


def test_nothing_follows_when_every_smoke_check_fails(tmp_path, capsys):
    smoke = Section("smoke", "checks", dict.fromkeys("ab", partial(dict, failed="no driver")))
    run = Run(CARD, {}, tmp_path / "results.json", InProcess())
    run.everything(both := [smoke, Section("later", "checks", {"c": dict})])
    run.summary(both, ["a", "b"])
    assert "1 steps were not reached" in capsys.readouterr().out
    assert run.results["checks"]["c"] == results.NOT_REACHED


def test_crew_outlives_a_crash_stops_a_hang_and_keeps_its_deadline():
    crew, hang = Crew(1, set_up=dict, seconds=900, step_seconds=300), {"hang": partial(time.sleep, 3600)}
    try:
        ended = dict(crew.run({"crash": partial(os._exit, 3), "fine": partial(dict, a=1), "bad": partial(int, "one")}))
        assert ended["crash"] == {"failed": "the process died with status 3"}
        assert ended["fine"] == {"a": 1}
        assert "ValueError" in ended["bad"]["failed"]
        crew.step_seconds = 0
        assert dict(crew.run(hang)) == {"hang": {"failed": "stopped after 0 s"}}
        crew.step_seconds, crew.deadline = 300, time.monotonic() + 0.1
        assert dict(crew.run({**hang, "late": dict})) == {}
    finally:
        crew.stop()


def test_a_missing_requirement_names_the_command_that_packs_it(tmp_path):
    assert {"platformdirs", "tabulate", "tqdm"} <= card_pack.requirements().keys()
    assert not {"torch", "triton"} & card_pack.requirements().keys()
    script = f"import card_pack, pathlib; card_pack.PACK = pathlib.Path({str(tmp_path)!r}); card_pack.use_pack()"

    def start():  # -S: with nothing installed
        return subprocess.run([sys.executable, "-S", "-E", "-c", script], cwd=TOOLS, capture_output=True, text=True)

    assert "platformdirs" in start().stderr and "make card-pack" in start().stderr
    for name in card_pack.requirements():
        (tmp_path / f"{name}.py").touch()
    assert start().returncode == 0


@pytest.mark.parametrize("stand_in", [HOLLOW, ON_PTX], ids=["hollow", "ptx"])
@pytest.mark.slow("ptx")
def test_rehearsal(stand_in, tmp_path):
    out, steps = tmp_path / "results.json", ("wide_scatter", "gcn[float32,constant]")
    printed = output_of(*stand_in, GPU_CHECK, *steps, "--workers=1", f"--out={out}").splitlines()
    assert all(line.startswith("[rehearsal] ") for line in printed[: -1 if stand_in is ON_PTX else None])
    assert not printed[-1].startswith("0 launches")
    found = json.loads(out.read_text())[results.REHEARSED]
    assert "64-bit" in found["checks"]["wide_scatter[float32]"]["kinds"]
    assert ("inductor" in found["races"]["gcn[float32,constant]"]) == (stand_in is HOLLOW)


@pytest.mark.gpu
def test_on_the_gpu(tmp_path):
    output_of(sys.executable, GPU_CHECK, "smoke", "checks", f"--out={tmp_path / 'results.json'}")
    assert json.loads((tmp_path / "results.json").read_text())["card"] == torch.cuda.get_device_name()
