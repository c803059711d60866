"""A quick, seeded share of the fuzzer; `make fuzz` runs it for longer."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fuzz import Program


def test_random_programs_match_eager(target):
    @settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=True).map(Program))
    def matches(program):
        program.check(target)

    matches()
