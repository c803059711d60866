"""Why a step takes the time that it does, in a sentence or two."""

from __future__ import annotations

from gk_backend.inspector.quantities import in_bytes, in_number, in_operations, in_percent, in_seconds
from gk_backend.inspector.timings import Outside, Part, Timing

#: A step that reaches this share of a limit is held back by it.
NEAR_A_LIMIT = 0.5
#: The same for rows that are gathered or scattered, as a share of a copy's speed.
BY_INDEX = 0.2
#: Starting a step takes much of this.
SHORT_SECONDS = 20e-6
_OUTSIDE = {
    str(Outside.PYTHON): "The time goes to Python or to another library, outside the compiled graphs.",
    str(Outside.AUTOGRAD): "The time goes to autograd itself, which orders a backward pass, or to clearing gradients.",
    str(Outside.OPTIMISER): "The time goes to the optimiser, which runs in eager.",
    str(Outside.CALLS): "The time goes to calling modules and compiled graphs: to guards, wrappers and allocation.",
}


def diagnosis(timing: Timing, is_measured: bool) -> str:
    if timing.name == str(Outside.OPS):
        subject = "In backward, it" if timing.is_backward else "It"
        return f"{subject} runs {in_number(timing.calls, 'op')} one by one, outside the compiled graphs."
    if timing.part in (Part.UNCOMPILED, Part.OVERHEAD):
        return _OUTSIDE[timing.name]
    return f"{_work(timing)} {_bound(timing)}" if is_measured else _work(timing)


def _work(timing: Timing) -> str:
    about, effort = "about " * timing.is_guessed, timing.effort
    kind = "library call" if timing.is_library_call else "kernel"
    subject = f"{'In backward, the' if timing.is_backward else 'The'} {kind} `{timing.name}`"
    facts = [f"runs {timing.calls:,} times"] * (timing.calls > 1)
    facts += [f"works on {about}{timing.largest} values"] * bool(timing.largest)
    if effort.operations:
        in_products = ", mostly in matrix products" * (2 * effort.multiply_adds > effort.other_operations)
        facts.append(f"does {about}{in_operations(effort.operations)}{in_products}")
    if effort.indexed_bytes > effort.moved_bytes / 2:
        facts.append(f"gathers or scatters {about}{in_bytes(effort.indexed_bytes)}")
    else:
        facts.append(f"moves {about}{in_bytes(effort.moved_bytes)}")
    return f"{subject} {', '.join(facts[:-1])}{', and ' * (len(facts) > 1)}{facts[-1]}."


def _bound(timing: Timing) -> str:
    arithmetic, bandwidth = timing.share_of_arithmetic, timing.share_of_bandwidth
    if arithmetic >= max(NEAR_A_LIMIT, bandwidth):
        return f"Arithmetic holds it back: it runs at {in_percent(arithmetic)} of the rate of a large product."
    if timing.seconds < SHORT_SECONDS * timing.calls:
        return f"At {in_seconds(timing.seconds / timing.calls)} a call, starting it costs about as much as its work."
    if bandwidth >= NEAR_A_LIMIT:
        return f"Memory holds it back: it runs at {in_percent(bandwidth)} of the speed of a plain copy."
    if timing.effort.indexed_bytes * bandwidth > BY_INDEX * timing.moved_bytes:
        return "Access by index holds it back: a row is fetched each time that it is named, in the order of the index."
    if timing.name in ("plan", "aten.sort.stable"):
        return "It groups an index by row, which writes to memory in no order."
    reached = f"It reaches {in_percent(bandwidth)} of the speed of a plain copy"
    reached += f", and {in_percent(arithmetic)} of the rate of a large product" * bool(timing.operations)
    return f"{reached}." + f" It is not generated because {timing.reason}." * timing.is_library_call
