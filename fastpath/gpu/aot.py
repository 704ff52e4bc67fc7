"""Compiling kernels for a GPU that is not there, and reading what comes out."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastpath.gpu import runtime

TARGETS = {
    **{f"sm_{arch}": GPUTarget("cuda", arch, 32) for arch in (80, 89, 90, 100, 120)},
    **{arch: GPUTarget("hip", arch, 64) for arch in ("gfx942", "gfx950")},
}
# The most shared memory that a program may ask for, in KiB.
SHARED_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64, "gfx950": 160}

_PTX_INSTRUCTION = re.compile(r"^[\s{]*(?:@!?%?\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)\s", re.MULTILINE)
_FLOAT_ARITHMETIC = re.compile(r"(add|sub|mul|mad|fma|div|rcp|sqrt)\..*\bb?f(16|32|64)(x2)?$")


@dataclass(frozen=True)
class _AbsentDriver:
    """As much of a Triton driver as compiling asks for."""

    target: GPUTarget

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> GPUTarget:
        return self.target  # the key of a kernel's cache

    def get_active_torch_device(self) -> torch.device:
        return torch.device("meta")

    def get_current_stream(self, device: object) -> None:
        return None


@contextmanager
def compiling(target: str) -> Iterator[list[runtime.Launch]]:
    """Within this, `fastpath.gpu` calls on meta tensors compile their kernels for `target`, and list the launches.

    The real launch code runs, so each kernel is specialised exactly as on that GPU.
    """
    if runtime.INTERPRETED:
        raise RuntimeError("kernels cannot be compiled in a process that has TRITON_INTERPRET set")
    launches: list[runtime.Launch] = []
    driver = triton.runtime.driver
    usual, token = driver._active, runtime.collected.set(launches)
    driver.set_active(_AbsentDriver(TARGETS[target]))
    try:
        yield launches
    finally:
        driver.set_active(usual)
        runtime.collected.reset(token)


def inexact_instructions(ptx: str) -> set[str]:
    """Those that approximate, flush subnormals, truncate, or have no `.rn` to stop ptxas from fusing them."""
    found = set()
    for instruction in _PTX_INSTRUCTION.findall(ptx):
        modifiers = set(instruction.split("."))
        if modifiers & {"ftz", "approx", "full", "rz"} or (
            _FLOAT_ARITHMETIC.match(instruction) and "rn" not in modifiers
        ):
            found.add(instruction)
    return found


def _cuobjdump(kernel: Any, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, cubin.name], text=True)


def registers_and_spills(kernel: Any) -> tuple[int, int]:
    """A thread's registers, and the bytes of stack that it needs beyond them."""
    if "cubin" in kernel.asm:
        text, names = _cuobjdump(kernel, "-res-usage"), ("REG", "STACK")
    else:
        text, names = kernel.asm["amdgcn"], (".vgpr_count", ".private_segment_fixed_size")
    registers, spilled = (int(re.findall(rf"{name}:\s*(\d+)", text)[0]) for name in names)
    return registers, spilled


def usual_instructions(kernel: Any) -> list[str]:
    """An NVIDIA kernel's machine instructions, without the calls and subroutines that divide rare operands."""
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);", _cuobjdump(kernel, "-sass"))
    opcodes = [opcode for _, opcode, _ in listing]
    index_of = {int(address, 16): index for index, (address, _, _) in enumerate(listing)}
    rare: set[int] = set()
    branch = 0
    for index, opcode in enumerate(opcodes[: (end := len(opcodes) - opcodes[::-1].index("EXIT"))]):
        if opcode == "BRA":
            branch = index
        elif opcode.startswith("CALL"):
            rare.update(range(branch + 1, index_of[int(listing[branch][2].split()[-1], 16)]))
    return [opcode for index, opcode in enumerate(opcodes[:end]) if index not in rare]
