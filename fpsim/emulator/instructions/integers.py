"""Integer arithmetic. It wraps around."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.emulator.instructions.table import INTEGER, Run, by_halves, elementwise, instruction
from fpsim.emulator.operands import U16, storage

_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # toward zero
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "neg": np.negative,
}


@instruction(rf"(add|sub|mul\.lo|mad\.lo|div|rem|min|max|abs|neg)\.{INTEGER}")
def _plain(name: str, kind: str) -> Run:
    return elementwise(_OPERATIONS[name], kind)


@instruction(r"(add|min|max)\.([su]16x2)")
def _pairs(name: str, kind: str) -> Run:
    half = storage(kind.removesuffix("x2"))
    return elementwise(by_halves(lambda a, b: _OPERATIONS[name](a.view(half), b.view(half)).view(U16), kind), "b32")


@instruction(r"(?:mul|mad)\.wide\.([su])(16|32)")
def _wide_product(sign: str, width: str) -> Run:
    wide = f"{sign}{2 * int(width)}"

    def product(a: np.ndarray, b: np.ndarray, c: Any = None) -> np.ndarray:
        whole = np.multiply(a, b, dtype=storage(wide))
        return whole if c is None else whole + c

    return elementwise(product, sign + width, sign + width, wide)


@instruction(rf"(?:mul|mad)\.hi\.{INTEGER}")
def _high_product(kind: str) -> Run:
    width = int(kind[1:])
    wide = np.dtype(object) if width == 64 else storage(f"{kind[0]}64")
    return elementwise(lambda a, b, c=0: (a.astype(wide) * b.astype(wide) >> width).astype(a.dtype) + c, kind)
