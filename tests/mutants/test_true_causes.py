"""Mutants whose answers look like those of a fault that they do not have."""

from types import ModuleType

import pytest

from fpsim.harness.ops import checks_of, run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.sources.backend import Backend
from mutants import kernels

LOOKALIKES = {
    "a sum in place of a quotient": ("fp8_row_quantize", "tile / scale", "tile + scale", "none", {"unclassified"}),
    "an amax left at zero": ("fp8_row_quantize", "in range(splits)", "in []", "size-3x14336", {"unclassified"}),
    "a split that only few rows take": (
        "nvfp4_matmul",
        "start = split * share",
        "start = split ^ share",
        "size-1x136x14336",
        {"unclassified"},
    ),
    "scales read from the padding": (
        "nvfp4_matmul",
        "((row >> 5) & 3) * 4",
        "((row >> 5) & 3) ^ 4",
        "none",
        {"scale-index", "padding"},
    ),
    "a loop that is skipped on large tensors": (
        "mxfp4_dequantize",
        "range(program * BLOCKS_PER_PROGRAM, blocks, programs * BLOCKS_PER_PROGRAM)",
        "[]",
        "size-1024x1024",
        {"unwritten"},
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_no_class_is_named_on_a_resemblance(name):
    kernel, before, after, large, true_classes = LOOKALIKES[name]
    module = ModuleType(kernel)
    assert before in kernels.source_of(kernel)
    exec(kernels.source_of(kernel).replace(before, after, 1), module.__dict__)
    backend = Backend.of(lambda: module)
    result = run_check(backend, *checks_of(backend.declared)[0], Settings(examples=2, large_cases=(large,)))
    assert result.findings
    assert {finding.fault for finding in result.findings} <= true_classes, [f.sentence for f in result.findings]
