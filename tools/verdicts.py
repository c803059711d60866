"""Runs named checks, and prints a line for each and a count."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from referee import describe


def run_all(checks: Iterable[tuple[str, Callable[[], object]]]) -> int:
    """Gives the exit status. A check fails by raising."""
    passed = failed = 0
    for name, run in checks:
        try:
            run()
            passed += 1
            print(f"ok     {name}", flush=True)
        except Exception as failure:
            failed += 1
            print(f"FAILED {name}: {describe(failure, 300)}", flush=True)
    print(f"{passed} passed, {failed} failed")
    return int(bool(failed))
