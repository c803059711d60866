#!/usr/bin/env python3
"""Draw the speed-ups in a file from `race.py --json`, and print its table, as docs/benchmarks.md has them."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from tabulate import tabulate

COLOURS = {"graphkernel": "#2f6fde", "inductor": "#a9b0b8"}


def draw(results: dict[str, dict], path: Path) -> None:
    figure = Figure(figsize=(8, 1 + 0.27 * len(results)), layout="constrained")
    axes = figure.subplots()
    for offset, (backend, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        gains = [rows["eager"]["ms"] / rows[backend].get("ms", float("nan")) for rows in results.values()]
        places = [number + offset for number in range(len(results))]
        axes.barh(places, [gain - 1 for gain in gains], 0.4, left=1, color=colour, label=backend)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(yticks=range(len(results)), yticklabels=list(results), ylim=(len(results), -1), xlabel="speed over eager")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def table(results: dict[str, dict]) -> str:
    lines = []
    for name, rows in results.items():
        ours, peers = rows["graphkernel"], [rows[peer] for peer in ("eager", "inductor") if "ms" in rows[peer]]
        times = [f"{rows[each]['ms']:.3g}" if "ms" in rows[each] else "failed" for each in ("eager", "inductor")]
        gain = min(peer["ms"] for peer in peers) / ours["ms"]
        floor = f"{ours['ms'] / rows['floor']['ms']:.1f}x" if "floor" in rows else ""
        memory = f"{ours['peak_mb']:.0f} / {min(peer['peak_mb'] for peer in peers):.0f}"
        lines.append([f"`{name}`", *times, f"{ours['ms']:.3g}", f"{gain:.2f}x", floor, memory])
    headers = ["Workload", "Eager", "Inductor", "Ours", "Speed-up", "Over a copy", "Peak MB"]
    return tabulate(lines, headers, "github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text("utf-8"))
    draw(results, options.picture)
    print(table(results))


if __name__ == "__main__":
    main()
