"""Diagnosis on bugs that are not in the catalogue, in kernels that share nothing with the simulator's quantizer."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.harness.ops import run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.sources.backend import Backend
from tests.harness.kernels import backend, fp8, mxfp4, nvfp4

BUGS = {
    nvfp4: {
        "zero-collapse": ["jax", "g-eps", "g-one", "g-f16", "ftz", "floor-1/8"],
        "scale-dropped": ["no-g", "only-g", "return-none"],
        "scale-misapplied": ["scale-times-g", "no-six", "half", "over-g", "twice", "double", "return-1/g", "span-240"],
        "scale-shared": ["expert-mean"],
        "unrounded-scale": ["exact"],
        "rounding": ["ties-up", "ties-down", "floor", "scale-up"],
        "double-rounding": ["via-bf16"],
        "subnormal": ["no-half"],
        "overflow": ["clamp-4", "cap-240"],
        "special-value": ["fmax"],
        "wrong-format": ["fnuz-scales"],
        "zero-amax": ["no-guard"],
        "scale-index": ["column-major", "swizzled", "row-0"],
        "nibble-order": ["swap"],
        "ragged": ["tail-scale"],
        "amax-window": ["signed", "pair"],
    },
    mxfp4: {
        "e8m0-rule": ["low", "high", "round", "trunc", "bias-128"],
        "zero-collapse": ["int5"],
        "scale-misapplied": ["negated"],
        "unrounded-scale": ["exact"],
        "scale-index": ["next"],
        "special-value": ["no-nan"],
        "rounding": ["floor"],
    },
    fp8: {
        "zero-collapse": ["eps"],
        "wrong-format": ["q-240", "e5m2"],
        "scale-misapplied": ["q-127", "amax", "times"],
        "scale-dropped": ["unscaled"],
        "scale-shared": ["tensor"],
        "zero-amax": ["no-guard", "f16-multiplier"],
        "e8m0-rule": ["pow2"],
        "rounding": ["nearest-away", "toward-zero"],
        "unrounded-scale": ["stored-bf16"],
    },
}


def examine(kernel, bug):
    subject = backend(kernel, bug).RECIPES[0]
    return run_check(
        Backend.of(lambda: backend(kernel, bug)), "quantize", subject, Settings(max_elements=1, examples=4)
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("kernel", "bug", "fault"),
    [(kernel, bug, fault) for kernel, classes in BUGS.items() for fault, bugs in classes.items() for bug in bugs],
)
def test_one_cause_is_one_finding_of_its_class(kernel, bug, fault):
    result = examine(kernel, bug)
    assert ([f.fault for f in result.findings], result.errors) == ([fault], []), [f.sentence for f in result.findings]


@pytest.mark.parametrize(
    ("kernel", "bug", "dialect"),
    [
        (nvfp4, None, None),
        (nvfp4, "zero-by-zero", None),
        (mxfp4, None, "mxfp4:ocp"),
        (mxfp4, "ties-up", None),
        (fp8, None, "fp8-e4m3fn-1x128:plain"),
    ],
)
def test_correct_kernels_pass(kernel, bug, dialect):
    result = examine(kernel, bug)
    assert (result.verdict, result.dialect) == ("exact" if dialect else "lawful", dialect), result.findings


def flushed(x, below):
    return np.where(np.abs(x.astype(np.float32)) < below, 0, x.astype(np.float32)).astype(x.dtype)


def folded(q):
    """The global scale, folded into the E4M3 block scales."""
    g = q.global_scale.reshape((-1,) + (1,) * (q.scales.ndim - 1))
    return replace(q, scales=fpsim.encode(fpsim.decode(q.scales, "e4m3fn") * g, "e4m3fn"), global_scale=1)


@pytest.mark.parametrize(
    ("operation", "subject", "spoil", "fault"),
    [
        ("encode", "e4m3fn", lambda x: np.clip(x.astype(float), -240, 240), "overflow"),
        ("encode", "e2m1", lambda x: fpsim.decode(fpsim.encode(x, "e4m3fn"), "e4m3fn"), "double-rounding"),
        ("quantize", "mxfp8-e4m3", lambda x: flushed(x, 1e-3), "zero-collapse"),
        ("quantize", "nvfp4", lambda x: np.clip(x.astype(float), -6e4, 6e4).astype(np.float16), "zero-collapse"),
        ("dequantize", "mxfp4", lambda q: replace(q, scales=np.roll(q.scales, 1, 0)), "scale-index"),
        ("dequantize", "nvfp4", folded, "zero-collapse"),
    ],
)
def test_a_spoiled_input_to_the_reference(operation, subject, spoil, fault):
    def function(first, *args, **options):
        return getattr(fpsim, operation)(spoil(first), *args, **options)

    module = SimpleNamespace(**{operation: function, "FORMATS" if operation == "encode" else "RECIPES": [subject]})
    result = run_check(Backend.of(lambda: module), operation, subject, Settings(max_elements=1, examples=4))
    assert [finding.fault for finding in result.findings] == [fault]
