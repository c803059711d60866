"""Imported first by each script here, so that it runs from a checkout that was never installed."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
#: Where `card_pack.py` puts the requirements that a lent machine may lack.
PACK = ROOT / ".card-pack"

sys.path[1:1] = [str(ROOT), str(ROOT / "benchmarks")]
sys.path.append(str(PACK))
