"""Mutants whose answers look like those of a fault that they do not have."""

from types import ModuleType

import numpy as np
import pytest

from fpsim.harness.hypotheses.patterns import wrapped_offset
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
    "global scales that cancel": (
        "nvfp4_matmul",
        "(a.global_scale) * np",
        "(a.global_scale) - np",
        "none",
        {"unclassified", "scale-misapplied"},
    ),
    "a rounding bias one too small": ("mxfp8_quantize", "+ 0x7FFFF +", "+ 0x7FFFE +", "none", {"rounding"}),
    "a threshold in the wrong place": ("nvfp4_quantize", "> 2.5", "> 3.5", "none", {"unclassified"}),
    "every code one too high": ("mxfp8_quantize", "- 960", "- 959", "none", {"unclassified"}),
    "negative codes shifted away": ("mxfp8_quantize", "(codes | ((bits", "(codes >> ((bits", "none", {"unclassified"}),
    "a third launch": (
        "fp8_row_quantize",
        "slice(launch * share",
        "slice(launch ** share",
        "size-131072x8",
        {"unwritten"},
    ),
    "tiles one column late": (
        "mxfp8_quantize",
        "range(0, columns, DEC",
        "range(1, columns, DEC",
        "none",
        {"unclassified"},
    ),
    "exponents worked out as zero": ("mxfp8_quantize", "amax + 0x1FFFFF", "amax % 0x1FFFFF", "none", {"unclassified"}),
    "rows added up": ("fp8_block_matmul", "workspace.sum(axis=0)", "workspace.sum(axis=1)", "none", {"unclassified"}),
    "the last threshold too low": ("nvfp4_quantize", "> 5.0", "> 4.0", "none", {"rounding"}),
    "a mistyped constant": ("nvfp4_quantize", "2688.0", "2689.0", "none", {"scale-misapplied"}),
}


def findings_on(kernel, before, after, large):
    module = ModuleType(kernel)
    assert before in kernels.source_of(kernel)
    exec(kernels.source_of(kernel).replace(before, after, 1), module.__dict__)
    backend = Backend.of(lambda: module)
    result = run_check(backend, *checks_of(backend.declared)[-1], Settings(examples=2, large_cases=(large,)))
    assert result.findings
    return result.findings


@pytest.mark.parametrize("name", LOOKALIKES)
def test_no_class_is_named_on_a_resemblance(name):
    *mutation, true_classes = LOOKALIKES[name]
    findings = findings_on(*mutation)
    assert {finding.fault for finding in findings} <= true_classes, [finding.sentence for finding in findings]


def test_a_fault_of_position_gets_no_threshold_in_magnitude():
    findings = findings_on(
        "mxfp8_quantize", "masked_load(x, 0, left, rows, D", "masked_load(x, 1, left, rows, D", "none"
    )
    assert not any("amax" in finding.trigger for finding in findings)


def test_an_offset_is_not_blamed_if_a_larger_tensor_is_right():
    wrong = np.arange(1 << 17) >= 1 << 16
    assert wrapped_offset([wrong], [1 << 16]).fault == "index-overflow"
    assert wrapped_offset([wrong], [1 << 18]) is None


def test_a_layout_is_not_named_from_a_few_rows():
    findings = findings_on("nvfp4_grouped_matmul", "row % 32 * 16", "row % 32 * 17", "none")
    assert findings[0].fault == "scale-index" and not any("confused" in finding.sentence for finding in findings)


def test_an_option_is_no_trigger_if_calls_fail_without_it():
    findings = findings_on("nvfp4_matmul", "* 16384.0", "* 16383.0", "none")
    assert not any("bias" in finding.trigger for finding in findings)


def test_a_collapse_that_the_cause_implies_is_major():
    loop = "range(program * AMAX_CHUNK, flat.size, AMAX_PROGRAMS * AMAX_CHUNK)"
    findings = findings_on("nvfp4_quantize", loop, "[]", "size-33x8240")
    assert (findings[0].fault, findings[0].severity) == ("zero-collapse", "major")
