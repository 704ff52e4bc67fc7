"""One change at a time to C or Verilog text: a declared width less one bit, another operator, or a constant."""

import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mutants.hardware.examples import EXAMPLES

WIDTH = "width"
OTHER_OPERATORS = (
    {"+": "-", "-": "+", "*": "+", "/": "*", "+=": "-=", "<<": ">>", ">>": "<<"}
    | {"<": "<=", "<=": "<", ">": ">=", ">=": ">", "==": "!=", "!=": "=="}
    | {"&": "|", "|": "&", "^": "|", "&&": "||", "||": "&&", "~": "", "!": ""}
)
_TOKEN = re.compile(
    r"#include[^\n]*|@\*|[+-]:|\+\+|[A-Za-z_]\w*"  # these are passed over
    r"|(?P<real>0x\w+p-?\d+f|\d+\.\d*f)"
    r"|(?P<base>\d+'[bdh]|0x|)(?P<digits>(?<=[hx])[0-9a-f]+|\d+)"
    r"|(?P<operator><<|>>|&&|\|\||[<>=!+]=|[-+*/<>&|^~!])"
)
_VERILOG_RANGE = re.compile(r"\b(wire|reg|function) *\[([^:\]]+):0\] *(\w+(?:, *\w+(?=[,;]))*)")
_C_TYPES = {
    "uint8_t": "(({}) & 0x7f)",
    "uint32_t": "(({}) & 0x7fffffff)",
    "int": "((int32_t)((uint32_t)({}) << 1) >> 1)",
    "float": "((union {{ uint32_t u; float f; }}){{(union {{ float f; uint32_t u; }}){{{}}}.u & ~1u}}.f)",
}
_C_TYPE = rf"\b({'|'.join(_C_TYPES)}) "
_C_FUNCTION = re.compile(r"^\w[^\n]*\) \{$.*?^\}", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Mutant:
    file: str
    line: int
    column: int
    kind: str
    change: str
    source: str

    @property
    def id(self) -> str:
        return f"{self.file}:{self.line}:{self.column}: {self.change}"


def _mutant(file: str, start: int, end: int, text: str, kind: str, change: str, at: int | None = None) -> Mutant:
    source = EXAMPLES[file].source
    before = source[: start if at is None else at].split("\n")
    return Mutant(file, len(before), len(before[-1]) + 1, kind, change, source[:start] + text + source[end:])


def _verilog_widths(file: str) -> Iterator[Mutant]:
    source = EXAMPLES[file].source
    for found in _VERILOG_RANGE.finditer(source):
        keyword, top, names = found[1], found[2].strip(), re.findall(r"\w+", found[3])
        for name in names:
            text = "; ".join(f"{keyword} [{top}{'-1' if one == name else ''}:0] {one}" for one in names)
            yield _mutant(file, *found.span(), text, WIDTH, f"{name} is one bit narrower")
    for found in re.finditer(r"localparam (\w+) = [^;]+", source):
        yield _mutant(file, *found.span(), f"{found[0]} - 1", WIDTH, f"{found[1]} is one less")


def _c_variables(function: str) -> Iterator[tuple[str, str, int]]:
    """The type, name and place of each scalar parameter and local."""
    for found in re.finditer(_C_TYPE + r"(\w+)(?=[,)]| =)([^;\n]*)", function):
        yield found[1], found[2], found.start(2)
        later = r", " + (_C_TYPE + r"(\w+)(?=[,)])" if "\n" not in function[: found.start()] else r"()(\w+)(?= =)")
        for other in re.finditer(later, found[3]):
            yield other[1] or found[1], other[2], found.start(3) + other.start(2)


def _c_widths(file: str) -> Iterator[Mutant]:
    """An integer loses its top bit, and a float the last of its fraction, wherever it gets a value."""
    for function in _C_FUNCTION.finditer(EXAMPLES[file].source):
        for kind, name, place in _c_variables(function[0]):
            head, _, body = function[0].partition("\n")
            cut = _C_TYPES[kind]
            if place < len(head):
                head += f" {name} = {cut.format(name)};"
            value = r"((?:[^,;()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))+)"
            body = re.sub(rf"\b{name} \+= ([^;]+)", rf"{name} = {name} + (\1)", body)
            body = re.sub(rf"\b{name} = {value}", rf"{name} = " + cut.format(r"\1"), body)
            change = f"{name} is one bit narrower"
            yield _mutant(file, *function.span(), f"{head}\n{body}", WIDTH, change, function.start() + place)


def _replacements(token: re.Match[str]) -> list[str]:
    if token["operator"]:
        return [OTHER_OPERATORS[token[0]]]
    if token["real"]:
        return [f"nextafterf({token[0]}, {way})" for way in ("-INFINITY", "INFINITY")]
    if not token["digits"]:
        return []
    radix, style = {"b": (2, "b"), "h": (16, "x"), "x": (16, "x")}.get(token["base"][-1:], (10, "d"))
    value = int(token["digits"], radix)
    return [f"{token['base']}{other:{style}}" for other in (value - 1, value + 1) if other >= 0]


def _tokens(file: str) -> Iterator[Mutant]:
    source = EXAMPLES[file].source
    ranges = [range(*found.span()) for found in _VERILOG_RANGE.finditer(source)]
    for token in _TOKEN.finditer(source):
        for text in _replacements(token) if not any(token.start() in declared for declared in ranges) else ():
            kind = "operator" if token["operator"] else "constant"
            yield _mutant(file, *token.span(), text, kind, f"{token[0]} becomes {text or 'nothing'}")


def population(files: Iterable[str]) -> list[Mutant]:
    makers = ((file, _c_widths if EXAMPLES[file].is_c else _verilog_widths) for file in files)
    return [mutant for file, widths in makers for mutant in (*widths(file), *_tokens(file))]


def draw(mutants: list[Mutant], seed: int, count: int) -> list[Mutant]:
    """Every cut of a width, and `count` of the rest."""
    others = [mutant for mutant in mutants if mutant.kind != WIDTH]
    others.sort(key=lambda mutant: random.Random(f"{seed} {mutant.id}").random())
    return [mutant for mutant in mutants if mutant.kind == WIDTH] + others[:count]
