"""The options of `torch.compile(model, backend="graphkernel", options={...})`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

#: The passes that `disable_passes` may name.
OPTIONAL_PASSES = (
    "split_products",
    "hoist_products",
    "sink_products",
    "merge_products",
    "order_contractions",
    "turn_channels",
    "place_convolutions",
    "place_products",
    "absorb_updates",
    "compact_updates",
    "segment_atomic_add",
    "integer_extremes",
    "split_reductions",
    "merge",
    "pack",
    "tensor_inplace",
    "choose_libraries",
    "set_infer_shape",
)

_CHOICES: dict[str, tuple[Any, ...]] = {
    "target": ("auto", "triton"),
    "strict": (False, True),
    "opt_level": (0, 1, 2),
    "verify": (False, True),
    "mode": ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
}


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    strict: bool = False
    opt_level: int = 2
    disable_passes: tuple[str, ...] = ()
    disable_ops: tuple[str, ...] = ()
    dump_dir: str | None = None
    verify: bool = False
    mode: str = "default"

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> Options:
        """Check a user's options; an error lists the valid keys or values."""
        known = [option.name for option in fields(Options)]
        parsed: dict[str, Any] = {}
        for key, value in (given or {}).items():
            if key not in known:
                raise ValueError(f"graphkernel has no option {key!r}; the options are {', '.join(known)}")
            if key in _CHOICES:
                parsed[key] = _chosen(key, value, _CHOICES[key])
            elif key == "dump_dir":
                parsed[key] = None if value is None else _path(key, value)
            else:
                parsed[key] = _names(key, value)
        for name in parsed.get("disable_passes", ()):
            _chosen("disable_passes", name, OPTIONAL_PASSES)
        return Options(**parsed)

    @property
    def replays(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")

    @property
    def tunes(self) -> bool:
        return self.mode.startswith("max-autotune")

    def without_replay(self) -> Options:
        return replace(self, mode="max-autotune-no-cudagraphs" if self.tunes else "default")

    def runs(self, pass_name: str) -> bool:
        return pass_name not in self.disable_passes

    def disables(self, overload: str) -> bool:
        """An op such as "aten.add.Tensor" may be named so, or as "aten.add" or "add"."""
        packet = overload.rpartition(".")[0]
        return any(name in self.disable_ops for name in (overload, packet, packet.partition(".")[2]))


def _chosen(key: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not any(value == choice and type(value) is type(choice) for choice in choices):
        raise ValueError(f"{value!r} is not a value of {key}; the values are {', '.join(map(repr, choices))}")
    return value


def _path(key: str, value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise ValueError(f"{key} takes the path of a folder, not {value!r}")
    return os.fspath(value)


def _names(key: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, (str, list, tuple, set, frozenset)):
        raise ValueError(f"{key} takes a list of names, not {value!r}")
    return (value,) if isinstance(value, str) else tuple(sorted(map(str, value)))


def self_checks() -> bool:
    """Whether the compiler checks its own work after every pass, as it does in the tests."""
    return os.environ.get("GK_CHECK") == "1"
