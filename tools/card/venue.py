"""Where a run takes place: on a card, or as a rehearsal on something that stands in for one."""

from __future__ import annotations

from dataclasses import dataclass

import torch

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


def find_venue(interpret: bool) -> Venue | None:
    if interpret or is_under_on_ptx():
        return Venue("ptx" if is_under_on_ptx() else "interpreter", device="cpu", check_scale=0.01, race_scale=0.002)
    if under_hollow():
        return Venue("hollow", has_values=False, check_scale=0.05, race_scale=0.02)
    return Venue(torch.cuda.get_device_name(), is_card=True) if torch.cuda.is_available() else None
