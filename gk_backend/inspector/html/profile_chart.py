"""A profile as inline SVG, whose text and axes take the page's colour."""

from __future__ import annotations

import io
import re
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from gk_backend.inspector.quantities import clipped, in_seconds
from gk_backend.inspector.timings import ProfileData

MOST_BARS = 20
#: Is replaced by `currentColor`.
INK = "#010203"
GREY, BLUE = "#8b929c", "#3b82f6"
_STYLE: dict[Any, Any] = {
    **{key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"},
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "text.parse_math"], False),
    "axes.linewidth": 0.5,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "graphkernel",
}


def profile_chart(profile: ProfileData) -> Markup:
    text = io.StringIO()
    with matplotlib.rc_context(_STYLE):
        _figure(profile).savefig(text, format="svg", transparent=True)
    # A page may hold many charts, so styles and ids that would reach beyond this one are dropped.
    svg = re.sub(r"(?s)^.*?(?=<svg)|<metadata>.*?</metadata>|<style.*?</style>", "", text.getvalue())
    svg = re.sub(r'font-family: [^;"]*;?| id="\w+_\d+"', "", svg)
    return Markup(svg.replace(INK, "currentColor").replace("<svg", '<svg class="chart" role="img"', 1))


def _figure(profile: ProfileData) -> Figure:
    timings = profile.timings[:MOST_BARS]
    rows = range(len(timings))
    figure = Figure(figsize=(9.6, 2.1 + 0.25 * len(timings)), layout="constrained")
    grid = figure.add_gridspec(2, 2, height_ratios=[2.2, max(1, len(timings))])
    whole, times, bandwidths = (figure.add_subplot(place) for place in (grid[0, :], grid[1, 0], grid[1, 1]))

    totals = [profile.eager_seconds, profile.seconds]
    whole.bar_label(
        whole.barh(["eager", "graphkernel"], totals, color=[GREY, BLUE]), list(map(in_seconds, totals)), padding=4
    )
    whole.set(title="One whole call", xticks=[], xlim=(0, 1.12 * max(totals)), ylim=(1.6, -0.6))
    whole.spines["bottom"].set_visible(False)

    names = [clipped(t.name, 60) + f" x{t.calls}" * (t.calls > 1) for t in timings]
    panels = (
        (times, "Time, ms", [(1e3 * t.seconds, 1e3 * t.copy_seconds) for t in timings]),
        (bandwidths, "Bandwidth, GB/s", [(t.bytes_per_second / 1e9, t.copy_bytes_per_second / 1e9) for t in timings]),
    )
    for axes, title, pairs in panels:
        axes.barh(rows, [ours for ours, _ in pairs], color=[GREY if t.is_library_call else BLUE for t in timings])
        axes.plot([floor for _, floor in pairs], rows, "|", color=INK, markersize=13, markeredgewidth=1.5)
        axes.set(title=title, ylim=(max(1, len(timings)) - 0.4, -0.6), xlim=(0, None))
        axes.set_yticks(rows, names if axes is times else [""] * len(names))
    return figure
