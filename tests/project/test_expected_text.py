"""Every pass has cases of its IR before and after, and a stale file of expected text fails."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from expected import Expected
from pass_cases import AFTER
from support import explain_strictly

TESTS = Path(__file__).parents[1]


def test_every_pass_has_a_case_that_it_changes():
    (graph,) = explain_strictly(lambda x: x + 1, torch.ones(3)).graphs
    _, *passes = graph.texts
    changing = {path.parent.name for path in TESTS.glob("**/expected/*/*/*.txt") if AFTER in path.read_text()}
    assert passes and not set(passes) - changing, "add a case, as tests/passes/test_graph_passes.py does"


def test_every_folder_of_expected_text_has_its_test_file():
    owned = {Expected.of(test_file, rewrites=False).folder for test_file in TESTS.rglob("test_*.py")}
    assert set(TESTS.glob("**/expected/*")) <= owned


@pytest.mark.parametrize(
    "check, complaint",
    [
        (lambda kept: kept.check("a.txt", "one\nthree\n"), r"-two\n\+three"),
        (lambda kept: kept.check("a.txt", "one\ntwo"), "make expected"),
        (lambda kept: kept.check("new/b.txt", "one\n"), "b.txt is missing"),
        (lambda kept: kept.check_no_others(["b.txt"]), "No test reads:\n.*a.txt"),
    ],
    ids=["other text", "no last newline", "missing", "orphaned"],
)
def test_a_stale_file_fails_until_it_is_rewritten(check, complaint, tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    kept = Expected(tmp_path, rewrites=False)
    with pytest.raises(pytest.fail.Exception, match=complaint):
        check(kept)
    check(replace(kept, rewrites=True))
    check(kept)
