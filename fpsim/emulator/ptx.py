"""From the text of PTX to one kernel's parameters, variables and instructions."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from pathlib import PurePath
from typing import Any

from fpsim.emulator.errors import UnsupportedInstruction
from fpsim.emulator.operands import Address, Literal, Negated, Register, leaves, storage

_NAME = r"[\w$%]+"
_TOKEN = re.compile(
    rf"\s*(?:(?P<brace>[{{}}])|(?P<label>{_NAME})\s*:(?!:)|\.loc\s(?P<location>.*)|(?P<statement>[^;]*);)"
)
_INSTRUCTION = re.compile(r"(?:@(!?\s*\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_REGISTERS = re.compile(r"\.reg ?\.(pred|b?f16x2|[bsuf](?:8|16|32|64)) (.*)")
_DECLARATION = re.compile(
    rf"\.(?P<space>param|shared|local|global|const)\s[^=]*?\.(?P<kind>[bsuf]\d+)\s(?:[^=]*\s)?(?P<name>{_NAME})"
    r"(?P<counts>(?:\[\d*\])*)\s*(?:=(?P<initial>.*))?$",
    re.DOTALL,
)
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
# A line in these is of no use to the kernel's author, who is shown the line that called it.
_LIBRARY_FILE = re.compile(r"triton/language/|/include/(crt/|cccl/|cuda|sm_\d+|device_)")


@dataclass
class Variable:
    """A parameter too. `size` is None for dynamic shared memory."""

    space: str
    kind: str
    size: int | None
    initial: bytes = b""


@dataclass(eq=False)
class Instruction:
    """An operand is one of the `operands` module, a name, or a list. A branch has the index of its target."""

    opcode: str
    operands: list[Any]
    guard: Any = None
    line: str = ""  # of the source, where the compiler recorded it
    run: Callable[..., None] = field(init=False)
    waits_for: str | None = None
    dying: list[Register] = field(default_factory=list)  # registers that nothing reads after this

    @property
    def place(self) -> str:
        return self.line or f"`{self.opcode}`"

    @property
    def is_branch(self) -> bool:
        return self.opcode in ("bra", "bra.uni")


@dataclass
class Program:
    name: str
    parameters: dict[str, Variable]
    variables: dict[str, Variable]
    code: list[Instruction]
    most_threads: int


@dataclass
class _Scope:
    kinds: dict[str, str] = field(default_factory=dict)  # by name; `%r<9>` is under "%r<"
    registers: dict[str, Register] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)


def entries(ptx: str) -> list[str]:
    return re.findall(rf"\.entry\s+({_NAME})", ptx)


def parse(ptx: str, name: str) -> Program:
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx))
    # LLVM counts the lines of inline assembly, which Triton's loads and stores are, as further lines of the source.
    ptx = _INLINE_ASSEMBLY.sub(lambda block: re.sub(r"\.loc\s.*", "", block[0]), ptx)
    ptx = re.sub(r"//[^\n]*|/\*.*?\*/", "", ptx, flags=re.DOTALL)
    if not (header := re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)([^{{;]*)(?=\{{)", ptx)):
        raise ValueError(f"the PTX has no kernel {name}; it has {', '.join(entries(ptx)) or 'none'}")
    body = _Body(files)
    body.read(ptx, header.end())

    named = {leaf for instruction in body.code for leaf in leaves(instruction.operands) if isinstance(leaf, str)}
    outside = re.findall(r"^(?:\.\w+\s+)?(\.(?:shared|global|const)\s[^;]*);", ptx, re.MULTILINE)
    variables = dict(
        _variable(text)
        for text in outside + body.declarations
        if named & set(re.findall(_NAME, text.partition("=")[0]))
    )
    parameters = dict(_variable(text.strip()) for text in header[1].split(",") if text.strip())
    limit = re.search(r"\.(?:max|req)ntid\s+([\d, ]+)", header[2])
    return Program(name, parameters, variables, body.code, prod(map(int, limit[1].split(","))) if limit else 1024)


def _variable(text: str) -> tuple[str, Variable]:
    if not (found := _DECLARATION.search(text)):
        raise UnsupportedInstruction(f"the emulator cannot read the declaration `{text[:80]}`")
    width, counts = int(found["kind"][1:]) // 8, re.findall(r"\[(\d*)\]", found["counts"])
    values = [_literal(word) for word in re.findall(r"[^\s,{}]+", found["initial"] or "")]
    if not all(values):
        raise UnsupportedInstruction(f"the emulator cannot initialise {found['name']}, which holds addresses")
    initial = b"".join(value.held_as(storage(found["kind"])).tobytes() for value in values if value)
    size = len(initial) or None if "" in counts else width * prod(map(int, counts))
    return found["name"], Variable(found["space"], found["kind"], size, initial)


def _literal(text: str) -> Literal | None:
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return Literal(int(text[2:], 16))
    if re.fullmatch(r"0[dD][0-9a-fA-F]{16}", text):  # which an instruction on float32 rounds
        return Literal(struct.unpack(">d", bytes.fromhex(text[2:]))[0])
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|0|[1-9]\d*)U?", text):
        return Literal(int(text.removesuffix("U"), 0))
    return Literal(float(text)) if re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text) else None


class _Body:
    """Inline assembly opens scopes of its own, in which names of registers and labels repeat."""

    def __init__(self, files: dict[str, str]) -> None:
        self.code: list[Instruction] = []
        self.declarations: list[str] = []
        self._files, self._line = files, ""
        self._lines: dict[tuple[str, ...], str] = {}
        self._scopes: list[_Scope] = []
        self._branches: list[tuple[Instruction, list[_Scope]]] = []

    def read(self, ptx: str, position: int) -> None:
        while token := _TOKEN.match(ptx, position):
            position = token.end()
            if token["brace"] == "{":
                self._scopes.append(_Scope())
            elif token["brace"]:
                self._scopes.pop()
                if not self._scopes:
                    return self._finish()
            elif token["label"]:
                self._scopes[-1].labels[token["label"]] = len(self.code)
            elif token["location"]:
                self._locate(token["location"])
            elif statement := " ".join(token["statement"].split()):
                self._statement(statement)
        raise ValueError("the PTX ends inside a kernel")

    def _finish(self) -> None:
        self.code.append(Instruction("ret", []))
        for branch, scopes in self._branches:
            label = branch.operands[0]
            if not (targets := [scope.labels[label] for scope in scopes if label in scope.labels]):
                raise ValueError(f"the PTX has no label {label}")
            branch.operands = [targets[-1]]

    def _locate(self, location: str) -> None:
        own, _, caller = location.partition("inlined_at")
        file, line, column = own.replace(",", " ").split()[:3]
        path = self._files.get(file, "")
        if caller and _LIBRARY_FILE.search(path):
            self._line = self._lines.get(tuple(caller.split()), self._line)
        elif line != "0":
            self._line = f"{PurePath(path).name}:{line}"
        self._lines[file, line, column] = self._line

    def _statement(self, statement: str) -> None:
        if declared := _REGISTERS.fullmatch(statement):
            names = (re.sub(r"\d+>", "", name.strip()) for name in declared[2].split(","))
            self._scopes[-1].kinds |= dict.fromkeys(names, declared[1])
        elif statement.startswith((".shared", ".local")):
            self.declarations.append(statement)
        elif statement.startswith((".pragma", ".param", "st.param")):
            pass  # the last two belong to a call, which is refused or else is a failed assertion
        elif parts := _INSTRUCTION.fullmatch(statement):
            self._instruction(*parts.groups())
        else:
            raise UnsupportedInstruction(f"the emulator cannot read `{statement[:80]}`")

    def _instruction(self, guard: str | None, opcode: str, operands: str) -> None:
        if opcode.startswith("call"):
            opcode, operands = "trap" if operands.startswith("__assertfail") else "call", ""
        instruction = Instruction(opcode, list(map(self._operand, _OPERAND.findall(operands))), line=self._line)
        instruction.guard = guard and self._operand(guard)
        self.code.append(instruction)
        if instruction.is_branch:
            self._branches.append((instruction, list(self._scopes)))

    def _operand(self, text: str) -> Any:
        text = text.strip()
        if text.startswith("{") or "|" in text:
            return [self._operand(part) for part in re.split("[,|]", text.strip("{}"))]
        if address := re.fullmatch(rf"\[ ?({_NAME}) ?(?:\+ ?(-?\w+))? ?\]", text):
            return Address(self._operand(address[1]), int(address[2] or "0", 0))
        if text.startswith("!"):
            return Negated(self._operand(text[1:]))
        for scope in reversed(self._scopes):
            if text in scope.registers:
                return scope.registers[text]
            if kind := scope.kinds.get(text) or scope.kinds.get(text.rstrip("0123456789") + "<"):
                return scope.registers.setdefault(text, Register(storage(kind.replace("s", "u"))))
        return _literal(text) or text
