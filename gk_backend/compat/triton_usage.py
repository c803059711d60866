"""What a compiled Triton kernel needs of a GPU. It is read from the cubin, since `cuobjdump` may be missing."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import Any

#: The records of the section `.nv.info` that `cuobjdump -res-usage` prints: EIATTR_REGCOUNT and _MIN_STACK_SIZE.
_RESOURCES = {0x2F: "REG", 0x12: "STACK"}
#: A record of this format is followed by its bytes; the others hold their value in place of a length.
_SIZED = 4


def resource_usage(compiled: Any) -> dict[str, int]:
    """`REG`, the registers of a thread, and `STACK`, the bytes of its stack. Empty for a cubin of unknown format."""
    usage: dict[str, int] = {}
    try:
        for attribute, content in _records(_section(compiled.asm["cubin"], b".nv.info")):
            if name := _RESOURCES.get(attribute):
                _, count = struct.unpack("<II", content)  # of a function
                usage[name] = max(count, usage.get(name, 0))
    except struct.error:
        return {}
    return usage if len(usage) == len(_RESOURCES) else {}


def spilled_bytes(compiled: Any) -> int:
    """libdevice's sine and cosine declare a local array, which is on the stack too."""
    arrays = re.findall(r"\.local .*__local_depot\d+\[(\d+)\]", compiled.asm["ptx"])
    return max(0, resource_usage(compiled).get("STACK", 0) - sum(-(-int(size) // 8) * 8 for size in arrays))


def _section(elf: bytes, name: bytes) -> bytes:
    """Of a 64-bit little-endian ELF file; empty if there is none."""
    if not elf.startswith(b"\x7fELF\x02\x01"):
        return b""
    table, step, count, names = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, table + number * step) for number in range(count)]
    _, strings, _ = struct.unpack_from("<I20xQQ", elf, table + names * step)
    return next(
        (elf[at : at + size] for text, at, size in headers if elf.startswith(name + b"\0", strings + text)), b""
    )


def _records(section: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(section):
        form, attribute, length = struct.unpack_from("<BBH", section, position)
        start, position = position + 4, position + 4 + (length if form == _SIZED else 0)
        yield attribute, section[start:position]
