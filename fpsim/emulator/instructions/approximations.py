"""The instructions for which the ISA gives only an error bound. `Emulation.rounding` picks a result within it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from fpsim.emulator.ieee import F64, FLOATS, bits_of, value_of
from fpsim.emulator.instructions.table import Run, by_halves, instruction
from fpsim.emulator.operands import U64, storage
from fpsim.emulator.session import HIGH, LOW, NEAREST
from fpsim.emulator.threads import Threads

# A floating-point atomic adds in whichever order the threads arrive.
_APPROXIMATE = re.compile(r"\.(approx|full)\.|^(atom|red)\..*\.f\d\d$")
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def is_approximate(opcode: str) -> bool:
    return bool(_APPROXIMATE.search(opcode))


def _is_power_of_two(x: np.ndarray) -> np.ndarray:
    return np.abs(np.frexp(x)[0]) == 0.5


@dataclass(frozen=True)
class Function:
    """The error is at most the largest of the three bounds. `exact_at` is asked about the last operand."""

    exact: Callable[..., np.ndarray]
    last_places: float = 0
    relative: float = 0
    absolute: float = 0
    exact_at: Callable[[np.ndarray], np.ndarray] = lambda x: x == 0


def _short_range_quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """It multiplies by a reciprocal, which is zero if it would be subnormal."""
    return np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b), a / b)


def _is_whole(x: np.ndarray) -> np.ndarray:
    return x == np.rint(x)


FUNCTIONS = {
    "div.full.f32": Function(np.divide, last_places=2, exact_at=_is_power_of_two),
    "div.approx.f32": Function(_short_range_quotient, last_places=2, exact_at=_is_power_of_two),
    "rcp.approx.f32": Function(np.reciprocal, last_places=1, exact_at=_is_power_of_two),
    "sqrt.approx.f32": Function(np.sqrt, relative=2**-23),
    "rsqrt.approx.f32": Function(lambda x: 1 / np.sqrt(x), relative=2**-22.9),
    "ex2.approx.f32": Function(np.exp2, last_places=2, exact_at=_is_whole),
    "ex2.approx.f16": Function(np.exp2, relative=2**-9.9, exact_at=_is_whole),
    "ex2.approx.bf16": Function(np.exp2, relative=2**-7, exact_at=_is_whole),
    "lg2.approx.f32": Function(np.log2, relative=2**-22, absolute=2**-22, exact_at=_is_power_of_two),
    "sin.approx.f32": Function(np.sin, absolute=2**-20.5),
    "cos.approx.f32": Function(np.cos, absolute=2**-20.5),
    "tanh.approx.f32": Function(np.tanh, relative=2**-11),
    "tanh.approx.f16": Function(np.tanh, absolute=2**-10.987),
    "tanh.approx.bf16": Function(np.tanh, absolute=2**-8),
}


def _leaning(function: Function, operands: list[np.ndarray], kind: str, rounding: str) -> np.ndarray:
    """A float64 that rounds to the result. Zeros and infinities stay as they are."""
    exact = function.exact(*operands)
    if rounding == NEAREST:
        return exact
    info = ml_dtypes.finfo(FLOATS[kind])
    step = np.maximum(np.ldexp(float(info.eps), np.frexp(exact)[1] - 1), float(info.smallest_subnormal))
    bound = np.maximum(np.maximum(function.last_places * step, function.relative * np.abs(exact)), function.absolute)
    if rounding in (LOW, HIGH):
        upward: Any = rounding == HIGH
    else:  # like hardware, it gives the same operands the same result
        upward = exact.view(U64) * _GOLDEN_RATIO >> 63 == 1
    # Rounding toward the exact result keeps within the bound.
    low, high = (value_of(bits_of(exact + side * bound, kind, mode), kind) for side, mode in ((-1, "rp"), (1, "rm")))
    nearest = value_of(bits_of(exact, kind), kind)
    fixed = function.exact_at(operands[-1]) | ~np.isfinite(operands[-1]) | (nearest == 0) | ~np.isfinite(nearest)
    return np.where(fixed, exact, np.where(upward, high, low))


@instruction(r"(\w+\.(?:approx|full))(\.ftz)?\.(f32|b?f16(?:x2)?)")
def _approximate(name: str, flush: str | None, kind: str) -> Run | None:
    scalar, dtype = kind.removesuffix("x2"), storage(kind)
    if (function := FUNCTIONS.get(f"{name}.{scalar}")) is None:
        return None

    def run(threads: Threads, result: Any, *sources: Any) -> None:
        def compute(*bits: np.ndarray) -> np.ndarray:
            operands = [value_of(each, scalar, flush).astype(F64) for each in bits]
            return bits_of(_leaning(function, operands, scalar, threads.emulation.rounding), scalar, flush=flush)

        threads.write(result, by_halves(compute, kind)(*[threads.read(source, dtype) for source in sources]))

    return run
