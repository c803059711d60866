#!/usr/bin/env python3
"""Run a script with the kernels of target="triton" executed from their PTX. It needs no GPU.

    on_ptx.py tools/sweep.py checks
    on_ptx.py --counters tools/sweep.py gcn
    on_ptx.py -m pytest tests/targets/triton/test_triton_programs.py

The processes that the script starts are included. The exit status is the script's, and the last line counts the
launches. Each launch runs twice on poisoned outputs, with warps and blocks in opposite orders, and must agree.
A failed device assertion is a RuntimeError.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from ptx.tally import COUNTERS_VARIABLE, TALLY_VARIABLE

STARTUP = Path(__file__).resolve().parent / "ptx" / "startup"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--counters", action="store_true", help="print each kernel's grid, requests and sectors")
    parser.add_argument("--architecture", choices=("80", "90"), help="default: 90, and 80 for a kernel with tl.dot")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    options = parser.parse_args()
    if not options.command:
        parser.error("name a script, or a module with -m")
    return options


def exit_status(command: list[str], environment: dict[str, str]) -> int:
    """As a shell gives it."""
    with subprocess.Popen(command, env=environment) as script:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the script as well
        signal.signal(signal.SIGTERM, lambda number, _: script.send_signal(number))
    return script.returncode if script.returncode >= 0 else 128 - script.returncode


def main() -> int:
    options = parse_arguments()
    with tempfile.NamedTemporaryFile(prefix="ptx-tally-") as tally:
        path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, TALLY_VARIABLE: tally.name}
        if options.counters:
            environment[COUNTERS_VARIABLE] = "1"
        if options.architecture:
            environment["HOLLOW_CC"] = options.architecture
        status = exit_status([sys.executable, *["-m"] * options.is_module, *options.command], environment)
        print(f"{os.path.getsize(tally.name)} launches from PTX")
    return status


if __name__ == "__main__":
    sys.exit(main())
