"""Where a run takes place: on a card, or as a rehearsal on something that stands in for one."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass

import torch
from tqdm import tqdm

from checkout import use_this_checkout
from ptx.tally import is_under_on_ptx
from stand_in_driver import under_hollow

GPU_SCALE = 16


@dataclass(frozen=True)
class Venue:
    name: str
    is_card: bool = False
    device: str = "cuda"
    has_values: bool = True
    check_scale: float = 1
    race_scale: float = GPU_SCALE

    @property
    def peers(self) -> list[str]:
        """On CPU tensors Inductor would write C++, which rehearses nothing."""
        return ["eager", "inductor"] if self.device == "cuda" else ["eager"]


def enter(venue: Venue) -> None:
    """Sets up a worker's process."""
    use_this_checkout()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which leaks with a warning when the worker is killed
    if not venue.has_values:
        os.environ["HOLLOW_ZEROS"] = "1"
        torch.backends.cudnn.enabled = False  # it brings its own runtime, which finds no card
        torch.backends.cuda.enable_cudnn_sdp(False)


def find_venue(interpret: bool) -> Venue | None:
    if interpret or is_under_on_ptx():
        return Venue("ptx" if is_under_on_ptx() else "interpreter", device="cpu", check_scale=0.01, race_scale=0.002)
    if under_hollow():
        return Venue("hollow", has_values=False, race_scale=0.02)
    return Venue(torch.cuda.get_device_name(), is_card=True) if torch.cuda.is_available() else None
