"""Bugs that only the shapes of real models show."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.golden.cases import sizes
from fpsim.golden.cases.products import bias_for
from fpsim.harness.hypotheses.triggers import size_triggers
from fpsim.harness.ops import operations, run_check
from fpsim.harness.ops.check import Check, Settings
from fpsim.harness.sources.backend import Backend
from fpsim.records import get_recipe


def examine(operation, subject, function, **settings):
    kind = "FORMATS" if operation in ("encode", "decode") else "RECIPES"
    module = SimpleNamespace(**{operation: function, kind: [subject]})
    return run_check(Backend.of(lambda: module), operation, subject, Settings(examples=1, **settings))


@pytest.mark.parametrize("name", ["nvfp4:modelopt", "nvfp4:te", "mxfp4", "fp8-e4m3fn-128x128", "fp8-e5m2-tensor"])
def test_the_quick_answers_of_large_products_are_the_simulators(name):
    recipe = get_recipe(name)
    plain = sizes.sized_product((recipe, recipe), (5, 9, 7168 + 39))
    narrow = sizes.with_options(plain, bias=bias_for(plain, "bfloat16"), out_dtype="bfloat16")
    for problem in (plain, narrow, sizes.with_options(plain, bias=bias_for(plain))):
        assert problem.expected.all()
        assert problem.expected.tobytes() == fpsim.scaled_mm(problem.a, problem.b, **problem.options).tobytes()


def test_a_maximum_over_part_of_a_long_row():
    def quantize(x, recipe):
        window = np.where(np.arange(x.shape[-1]) < 1024, x, 0).astype(x.dtype)
        scales = fpsim.quantize(window, recipe).scales
        return fpsim.Quantized(fpsim.encode(x.astype(np.float32) / scales, "e4m3fn"), scales, None, recipe)

    def short_rows_are_right(x, recipe):
        return (fpsim.quantize if x.shape[-1] <= 1024 else quantize)(x, recipe)

    (finding,) = examine("quantize", "fp8-e4m3fn-row", short_rows_are_right, max_elements=1 << 17).findings
    assert (finding.fault, finding.severity) == ("amax-window", "major")
    assert "right up to columns = 1024" in finding.trigger


def test_a_product_that_is_skipped_for_many_rows():
    def scaled_mm(a, b):
        return fpsim.scaled_mm(a, b) * np.float32(a.shape[0] < 1024)

    (finding,) = examine("scaled_mm", "mxfp4", scaled_mm, cases=("scaled_mm/mxfp4/size-1031x24x2080",)).findings
    assert "right up to M = 1023 and wrong at 1024" in finding.trigger


def test_a_size_that_is_right_by_chance_does_not_move_the_boundary():
    def fails(shape):
        return shape[0] > 2048 and shape[0] % 4 != 2

    assert list(size_triggers(fails, (7168,), (1,), ["N"])) == ["right up to N = 2048 and wrong at 2049"]


def test_a_row_index_of_16_bits():
    def dequantize(q):
        rows = np.arange(len(q.scales)).astype(np.uint16)
        return fpsim.dequantize(replace(q, scales=q.scales[rows]))

    result = examine("dequantize", "mxfp4", dequantize, cases=("dequantize/mxfp4/size-65669x32",))
    assert "right up to rows = 65536" in result.findings[0].trigger


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_one_wrong_16_bit_input(dtype):
    def encode(x, format):
        codes = fpsim.encode(x, format)
        return np.where(x.view(np.uint16) == 0x3F9B, 0, codes) if x.dtype == dtype else codes

    assert examine("encode", "e4m3fn", encode, max_elements=1).verdict == "fail"


def test_shapes_that_are_left_out_are_counted():
    result = examine("decode", "e2m1", fpsim.decode, max_elements=1 << 16)
    assert result.unchecked == {"the shapes of real models that have over 65536 elements": 2}
    assert result.covered["columns"] == 14343


def test_dialects_share_the_shapes_and_miss_none():
    recipes, shapes = ["mxfp4:ocp", "mxfp4:round-up", "nvfp4"], sizes.tensor_shapes(get_recipe("mxfp4").scheme)
    backend = Backend.of(lambda: SimpleNamespace(RECIPES=recipes, quantize=fpsim.quantize))
    checks = [Check(backend, operations()["quantize"], recipe, Settings()) for recipe in recipes]
    first, second, alone = ([shape for _, shape in check.large_shapes(shapes)] for check in checks)
    assert (sorted(first + second), alone) == (sorted(shapes), shapes)
    assert [bool(check.result.notes) for check in checks] == [True, True, False]
