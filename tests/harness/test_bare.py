import pytest

from fpsim.harness.core.errors import BackendError
from fpsim.harness.ops import run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import Pins
from tests.suite.running import write

KERNELS = """
    import ml_dtypes
    def packed(x):
        p = fpsim.pack(fpsim.quantize(x, "nvfp4:modelopt"))
        return p.data, p.scales.view(ml_dtypes.float8_e4m3fn), float(p.global_scale)
    def swizzled(x, global_scale=None):
        p = fpsim.pack(fpsim.quantize(x, "nvfp4:te", global_scale=global_scale), swizzle=True)
        return p.global_scale, p.scales.reshape(-1, 16), p.data
    def as_floats(x, inverse):
        q = fpsim.quantize(x, "nvfp4:compressed-tensors", global_scale=inverse)
        return fpsim.decode(q.codes, "e2m1"), fpsim.decode(q.scales, "e4m3fn")
    def high_first(x):
        p = fpsim.pack(fpsim.quantize(x, "mxfp4:gguf"))
        return p.data << 4 | p.data >> 4, p.scales
    def per_tensor(x):
        q = fpsim.quantize(x, "fp8-e5m2-tensor")
        return q.codes.view(ml_dtypes.float8_e5m2), q.scales
    def aligned(x):
        assert x.dtype == ml_dtypes.bfloat16 and x.shape[0] % 128 == 0 and x.shape[1] % 128 == 0
        p = fpsim.pack(fpsim.quantize(x, "mxfp8-e4m3:torchao-ceil"), swizzle=True)
        return p.data, p.scales
    def dequantize(data, scales, g):
        return fpsim.dequantize(fpsim.Packed(data, scales, g, "nvfp4", (*data.shape[:-1], 2 * data.shape[-1])))
    def cast(x):
        return fpsim.encode(x, "e5m2", overflow="nonfinite").view(ml_dtypes.float8_e5m2)
    def nothing(x):
        pass
"""


@pytest.fixture
def examine(tmp_path):
    path = write(tmp_path / "kernels.py", KERNELS)

    def examine(function, operation, subject, **pins):
        kind = "formats" if operation == "encode" else "recipes"
        backend = Backend.open(f"{path}:{function}", Pins(**{kind: (subject,)}, **pins), in_process=True)
        result = run_check(backend, operation, subject, Settings(max_elements=1, examples=3))
        return result, " ".join(backend.declared.constants["CONVENTIONS"] + result.notes + list(result.unchecked))

    return examine


@pytest.mark.parametrize(
    ("function", "dialect", "pins", "said"),
    [
        ("packed", "nvfp4:modelopt", {}, ["packed two to a byte", "row-major", "multiplies (detected)"]),
        ("swizzled", "nvfp4:te", {}, ["swizzled 128x4 (detected)", "divides (detected)"]),
        ("as_floats", "nvfp4:compressed-tensors", {}, ["one to an element", "divides (assumed"]),
        ("high_first", "mxfp4:gguf", {"nibble_order": "high-first"}, ["high nibble (declared)"]),
        ("per_tensor", "fp8-e5m2-tensor:plain", {}, ["NumPy"]),
        (
            "aligned",
            "mxfp8-e4m3:torchao-ceil",
            {"dtypes": ("bfloat16",), "multiple_of": "128x128"},
            ["swizzled", "float32 input"],
        ),
    ],
)
def test_conventions_are_found_and_the_dialect_identified(examine, function, dialect, pins, said):
    result, remarks = examine(function, "quantize", dialect.partition(":")[0], **pins)
    assert (result.verdict, result.dialect) == ("exact", dialect), (result.findings, result.errors)
    assert [words for words in said if words not in remarks] == []


@pytest.mark.parametrize(
    ("function", "subject", "pins", "fault"),
    [
        ("high_first", "mxfp4", {}, "nibble-order"),
        ("as_floats", "nvfp4", {"global_scale": "multiply"}, "scale-misapplied"),
        ("packed", "nvfp4", {"global_scale": "divide"}, "scale-misapplied"),
        ("packed", "nvfp4:torchao", {}, "operation-order"),
    ],
)
def test_a_pin_that_the_function_does_not_keep_is_a_finding(examine, function, subject, pins, fault):
    assert [finding.fault for finding in examine(function, "quantize", subject, **pins)[0].findings] == [fault]


def test_limits_are_found_and_said(examine):
    result, remarks = examine("aligned", "quantize", "mxfp8-e4m3")
    assert (result.verdict, result.covered["dtypes"]) == ("exact", ["bfloat16"])
    for words in ("rows in multiples of 128", "columns in multiples of 128", "no float32 or float16"):
        assert words in remarks


def test_a_limit_that_is_pinned_away_is_an_error_that_says_how_to_declare_it(examine):
    result, _ = examine("aligned", "quantize", "mxfp8-e4m3", multiple_of="1")
    assert result.verdict == "error"
    assert any("--multiple-of" in error.cause for error in result.errors)


def test_other_operations(examine):
    assert examine("dequantize", "dequantize", "nvfp4", multiple_of="16")[0].verdict == "exact"
    result, remarks = examine("cast", "encode", "e5m2")
    assert (result.verdict, "overflow policy is nonfinite" in remarks) == ("exact", True)
    assert [f.fault for f in examine("cast", "encode", "e5m2", overflow="saturate")[0].findings] == ["overflow"]


@pytest.mark.parametrize(("function", "message"), [("nothing", "codes, scales"), ("pakced", "did you mean packed")])
def test_what_cannot_be_adapted_is_named(examine, function, message):
    with pytest.raises(BackendError, match=message):
        examine(function, "quantize", "nvfp4")
