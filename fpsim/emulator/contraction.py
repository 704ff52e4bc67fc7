"""ptxas may fuse a `mul` and an `add` that name no rounding. Such a sum is computed both ways."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fpsim.emulator.instructions import bound
from fpsim.emulator.instructions.table import FLOAT
from fpsim.emulator.operands import Register, leaves, storage
from fpsim.emulator.ptx import Instruction
from fpsim.emulator.session import NEAREST
from fpsim.emulator.threads import Threads

_UNROUNDED = re.compile(rf"(mul|add|sub)(\.ftz)?\.{FLOAT}")
FUSABLE = "a mul and an add that ptxas may fuse"


def allow_fusion(code: list[Instruction]) -> None:
    """For a sum that reads its product straight from a register that nothing else writes."""
    writes = Counter(
        leaf for each in code if each.operands for leaf in leaves(each.operands[0]) if type(leaf) is Register
    )
    products: dict[Register, Instruction] = {}
    factors: dict[Register, list[Register]] = {}
    for instruction in code:
        if not (found := _UNROUNDED.fullmatch(instruction.opcode)):
            continue
        (name, flush, kind), (result, *sources) = found.groups(""), instruction.operands
        if name == "mul":
            if writes[result] == 1:
                products[result] = instruction
        elif (product := next((source for source in sources if source in products), None)) is not None:
            if product not in factors:
                factors[product] = _keep_factors(products[product], kind)
            instruction.run = partial(_either_way, instruction.run, name, flush, kind, sources.index(product))
            instruction.operands += factors[product]


def _keep_factors(product: Instruction, kind: str) -> list[Register]:
    """In registers of their own, as theirs may be overwritten before the sum."""
    kept, multiply = [Register(storage(kind)), Register(storage(kind))], product.run

    def run(threads: Threads, result: Any, *factors: Any) -> None:
        for copy, factor in zip(kept, factors, strict=True):
            threads.write(copy, threads.read(factor, copy.dtype))
        multiply(threads, result, *factors)

    product.run = run
    return kept


def _either_way(
    add: Callable[..., None], name: str, flush: str, kind: str, product_at: int, threads: Threads, *operands: Any
) -> None:
    result, *terms, left, right = operands
    dtype, scalar = storage(kind), storage(kind.removesuffix("x2"))
    apart, together, negated = Register(dtype), Register(dtype), Register(dtype)
    addend = terms[1 - product_at]
    if name == "sub":
        signs = np.full(dtype.itemsize // scalar.itemsize, 1 << 8 * scalar.itemsize - 1, scalar).view(dtype)
        threads.write(negated, threads.read(left if product_at else addend, dtype) ^ signs)
        left, addend = (negated, addend) if product_at else (left, negated)
    add(threads, apart, *terms)
    bound(f"fma.rn{flush}.{kind}")(threads, together, left, right, addend)
    unfused, fused = threads.read(apart, dtype), threads.read(together, dtype)
    if threads.of_active(unfused != fused).any():
        threads.emulation.approximate.add(FUSABLE)
    threads.write(result, unfused if threads.emulation.rounding == NEAREST else fused)
    for register in (apart, together, negated):
        threads.registers.pop(register, None)
