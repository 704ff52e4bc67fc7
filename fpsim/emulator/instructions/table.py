"""From an opcode to its function. An opcode must match a pattern in full, so no modifier is ever ignored."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fpsim.emulator.operands import join, split, storage
from fpsim.emulator.ptx import Instruction
from fpsim.emulator.threads import Threads

# It takes the threads, and then the instruction's operands.
Run = Callable[..., None]
# It takes the groups of a pattern, and gives None for a combination that has no model.
Builder = Callable[..., Run | None]

INTEGER, FLOAT = r"([su](?:16|32|64))", r"(f64|f32(?:x2)?|b?f16(?:x2)?)"
SCALAR_FLOAT, ANY = r"(f64|f32|b?f16)", r"([bsu](?:8|16|32|64)|f32|f64)"
# Whom a thread waits for: its block, its warp, or the lanes in the mask that is the last operand.
BLOCK, WHOLE_WARP, MEMBERS = "block", "warp", "members"

PATTERNS: list[tuple[re.Pattern[str], Builder, str | None]] = []


def instruction(pattern: str, waits_for: str | None = None) -> Callable[[Builder], Builder]:
    def enter(builder: Builder) -> Builder:
        PATTERNS.append((re.compile(pattern), builder, waits_for))
        return builder

    return enter


@cache
def _decode(opcode: str) -> tuple[Run, str | None] | None:
    for pattern, builder, waits_for in PATTERNS:
        if (found := pattern.fullmatch(opcode)) and (run := builder(*found.groups())):
            return run, waits_for
    return None


def bind(instruction: Instruction) -> bool:
    """Gives it its function, if there is one."""
    if decoded := _decode(instruction.opcode):
        instruction.run, instruction.waits_for = decoded
    return decoded is not None


def bound(opcode: str) -> Run:
    """The function of an opcode that is known to have one."""
    decoded = _decode(opcode)
    assert decoded is not None, opcode
    return decoded[0]


def elementwise(function: Callable[..., np.ndarray], *kinds: str) -> Run:
    """The first operand gets `function` of the others. Those are read as `kinds`, whose last serves for the rest."""
    dtypes = [storage(kind) for kind in (*kinds, *kinds[-1:] * 3)]

    def run(threads: Threads, result: Any, *sources: Any) -> None:
        threads.write(result, function(*map(threads.read, sources, dtypes)))

    return run


def by_halves(function: Callable[..., np.ndarray], kind: str) -> Callable[..., np.ndarray]:
    """`function` of unsigned bits, applied to each half if `kind` is a pair."""
    if not kind.endswith("x2"):
        return function
    return lambda *pairs: join(list(map(function, *(split(pair, 2) for pair in pairs))))
