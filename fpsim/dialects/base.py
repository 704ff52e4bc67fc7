"""The steps of a quantizer that dialects may do differently.

Here and in the dialects, x is an element, a its block's largest magnitude, s the block's decoded scale, g the global
scale as the dialect stores it and Q the element maximum. Each operation rounds once, to float32.
"""

from typing import TypeAlias

import numpy as np

from fpsim.codec import code_values, encode_float32
from fpsim.records import Recipe
from fpsim.records.formats import E2M1

Floats: TypeAlias = np.ndarray

ONE = np.float32(1)
FLT_MAX = np.finfo(np.float32).max
FLT_TRUE_MIN = np.finfo(np.float32).smallest_subnormal


def split(value: Floats) -> tuple[Floats, np.ndarray]:
    """Exactly significand * 2^exponent, the significand in [1, 2). Zero counts as the least float32."""
    half, above = np.frexp(np.maximum(value, FLT_TRUE_MIN))
    return 2 * half, above - 1


def log2(value: Floats) -> Floats:
    """A correctly rounded float32 logarithm, which is a whole number for values just beside a power of two too."""
    return np.log2(value.astype(np.float64)).astype(np.float32)


def ties_toward_zero(scaled: Floats) -> np.ndarray:
    return encode_float32(np.nextafter(scaled, np.float32(0)), E2M1, "nearest-away")


def without_negative_zero(codes: np.ndarray) -> np.ndarray:
    return np.where(codes == E2M1.sign_mask, np.uint8(0), codes)


class Dialect:
    """One library's arithmetic on finite float32 blocks, for input that was of `dtype`."""

    global_scale_of_zeros = ONE
    lifts_vanishing = True  # whether a tensor near underflow is moved to mid-range first

    def __init__(self, recipe: Recipe, dtype: np.dtype) -> None:
        self.recipe, self.dtype = recipe, dtype
        self.element, self.scale_format = recipe.scheme.element, recipe.scheme.scale_format
        self.Q = np.float32(recipe.element_max)

    def global_scale(self, amax: Floats) -> Floats:
        """The global scale of a tensor whose largest magnitude is `amax` > 0."""
        raise NotImplementedError

    def stored_scale(self, a: Floats, g: Floats) -> np.ndarray:
        """The block scale as stored: a code, or a float32."""
        raise NotImplementedError

    def chosen_scale(self, x: Floats, a: Floats, g: Floats) -> np.ndarray:
        """`stored_scale`, for a dialect that looks at the elements too. Axes 2 and 4 of x lie within a block."""
        return self.stored_scale(a, g)

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        """The element, ready to be rounded."""
        return x / s

    def scaled_by_given(self, x: Floats, s: Floats, g: Floats) -> Floats:
        """The same under the caller's scale, where a has no say."""
        return self.scaled(x, s * self.Q, s, g)

    def codes(self, scaled: Floats) -> np.ndarray:
        return encode_float32(scaled, self.element)

    def scale_value(self, stored: np.ndarray) -> Floats:
        return stored if self.scale_format is None else code_values(self.scale_format).take(stored)

    def dequantized(self, q: Floats, s: Floats, g: Floats) -> Floats:
        return q * (s / g if self.recipe.global_divides else s * g)

    def narrow(self, value: Floats) -> Floats:
        """Rounded to the input's dtype, for libraries that do not widen their input first."""
        return value.astype(self.dtype).astype(np.float32)


class PositiveZero(Dialect):
    """For libraries that take the sign from `value < 0`, so that an exact -0 is stored as +0."""

    def codes(self, scaled: Floats) -> np.ndarray:
        return super().codes(scaled + np.float32(0))
