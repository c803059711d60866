#!/usr/bin/env python3
"""Turn a card's results from gpu_check.py into the cost model's figures. It needs no GPU.

    calibrate.py benchmarks/results/CARD.json

That card becomes the one that others are scaled from, and that is planned for without a GPU.
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any

import _paths  # noqa: F401
from gk_backend.base.machine import GPU_FIGURES


def figures_of(results: dict[str, Any]) -> dict[str, Any]:
    """What `GPU_FIGURES` holds. Raises a ValueError unless a real card measured every figure."""
    if "card" not in results:
        raise ValueError("these are not the results of a real card")
    names = json.loads(GPU_FIGURES.read_bytes())["figures"]
    figures = {name: results.get("figures", {}).get(name, {}).get("figure", 0) for name in names}
    if missing := [name for name, figure in figures.items() if not 0 < figure < math.inf]:
        raise ValueError(f"the results lack {', '.join(missing)}; run `gpu_check.py figures` on the card")
    rounded = {name: figure if isinstance(figure, int) else float(f"{figure:.3g}") for name, figure in figures.items()}
    source = f"measured on {results['card']} with torch {results['torch']} and Triton {results['triton']}"
    return {"source": source, "figures": rounded}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, default=GPU_FIGURES, help="default: the package's own file")
    options = parser.parse_args()
    try:
        text = json.dumps(figures_of(json.loads(options.results.read_bytes())), indent=1)
        options.out.write_text(text + "\n", encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(f"{options.results}: {error}")
    print(text, f"Written to {options.out}", sep="\n")


if __name__ == "__main__":
    main()
