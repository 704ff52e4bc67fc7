"""Operands for tests, and a slow oracle in fractions."""

from fractions import Fraction

import ml_dtypes
import numpy as np

import fpsim
from fpsim.blocks import spread
from fpsim.records.operands import output_dtype


def bits(array):
    array = np.asarray(array)
    return array.view(f"u{array.itemsize}")


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert bits(expected).any()
    np.testing.assert_array_equal(bits(got), bits(expected))


def finite_codes(rng, fmt, shape):
    values = fpsim.decode(np.arange(1 << fpsim.get_format(fmt).bits, dtype=np.uint8), fmt)
    return rng.choice(np.flatnonzero(np.isfinite(values)), shape).astype(np.uint8)


def random_operand(rng, recipe, shape, octaves=4):
    """Any finite codes, under scales that spread over so many octaves."""
    scheme = fpsim.get_recipe(recipe).scheme
    scales = np.asarray(2 ** rng.uniform(-octaves, octaves, scheme.scales_shape(shape)), np.float32)
    if scheme.scale_format is not None:
        scales = fpsim.encode(scales, scheme.scale_format)
    g = np.float32(rng.uniform(0.01, 9)) if scheme.two_level else None
    return fpsim.Quantized(finite_codes(rng, scheme.element, shape), scales, g, recipe)


def fractions(values):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(values).astype(np.float64))


def true_values(q):
    scheme = q.recipe.scheme
    scales = q.scales if scheme.scale_format is None else fpsim.decode(q.scales, scheme.scale_format)
    g = Fraction(1 if q.global_scale is None else float(q.global_scale))
    values = fractions(fpsim.decode(q.codes, scheme.element)) * fractions(spread(scales, scheme, q.shape))
    return values / g if q.recipe.global_divides else values * g


def round_fractions(values, dtype):
    dtype = output_dtype(dtype)
    info = ml_dtypes.finfo(dtype)

    def nearest(value):
        exponent = info.minexp
        if value:
            exponent = value.numerator.bit_length() - value.denominator.bit_length()
            exponent = max(exponent - (abs(value) < Fraction(2) ** exponent), info.minexp)
        step = Fraction(2) ** (exponent - info.nmant)
        magnitude = float(round(abs(value) / step) * step)
        magnitude = min(magnitude, float(info.max)) if dtype.itemsize == 1 else magnitude
        return -magnitude if value < 0 else magnitude

    with np.errstate(over="ignore"):
        return np.vectorize(nearest, otypes=[np.float64])(values).astype(dtype)


def true_product(a, b, bias=None, out_dtype="float32", out_scale=1):
    total = true_values(a) @ true_values(b).T + (0 if bias is None else fractions(bias))
    return round_fractions(total * Fraction(float(np.float32(out_scale))), out_dtype)
