"""A card's results become the cost model's figures, and nothing else does."""

import json
from dataclasses import asdict, replace

import pytest
import torch

pytest.importorskip("triton")

import calibrate
import gk_backend
from card import figures
from card.results import REHEARSED
from card.venue import Venue
from gk_backend.base import machine
from scatter_programs import layer, strategies_of


def results(**changes):
    measured = {**asdict(machine.H100), **changes}
    steps = {name: {"figure": measured[name]} for name in figures.steps(Venue("made up"))}
    return {"card": "a made-up card", "torch": "2.11", "triton": "3.6", "figures": steps}


def test_the_figures_of_a_card_steer_the_plans(tmp_path, monkeypatch):
    given, out = tmp_path / "card.json", tmp_path / "figures.json"
    given.write_text(json.dumps(results(atomic_sectors_per_second=1.23456e12)))
    monkeypatch.setattr("sys.argv", ["calibrate.py", str(given), f"--out={out}"])
    calibrate.main()
    card = machine.Machine(is_gpu=True, **json.loads(out.read_text())["figures"])
    assert card == replace(machine.H100, atomic_sectors_per_second=1.23e12)

    def strategies():
        edges = gk_backend.constant_index(torch.randint(20_000, (2, 300_000)))
        return strategies_of(gk_backend.explain(layer, torch.empty(20_000, 16), edges, options={"target": "triton"}))

    assert strategies() == {"segmented"}
    monkeypatch.setattr(machine, "H100", card)
    assert strategies() == {"atomic"}


@pytest.mark.parametrize(
    "given, complaint",
    [({REHEARSED: results()}, "not the results of a real card"), (results(launch_seconds=-1e-7), "launch_seconds")],
)
def test_a_rehearsal_or_a_failed_measurement_is_refused(given, complaint):
    with pytest.raises(ValueError, match=complaint):
        calibrate.figures_of(given)
