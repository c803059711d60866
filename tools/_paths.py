"""Imported first by the scripts here, so that they run from a checkout that was never installed."""

import sys

from card_pack import ROOT, use_pack

sys.path[1:1] = [str(ROOT), str(ROOT / "benchmarks")]
use_pack()
