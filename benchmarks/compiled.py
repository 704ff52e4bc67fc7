"""`python -m benchmarks.compiled` reads the GPU kernels' sm_90 machine code and writes reports/compiled.json.

It needs no GPU, and measures no time.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton

from fastpath import gpu
from fastpath.gpu import aot

REPORT = Path(__file__).parents[1] / "reports" / "compiled.json"
SIZE = 4096
# What an H100 can issue for each bfloat16 element in the time that its memory takes to move it.
INSTRUCTION_LIMIT = 25

QUANTIZERS = [
    *(f"nvfp4:{dialect}" for dialect in ("torchao", "modelopt", "te", "compressed-tensors", "jax")),
    *("nvfp4-1level", "nvfp4-2d", "mxfp4", "mxfp6-e2m3", "mxfp8-e4m3"),
    *(f"fp8-e4m3fn-{block}" for block in ("tensor", "row", "1x128", "128x128")),
    "fp8-e4m3fnuz-1x128",
]
DEQUANTIZERS = ["nvfp4", "mxfp4", "mxfp8-e4m3", "fp8-e4m3fn-1x128"]
PRODUCTS = [
    ("fp8-e4m3fn-tensor", "fp8-e4m3fn-tensor", True),
    ("fp8-e4m3fn-row", "fp8-e4m3fn-row", False),
    ("fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128", False),
    *((recipe, recipe, False) for recipe in ("nvfp4", "mxfp4", "mxfp8-e4m3")),
]


def _matrix() -> Any:
    return torch.empty((SIZE, SIZE), dtype=torch.bfloat16, device="meta")


def _row(operation: str, launch: Any, limit: int | None = None) -> dict[str, Any]:
    """The figures of one launch, and whether they meet their targets."""
    instructions = aot.usual_instructions(launch.kernel)
    registers, spilled = aot.registers_and_spills(launch.kernel)
    loads = [opcode for opcode in instructions if opcode.startswith("LDG") and opcode != "LDGDEPBAR"]
    load_bytes = max(next((bits // 8 for bits in (128, 64) if f".{bits}" in opcode), 4) for opcode in loads)
    row = {"operation": operation, "load_bytes": load_bytes, "registers": registers, "spilled_bytes": spilled}
    met, targets = load_bytes == 16 and not spilled, ["16-byte loads", "no spills"]
    figures = [
        f"{load_bytes}-byte loads",
        f"{registers} registers",
        f"{spilled} bytes spilled" if spilled else "no spills",
    ]

    if operation.startswith("scaled_mm"):
        case, row["wgmma"] = f"{SIZE} cubed", any("GMMA" in opcode for opcode in instructions)
        met, lead, target = met and row["wgmma"], "wgmma" if row["wgmma"] else "no wgmma", ["wgmma"]
    else:
        threads = launch.programs * launch.kernel.metadata.num_warps * 32
        row["instructions_per_element"] = count = round(len(instructions) * threads / SIZE**2, 1)
        case, lead = f"{SIZE}x{SIZE} bfloat16", f"{count} instructions per element"
        met, target = met and (limit is None or count <= limit), [f"at most {limit} instructions"] if limit else []
    return row | {
        "case": case,
        "figures": ", ".join([lead, *figures]),
        "target": ", ".join(target + targets),
        "met": met,
    }


def quantize_row(recipe: str) -> dict[str, Any]:
    with aot.compiling("sm_90") as launches:
        gpu.quantize(_matrix(), recipe)
    return _row(f"quantize {recipe}", launches[-1], INSTRUCTION_LIMIT)


def product_row(left: str, right: str, fast_accum: bool) -> dict[str, Any]:
    with aot.compiling("sm_90") as launches:
        a, b = gpu.quantize(_matrix(), left), gpu.quantize(_matrix(), right)
        gpu.scaled_mm(a, b, out_dtype="bfloat16", fast_accum=fast_accum)
    return _row(f"scaled_mm {left}" + f" by {right}" * (left != right) + ", fast_accum" * fast_accum, launches[-1])


def rows() -> Iterator[dict[str, Any]]:
    yield from map(quantize_row, QUANTIZERS)
    with aot.compiling("sm_90") as launches:
        gpu.amax(_matrix())
        yield _row("amax", launches[-1])
        for fmt in ("e4m3fn", "e2m1"):
            gpu.encode(_matrix(), fmt)
            yield _row(f"encode {fmt}", launches[-1])
        for recipe in DEQUANTIZERS:
            gpu.dequantize(gpu.quantize(_matrix(), recipe), "bfloat16")
            yield _row(f"dequantize {recipe}", launches[-1])
        for producer in ("rmsnorm", "silu-mul"):
            operands = {"weight": _matrix()[0], "eps": 1e-6} if producer == "rmsnorm" else {}
            gpu.fused_quantize(_matrix(), "fp8-e4m3fn-1x128", producer, **operands)
            yield _row(f"{producer}, quantize fp8-e4m3fn-1x128", launches[-1])
    yield from (product_row(*product) for product in PRODUCTS)


def main() -> None:
    method = (
        f"Read from the sm_90 code that Triton {triton.__version__} compiles, by `python -m benchmarks.compiled`; "
        "none of it was run. Instructions are counted without the division's subroutine for rare operands. "
        "An automatic global scale or a per-tensor scale adds the amax pass."
    )
    report = {"format_version": 1, "method": method, "rows": list(rows())}
    for row in report["rows"]:
        print(f"{row['operation']:50} {row['figures']}{'' if row['met'] else '  MISSED'}")
    unfinished = REPORT.with_suffix(".tmp")
    REPORT.parent.mkdir(exist_ok=True)
    unfinished.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    unfinished.replace(REPORT)


if __name__ == "__main__":
    main()
