"""Bare quantizers of the serving stacks' schemes: a right one is named, and a wrong one gets a true sentence."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from fpsim.harness.ops import run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.bare import adapt
from fpsim.harness.sources.declarations import Pins
from tests.harness.serving_kernels import E2M1, bounded, groups, mx, nvfp4, packed_ue8m0, static, tma_aligned

KERNELS = {
    "ue8m0": ("fp8-e4m3fn-1x128", partial(groups, ue8m0=True)),
    "1x64": ("fp8-e4m3fn-1x64", partial(groups, block=(1, 64))),
    "128x1": ("fp8-e4m3fn-128x1", partial(groups, block=(128, 1))),
    "column": ("fp8-e4m3fn-column", partial(groups, block=(None, 1))),
    "tiles": ("fp8-e4m3fn-128x128", partial(groups, block=(128, 128), ue8m0=True)),
    "fp4": ("fp4-e2m1-1x32", partial(groups, block=(1, 32), ue8m0=True, dtype=E2M1)),
    "tma": ("fp8-e4m3fn-1x128", tma_aligned),
    "packed": ("fp8-e4m3fn-1x128", packed_ue8m0),
    "bounded": ("fp8-e4m3fn-row+bound=9", bounded),
    "static": ("fp8-e4m3fn-tensor", static),
    "mx 32x32": ("mxfp8-e4m3-32x32", partial(mx, block=(32, 32))),
    "mx 32x1": ("mxfp8-e4m3-32x1", partial(mx, block=(32, 1))),
    "mx 1x16": ("mxfp8-e4m3-1x16", partial(mx, block=(1, 16))),
    "by row": ("nvfp4-row", partial(nvfp4, by_row=True)),
    "4/6": ("nvfp4", partial(nvfp4, searches=True)),
}
UNKNOWN = "fits no known fault"
# What the one finding must say. UNKNOWN stands where a nearby cause would be untrue.
BUGS = [
    ("ue8m0", "down", "not always up"),
    ("1x64", "half", "leaves out the columns from 32 on"),
    ("column", "half", UNKNOWN),
    ("fp4", "unrounded", "as it was before rounding"),
    ("tma", "unpadded", "belong to other blocks"),
    ("packed", "padding", "holds 0xff"),
    ("bounded", "ignored", "The bound of 9 is ignored."),
    ("bounded", "on-scale", "is applied to the scale"),
    ("static", "own-scale", "The caller's scales are ignored"),
    ("mx 32x1", "first-row", "leaves out the rows from 1 on"),
    ("mx 1x16", "pairs", "over 32 columns, where a block has 16"),
    ("by row", "next-row", "global scale of the row before it"),
    ("4/6", "worse", "to 4 where 6 loses less"),
]
MORE_BUGS = [
    ("ue8m0", "nearest", "not always up"),
    ("ue8m0", "doubled", "an exponent +1"),
    ("ue8m0", "floor", "add +floor="),
    ("ue8m0", "signed", "an abs is missing"),
    ("ue8m0", "inverted", "inverted in the stored scales"),
    ("1x64", "bf16", "rounded to bfloat16"),
    ("128x1", "half", "leaves out the rows from 64 on"),
    ("128x1", "neighbour", "the scales of the row before it"),
    ("ue8m0", "odd-rows", UNKNOWN),
    ("tiles", "transposed", "is transposed"),
    ("packed", "bias", "an exponent +1"),
    ("bounded", "unclamped", "where they should saturate"),
    ("static", "multiplied", "inverted in the elements"),
    ("static", "half-reciprocal", "a narrow type"),
    ("static", "unclamped", "where they should saturate"),
    ("static", "clamp-240", "gives 240"),
    ("mx 32x32", "first-row", "leaves out the rows from 1 on"),
    ("mx 32x32", "bias", "the floor rule's -1"),
    ("by row", "tensor", "of the whole tensor"),
    ("4/6", "always-4", "to 4 where 6 loses less"),
    ("4/6", "codes-of-6", UNKNOWN),
]


@np.errstate(all="ignore")
def examine(name, bug):
    recipe, kernel = KERNELS[name]
    function = (lambda x, scale: static(bug, x, scale)) if kernel is static else lambda x: kernel(bug, x)
    backend = Backend.of(lambda: adapt(SimpleNamespace(f=function), "f", Pins(recipes=(recipe,), arrays="numpy")))
    return run_check(backend, "quantize", recipe, Settings(max_elements=1, examples=2))


@pytest.mark.parametrize("name", KERNELS)
def test_a_right_kernel_passes(name):
    result = examine(name, None)
    assert (result.findings, result.errors) == ([], [])
    assert result.verdict == ("lawful" if name == "4/6" else "exact")  # it sums its errors pairwise


@pytest.mark.parametrize(
    ("name", "bug", "words"), [*BUGS, *(pytest.param(*bug, marks=pytest.mark.slow) for bug in MORE_BUGS)]
)
def test_a_wrong_kernel_gets_a_true_sentence(name, bug, words):
    result = examine(name, bug)
    assert [words in finding.sentence for finding in result.findings] == [True], result.findings
