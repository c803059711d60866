"""Turns the text of PTX into a module, and rejects what no handler could execute."""

from __future__ import annotations

import re
from collections import ChainMap
from functools import cache
from typing import Any

import numpy as np

from ptx.errors import Unsupported
from ptx.formats import DIRECTED, HALVES, Array, bits_in, unsigned
from ptx.instructions import HANDLERS
from ptx.memory import SHARED_START, padded
from ptx.syntax import SPECIAL, Address, Function, Instruction, Module, Negated, Register

_TYPE = re.compile(r"pred|tf32|bf16(x2)?|[subf](8|16|32|64)(x2)?")
_NAME = r"[%$\w]+"
_NOISE = re.compile(r"//.*|/\*[\s\S]*?\*/|^\s*\.(?:loc|file|version|target|address_size)\s.*|\.section[^}]*}", re.M)
_HEADER = rf"(?:\.\w+\s+)*\.(?:entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<function>{_NAME})\s*"
_STATEMENT = re.compile(
    rf"\s*(?:(?P<brace>[{{}}])|(?P<label>{_NAME}):(?!:)|{_HEADER}(?:\((?P<parameters>[^)]*)\))?(?P<tail>[^;{{]*);?"
    r"|(?P<plain>[^;]*);)"
)
_VARIABLE = re.compile(rf"\.([subf]\d+)\s+(?:\.\w+\s+(?:\d+\s+)?)*({_NAME})\s*(?:\[(\d*)\])?\s*(?:=\s*{{?([^}}]*))?")


@cache
def parameter_sizes(ptx: str) -> list[int]:
    """In bytes. This reads only the kernel's header, so it does not fail on an unknown instruction."""
    header = re.findall(r"\.entry[^(]*\(([^)]*)\)", _NOISE.sub("", ptx))[0]
    return [bits_in(kind) // 8 * int(count or 1) for kind, _, count, _ in _VARIABLE.findall(header)]


@cache
def parse(ptx: str) -> Module:
    parser = _Parser()
    for match in _STATEMENT.finditer(_NOISE.sub("", ptx)):
        parser.statement(match)
    return Module(parser.kernel, parser.functions, parser.variables, parser.local_bytes, parser.required_threads)


def _number(text: str) -> int:
    return int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.rstrip("U"), 0)


class _Parser:
    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.variables: list[Array] = []  # in global memory
        self.local_bytes = 0
        self.required_threads: int | None = None
        self._scope: ChainMap[str, Register | int] = ChainMap({name: Register(name, 32) for name in SPECIAL})
        self._registers = 0

    def statement(self, match: re.Match[str]) -> None:
        if match["function"]:
            results, parameters = (self._declare_parameters(match[part] or "") for part in ("results", "parameters"))
            self._function = self.functions[match["function"]] = Function(match["function"], results, parameters)
            if ".entry" in match[0]:
                required = re.search(r"\.reqntid\s+(\d+)", match["tail"])
                self.kernel, self.required_threads = self._function, int(required[1]) if required else None
        elif match["brace"] == "{":
            self._scope = self._scope.new_child()
        elif match["brace"] == "}":
            self._scope = self._scope.parents
            if len(self._scope.maps) == 1:
                self._function.finish()
        elif match["label"]:
            if match["label"] in self._function.labels:
                raise Unsupported(f"the label {match['label']} is defined twice")
            self._function.labels[match["label"]] = len(self._function.code)
        elif (text := " ".join(match["plain"].split())).startswith("."):
            self._declare(text)
        elif text:
            self._function.code.append(self._instruction(text))

    def _define(self, name: str, bits: int) -> Register:
        self._registers += 1
        register = self._scope[name] = Register(f"{name}#{self._registers}", bits)
        return register

    def _declare_parameters(self, text: str) -> list[Register]:
        return [self._define(name, bits_in(kind) * int(count or 1)) for kind, name, count, _ in _VARIABLE.findall(text)]

    def _declare(self, text: str) -> None:
        if registers := re.match(r"\.reg\s*\.(\w+)\s+(.*)", text):
            for stem, count in re.findall(rf"({_NAME})(?:<(\d+)>)?", registers[2]):
                for suffix in range(int(count)) if count else [""]:
                    self._define(f"{stem}{suffix}", bits_in(registers[1]))
        elif text.startswith(".branchtargets"):
            self._function.tables[next(reversed(self._function.labels))] = re.findall(_NAME, text)[1:]
        elif text.startswith(".param"):
            self._declare_parameters(text)
        elif text.startswith(".extern .shared"):
            self._scope[_VARIABLE.findall(text)[0][1]] = SHARED_START
        elif text.startswith(".local"):
            kind, name, count, _ = _VARIABLE.findall(text)[0]
            self._scope[name] = self.local_bytes  # nothing recurses, so every function has its own part
            self.local_bytes += padded(bits_in(kind) // 8 * int(count or 1))
        elif re.match(r"(\.visible )?\.(global|const)", text):
            kind, name, count, initial = _VARIABLE.findall(text)[0]
            values = [_number(value) % (1 << bits_in(kind)) for value in initial.replace(",", " ").split()]
            self.variables.append(np.array(values + [0] * (int(count or 1) - len(values)), unsigned(bits_in(kind))))
            self._scope[name] = self.variables[-1].ctypes.data
        elif not text.startswith(".pragma"):
            raise Unsupported(f"unknown directive: {text}")

    def _instruction(self, text: str) -> Instruction:
        guard, opcode, rest = re.findall(r"^(?:@(\S+) )?([\w.:]+) ?(.*)", text)[0]
        name, *modifiers = re.sub(r"^bar\.warp", "warp_barrier", opcode).split(".")
        types = tuple(each for each in modifiers if _TYPE.fullmatch(each))
        flags = frozenset(each.replace("shared::cta", "shared") for each in modifiers if each not in types)
        if name not in HANDLERS or any(not flag.startswith(("L1::", "L2::")) for flag in flags - HANDLERS[name].flags):
            raise Unsupported(f"unknown instruction {opcode} in: {text}")
        if flags & DIRECTED.keys() and types[0] in HALVES:
            raise Unsupported(f"directed rounding to 16 bits in: {text}")
        operands = tuple(map(self._operand, re.findall(r"{[^}]*}|\([^)]*\)|\[[^\]]*\]|[^,\s]+", rest)))
        if name in ("bar", "barrier") and len(operands) > 1:
            raise Unsupported(f"a barrier for part of a block in: {text}")
        return Instruction(text, opcode, name, types, flags, self._operand(guard) if guard else None, operands)

    def _operand(self, text: str) -> Any:
        if text[0] == "[":
            base, _, offset = text[1:-1].replace(" ", "").partition("+")
            return Address(self._operand(base), _number(offset or "0"))
        if text[0] in "{(" or "|" in text:
            return [self._operand(part) for part in re.findall(r"[^{}(),|\s]+", text)]
        if text[0] == "!":
            return Negated(self._operand(text[1:]))
        if text[0] in "-0123456789":
            return _number(text)
        if text[0] == "%" and text not in self._scope:
            raise Unsupported(f"unknown register {text}")
        return self._scope.get(text, text)
