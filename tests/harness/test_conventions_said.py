"""What is detected of a bare function hides no bug, and what it leaves unchecked is said."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim import testing
from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.bare import adapt, calling
from fpsim.harness.sources.declarations import Pins
from tests.harness import shipped
from tests.harness.shipped import GROUPS, ROW, TENSOR

conforms = partial(testing.assert_conforms, max_elements=1, examples=1)


def adapted(function, recipe, **pins):
    return adapt(shipped, function.__name__, Pins((recipe,), **pins), function)


def with_stray_values(when):
    def quantize(x):
        q = fpsim.quantize(x, "mxfp4")
        return fpsim.decode(q.codes, "e2m1") * (1.25 if when(x) else 1), q.scales

    return quantize


@pytest.mark.parametrize(
    ("when", "case"),
    [
        (lambda x: x.shape[-1] % 32, "trial-*"),
        (lambda x: x.dtype == np.float16, "trial-*"),
        (lambda x: x.ndim == 3, "seeded-stacked"),
        (lambda x: np.isnan(x).any(), "nan.f32"),
    ],
)
def test_values_that_are_no_codes_are_neither_a_limit_nor_a_refusal(when, case):
    with pytest.raises(AssertionError, match="is not a value of e2m1"):
        conforms(with_stray_values(when), recipe="mxfp4", case=f"quantize/*/{case}")


def test_a_wrong_shape_is_not_said_to_be_an_exception():
    def quantize(x):
        q = fpsim.quantize(x, "mxfp4")
        return q.codes, q.scales[0] if x.ndim == 3 else q.scales

    with pytest.raises(testing.VacuousComparison, match="not matrices, on which its answer has the wrong shape"):
        conforms(quantize, recipe="mxfp4", case="quantize/*/seeded-stacked")


def test_nan_does_not_pass_for_the_largest_code():
    def cast(x):
        return np.where(x > 7, np.nan, fpsim.decode(fpsim.encode(x, "e2m1"), "e2m1"))

    with pytest.raises(BackendError, match="gave NaN for 12"):
        conforms(cast, format="e2m1", arrays="numpy", dtype="float32")

    def static(x, scale):
        values = fpsim.decode(fpsim.quantize(x, "mxfp4", scales=scale).codes, "e2m1")
        return np.where(values == 6, np.nan, values)

    quantize = adapted(static, "mxfp4", multiple_of="1", dtypes=("float32",)).quantize
    _, nans = quantize(np.full((1, 32), 6, np.float32), "mxfp4", scales=np.full((1, 1), 127, np.uint8))
    assert nans.all()


def wrong_amax(x):
    q = fpsim.quantize(x, TENSOR)
    return {"codes": q.codes, "scale": q.scales, "amax": np.float32(7)}


def optional_amax(x, amax=None):
    q = fpsim.quantize(x, "nvfp4:te", global_scale=np.float32(2688) / amax)
    return q.codes, q.scales, q.global_scale


def mislabelled(x):
    q = fpsim.quantize(x, ROW)
    return q.codes.view(ml_dtypes.float8_e5m2), q.scales


def static_by_columns(x, scale):
    return fpsim.quantize(x, GROUPS, scales=scale.ravel("K").reshape(scale.shape[::-1]).T).codes


def dequantize_narrowly(codes, scales, dtype):
    return fpsim.dequantize(fpsim.Quantized(codes, scales, None, ROW), "bfloat16")


def gemm_without_alpha(a, a_scales, b, b_scales, alpha):
    return fpsim.scaled_mm(fpsim.Quantized(a, a_scales, None, ROW), fpsim.Quantized(b, b_scales, None, ROW))


@pytest.mark.parametrize(
    ("function", "recipe", "words"),
    [
        (wrong_amax, TENSOR, "go unchecked: amax"),
        (optional_amax, "nvfp4", "always given amax"),
        (mislabelled, ROW, "typed float8_e5m2"),
        (static_by_columns, GROUPS, "column-major (detected): a reader of plain scales would misplace them"),
        (dequantize_narrowly, ROW, "gives bfloat16 when asked for float32"),
        (gemm_without_alpha, ROW, "always given 1 for alpha"),
    ],
)
def test_what_could_be_a_bug_is_said(function, recipe, words):
    assert words in " ".join(adapted(function, recipe, multiple_of="1").CONVENTIONS)


def test_coverage_names_the_output_that_was_given():
    assert conforms(dequantize_narrowly, recipe=ROW)[0].covered["options"] == ["bfloat16 output", "views"]


def test_a_function_of_gpu_tensors_is_not_said_to_run_on_the_cpu(monkeypatch):
    monkeypatch.setattr(calling, "converted", lambda value, kind: value)
    assert adapted(mislabelled, ROW, arrays="cuda").DEVICE == "GPU"


def test_a_static_quantizers_layout_can_be_pinned():
    def quantize(x, scale):
        return fpsim.pack(fpsim.quantize(x, "mxfp4", scales=scale)).data

    check = partial(conforms, recipe="mxfp4", case="quantize/*/first-call", dtype="float32", arrays="numpy")
    check(quantize, layout="packed")

    def always_packs(x, scale):
        assert scale.dtype == np.uint8
        return np.zeros(x.size // 2, np.uint8)

    with pytest.raises(BackendError, match="codes of the wrong shape"):
        check(always_packs, layout="unpacked")


def test_an_overflow_policy_is_found_in_float16():
    def cast(x):
        return fpsim.encode(x, "e5m2", overflow="saturate-finite")

    assert "saturate-finite" in " ".join(
        adapt(shipped, "cast", Pins(formats=("e5m2",), dtypes=("float16",)), cast).CONVENTIONS
    )


def test_a_cast_may_require_its_rounding():
    def cast(x, rounding):
        return fpsim.encode(x, "e4m3fn", rounding=rounding)

    assert "toward-zero" in conforms(cast, format="e4m3fn", dtype="float32")[0].covered["options"]


def test_an_argument_overrides_a_partials():
    def quantize(x, dialect):
        return fpsim.quantize(x, f"mxfp4:{dialect}")

    (result,) = conforms(partial(quantize, dialect="ocp"), recipe="mxfp4", arg={"dialect": "torchao-ceil"})
    assert result.dialect == "mxfp4:torchao-ceil"
