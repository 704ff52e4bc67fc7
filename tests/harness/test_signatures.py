"""Functions are called as they ship: each passes with no wrapper, and fails once its arithmetic is wrong."""

import json
import sys
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim import testing
from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.bare.values import parsed_arguments
from fpsim.harness.sources.declarations import Pins
from tests.harness import shipped
from tests.harness.shipped import GROUPS, ROW, TENSOR, TILES
from tests.suite.running import write

conforms = partial(testing.assert_conforms, max_elements=1, examples=1)
X = np.random.default_rng(0).standard_normal((8, 256), np.float32)


def remarks(function, tmp_path, **options):
    conforms(function, report=tmp_path, **options)
    return " ".join(json.loads((tmp_path / "results.json").read_text())["backends"][0]["conventions"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "recipe", "operation"),
    [
        ("group_size", "fp8-e4m3fn-1x64", "quantize"),
        ("buffers_first", ROW, "quantize"),
        ("buffers_and_sizes", GROUPS, "quantize"),
        ("swizzled_buffers", "nvfp4", "quantize"),
        ("as_dict", "mxfp4", "quantize"),
        ("as_named_tuple", TENSOR, "quantize"),
        ("with_its_amax", "nvfp4", "quantize"),
        ("scale_first", "nvfp4", "quantize"),
        ("given_amax", "nvfp4", "quantize"),
        ("static", TENSOR, "quantize"),
        ("static_into", ROW, "quantize"),
        ("ggml_blocks", "mxfp4", "quantize"),
        ("packed_exponents", GROUPS, "quantize"),
        ("dequantize_typed", TILES, "dequantize"),
        ("dequantize_into", "nvfp4", "dequantize"),
        ("dequantize_ggml", "mxfp4", "dequantize"),
        ("gemm", [GROUPS, TILES], "scaled_mm"),
        ("fp8_gemm_nt", [GROUPS, TILES], "scaled_mm"),
        ("scaled_mm", ROW, "scaled_mm"),
        ("fp4_mm", "nvfp4", "scaled_mm"),
    ],
)
def test_a_signature_passes_and_hides_no_bug(name, recipe, operation, monkeypatch):
    (result,) = conforms(getattr(shipped, name), recipe=recipe)
    assert (result.operation, result.checked > 10) == (operation, True)
    monkeypatch.setattr(shipped.Arithmetic, "wrong", True)
    with pytest.raises(AssertionError, match="severity  major"):
        conforms(getattr(shipped, name), recipe=recipe, dtype="bfloat16")


@pytest.mark.parametrize(
    "recipe", ["mxfp4", "mxfp8-e5m2", "mxfp6-e2m3", "nvfp4", "nvfp4-1level", TENSOR, ROW, TILES, "fp8-e4m3fn-128x1"]
)
def test_the_scheme_is_inferred_and_said(recipe, tmp_path):
    def quantize(x):
        q = fpsim.quantize(x, recipe)
        return q.codes, q.scales, q.global_scale

    assert f"it computes {recipe} (inferred" in remarks(quantize, tmp_path, case="quantize/*/first-call")


def test_a_wrong_recipe_gets_the_right_one_named():
    backend = Backend.open(
        "tests.harness.shipped:group_size", Pins((GROUPS,), arguments=("group_size=64",)), in_process=True
    )
    assert any("--recipe=fp8-e4m3fn-1x64" in line for line in backend.declared.constants["CONVENTIONS"])


def test_a_static_quantizer_must_saturate():
    def quantize(x, scale):
        return (x.astype(np.float32) / scale).astype(ml_dtypes.float8_e4m3fn)

    with pytest.raises(AssertionError, match="overflow"):
        conforms(quantize, recipe=TENSOR)


def test_an_unwritten_part_of_a_buffer_shows():
    def quantize(x, out, scales):
        q = fpsim.quantize(x, "mxfp4")
        out[:-1], scales[...] = q.codes[:-1], q.scales

    with pytest.raises(AssertionError, match="severity  major"):
        conforms(quantize, recipe="mxfp4")


def test_wrong_values_on_a_ragged_shape_are_no_limit():
    def quantize(x):
        q = fpsim.quantize(x, "mxfp4")
        q.codes[..., x.shape[-1] // 32 * 32 :] = 0
        return q.codes, q.scales

    with pytest.raises(AssertionError, match="ragged"):
        conforms(quantize, recipe="mxfp4")


def test_an_ignored_global_scale_is_named_beside_another_bug():
    def quantize(x, global_scale):
        q = fpsim.quantize(x, "nvfp4-1level")
        return q.codes, np.where(q.scales % 8 == 7, q.scales - 7, q.scales)

    with pytest.raises(AssertionError, match="scale-dropped"):
        conforms(quantize, recipe="nvfp4")


def test_a_product_with_only_a_narrow_output_is_diagnosed():
    def gemm(a, a_scales, b, b_scales):
        return shipped.gemm(a, a_scales, b, np.ones_like(b_scales)).astype(ml_dtypes.bfloat16)

    with pytest.raises(AssertionError, match=r"(?s)scale-dropped.*b's block scale"):
        conforms(gemm, recipe=[GROUPS, TILES])


def test_the_printed_wrapper_works_once_it_is_filled_in(tmp_path, monkeypatch):
    source = """
        def kernel(t, flavour):
            q = fpsim.quantize(t, flavour)
            return q.codes, q.scales
    """
    with pytest.raises(BackendError, match="--arg flavour=VALUE") as raised:
        Backend.open(f"{write(tmp_path / 'odd_kernel.py', source)}:kernel", Pins(("mxfp4",)), in_process=True)
    wrapper = "\n".join(line[4:] for line in str(raised.value).splitlines() if line.startswith("    "))
    (tmp_path / "wrapper.py").write_text(wrapper.replace("=...", "='mxfp4'").replace("= ...", "= result"))
    for spec, arguments in (("wrapper.py:quantize", []), ("odd_kernel.py:kernel", ["flavour=mxfp4"])):
        assert conforms(f"{tmp_path}/{spec}", recipe="mxfp4", arg=arguments, in_process=True)[0].verdict == "exact"


def test_an_exception_shows_the_users_frames_and_its_cause():
    def launch():
        return {}["the mistake"]

    def quantize(x):
        try:
            launch()
        except KeyError as cause:
            raise RuntimeError("no launch") from cause

    pattern = r"(?s)RuntimeError: no launch.*caused by KeyError: 'the mistake'.*in quantize.*in launch: return"
    with pytest.raises(BackendError, match=pattern) as raised:
        conforms(quantize, recipe="mxfp4")
    assert "calling.py" not in str(raised.value)


def test_a_crash_while_limits_are_tried_says_how_to_declare_them(tmp_path):
    source = """
        def quantize(x):
            if x.shape[1] % 32:
                os.abort()
            q = fpsim.quantize(x, "mxfp4")
            return q.codes, q.scales
    """
    with pytest.raises(BackendError, match=r"crashed.*--multiple-of"):
        Backend.open(f"{write(tmp_path / 'crashes.py', source)}:quantize", Pins(("mxfp4",)))


def test_a_file_of_a_package_is_imported_without_the_package(tmp_path, monkeypatch):
    (package := tmp_path / "needs_gpu").mkdir()
    (package / "__init__.py").write_text("raise ImportError('no CUDA')")
    (package / "names.py").write_text("RECIPE = 'mxfp4'")
    write(package / "math.py", "from .names import RECIPE\ndef quantize(x): return fpsim.quantize(x, RECIPE)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "needs_gpu", raising=False)
    assert conforms("needs_gpu/math.py:quantize", in_process=True)[0].dialect == "mxfp4:ocp"


@pytest.mark.parametrize(
    ("text", "value"),
    [("128", 128), ("TRUE", True), ("none", None), ("1e-4", 1e-4), ("[1, 128]", [1, 128]), ("even", "even"),
     ("round-up", "round-up"), ("'1'", "1"), ("numpy.float16", np.float16), ("Result(1, 2)", (1, 2))],
)  # fmt: skip
def test_values_of_arguments(text, value):
    assert parsed_arguments([f" name = {text}"], vars(shipped)) == {"name": value}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"arg": ["group_size"]}, ValueError, "NAME=VALUE"),
        ({"arg": {"grup_size": 64}}, BackendError, "did you mean group_size"),
        ({"arg": ["eps=numpy.flaot32"]}, BackendError, "cannot read numpy.flaot32"),
        ({"recipes": "mxfp4"}, TypeError, "did you mean recipe"),
        ({"layout": "sideways"}, ValueError, "--layout"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        conforms(shipped.group_size, **options)


def test_assert_conforms_takes_the_options_of_check(tmp_path):
    def quantize(x, floor):
        q = fpsim.quantize(np.where(np.isnan(x), floor, x).astype(x.dtype), "mxfp4")
        return q.codes, q.scales

    check = partial(conforms, quantize, recipe="mxfp4", arg={"floor": 1.0}, multiple_of=(2, 32), dtype=np.float32)
    with pytest.raises(AssertionError, match="special-value"):
        check()
    (result,) = check(fail_on="minor")
    assert (result.verdict, result.covered["dtypes"]) == ("fail", ["float32"])
    (known := tmp_path / "known.toml").write_text('[[expected]]\nfault = "special-value"\nreason = "By design."')
    check(expected_failures=known)
    with pytest.raises(AssertionError, match="remove the entry"):
        check(expected_failures=known, arg={"floor": np.nan})


def test_contiguous_and_slack_are_the_users_to_declare():
    def ignores_strides(x):
        q = fpsim.quantize(x.ravel("K").reshape(x.shape), "mxfp4")
        return q.codes, q.scales

    def narrow(x, scale):
        inverse = (1 / scale).astype(ml_dtypes.bfloat16).astype(np.float32)
        return fpsim.encode(x.astype(np.float32) * inverse, "e4m3fn")

    for function, recipe, option in (
        (ignores_strides, "mxfp4", {"contiguous": True}),
        (narrow, TENSOR, {"slack": 0.004}),
    ):
        with pytest.raises(AssertionError, match=r"stride|operation-order"):
            conforms(function, recipe=recipe)
        conforms(function, recipe=recipe, **option)


@pytest.mark.parametrize(
    ("name", "recipe"), [("as_dict", "mxfp4"), ("as_named_tuple", TENSOR), ("packed_exponents", GROUPS)]
)
def test_assert_lawful_takes_what_a_bare_function_returns(name, recipe, monkeypatch):
    function = getattr(shipped, name)
    testing.assert_lawful(X, function(X))
    testing.assert_lawful(X, function(X), recipe)
    monkeypatch.setattr(shipped.Arithmetic, "wrong", True)
    for named in (recipe, None):
        with pytest.raises(AssertionError):
            testing.assert_lawful(X, function(X), named)


@pytest.mark.parametrize("dialect", ["modelopt", "te"])
def test_assert_lawful_holds_a_tuple_to_its_global_scale(dialect):
    q = fpsim.quantize(X, f"nvfp4:{dialect}")
    testing.assert_lawful(X, (q.codes, q.scales, q.global_scale), recipe="nvfp4")
    testing.assert_lawful(X, (q.codes, q.scales), recipe="nvfp4", global_scale=q.global_scale)
    with pytest.raises(AssertionError, match="global scale"):
        testing.assert_lawful(X, (q.codes, q.scales, q.global_scale * 2), recipe="nvfp4")
    with pytest.raises(AssertionError, match="no global scale"):
        testing.assert_lawful(X, (q.codes, q.scales), recipe="nvfp4")


def test_a_role_can_be_given_to_a_parameter():
    def quantize(t, u=None):
        q = fpsim.quantize(t, TENSOR, scales=u)
        return q.codes, q.scales

    (result,) = conforms(quantize, recipe=TENSOR, arg={"u": "@scales"}, case="quantize/*/static-*")
    assert result.tested["static"]


def test_a_kernel_that_reads_two_sizes_takes_only_matrices():
    def into(out, x, scales):
        corner = x.ravel()[: x.shape[0] * x.shape[1]].reshape(x.shape[:2])
        q = fpsim.quantize(corner, ROW)
        out.flat[: corner.size], scales.flat[: len(x)] = q.codes.ravel(), q.scales.ravel()

    def returning(x):
        into(out := np.zeros(x.shape, np.uint8), x, scales := np.ones((*x.shape[:-1], 1), np.float32))
        return out, scales

    assert any("unwritten" in reason for reason in conforms(into, recipe=ROW)[0].unchecked)
    with pytest.raises(AssertionError, match="not a matrix"):
        conforms(returning, recipe=ROW)


def test_a_static_scales_reciprocal_must_not_overflow_float16():
    def quantize(x, scale):
        inverse = 1 / scale
        inverse = np.where(np.isinf(inverse.astype(x.dtype)), np.inf, inverse)
        return fpsim.encode(x.astype(np.float32) * inverse, "e4m3fn")

    with pytest.raises(AssertionError, match="severity  major"):
        conforms(quantize, recipe=TENSOR, dtype="float16", case="quantize/*/static-small.f16")


def test_a_static_quantizers_scheme_is_inferred():
    def quantize(x, scale):
        return fpsim.encode(x.astype(np.float32) / scale, "e5m2")

    (result,) = conforms(quantize, case="quantize/*/static-*")
    assert (result.subject, result.verdict) == ("fp8-e5m2-tensor", "exact")
