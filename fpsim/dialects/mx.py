"""MX: blocks of 32 under a power-of-two scale. Dialects differ in how they choose its exponent."""

import numpy as np

from fpsim.codec import encode_float32
from fpsim.dialects.base import FLT_TRUE_MIN, Dialect, Floats, PositiveZero
from fpsim.records.formats import E2M1


def _split(value: Floats) -> tuple[Floats, np.ndarray]:
    """Exactly significand * 2^exponent, the significand in [1, 2). Zero counts as the least float32."""
    half, above = np.frexp(np.maximum(value, FLT_TRUE_MIN))
    return 2 * half, above - 1


def _log2(value: Floats) -> Floats:
    """A correctly rounded float32 logarithm, which is a whole number for values just beside a power of two too."""
    return np.log2(value.astype(np.float64)).astype(np.float32)


def _ties_toward_zero(scaled: Floats) -> np.ndarray:
    return encode_float32(np.nextafter(scaled, np.float32(0)), E2M1, "nearest-away")


class Mx(Dialect):
    def exponent(self, a: Floats) -> np.ndarray:
        raise NotImplementedError

    def stored_scale(self, a: Floats, g: Floats) -> np.ndarray:
        return (np.clip(self.exponent(a), -127, 127) + 127).astype(np.uint8)


class Floor(Mx):
    """The OCP rule: a lands in the element's top binade, and may clip. The rules below go one higher for some a."""

    def one_higher(self, significand: Floats) -> np.ndarray | bool:
        return False

    def exponent(self, a: Floats) -> np.ndarray:
        significand, exponent = _split(a)
        return exponent - self.element.max_exponent + self.one_higher(significand)


class RoundUp(Floor):
    """The exact ceiling of log2(a/Q): nothing clips."""

    def one_higher(self, significand: Floats) -> np.ndarray:
        return significand > self.element.max / 2.0**self.element.max_exponent


class Ceil(Floor):
    def one_higher(self, significand: Floats) -> np.ndarray:
        return significand > 1


class Even(Floor):
    """a is first rounded to the element's precision."""

    def one_higher(self, significand: Floats) -> np.ndarray:
        return significand >= 2 - 2.0 ** -(self.element.mantissa_bits + 1)


class CompressedTensors(Floor):
    """E2M1's threshold, whatever the element format."""

    def one_higher(self, significand: Floats) -> np.ndarray:
        return significand >= 1.75

    def codes(self, scaled: Floats) -> np.ndarray:
        return PositiveZero(self.recipe, self.dtype).codes(scaled) if self.element.bits == 4 else super().codes(scaled)


class TorchaoRceil(Mx):
    def exponent(self, a: Floats) -> np.ndarray:
        return np.ceil(_log2(a / self.Q))


class ModelOpt(TorchaoRceil):
    """Ties go toward zero, and only a positive value gets a clear sign bit."""

    def codes(self, scaled: Floats) -> np.ndarray:
        return np.where(scaled == 0, np.uint8(E2M1.sign_mask), _ties_toward_zero(scaled))


class Gguf(Mx):
    """A search for the first nearest table entry: ties go toward zero, and there is no -0."""

    def exponent(self, a: Floats) -> np.ndarray:
        return np.floor(_log2(a)) - 2

    def codes(self, scaled: Floats) -> np.ndarray:
        codes = _ties_toward_zero(scaled)
        return np.where(codes == self.element.sign_mask, np.uint8(0), codes)


class Fbgemm(Mx):
    """MX4 on CPU in mode `even`: ties go away from zero."""

    def exponent(self, a: Floats) -> np.ndarray:
        bumped = (a.view(np.int32) + (2**21 - 1)).view(np.float32)
        return np.floor(np.fmin(_log2(bumped), 128)) - 2  # the library's sum runs into NaN near the top

    def codes(self, scaled: Floats) -> np.ndarray:
        return encode_float32(scaled, self.element, "nearest-away")


DIALECTS: dict[str, type[Dialect]] = {
    "ocp": Floor,
    "round-up": RoundUp,
    "torchao-floor": Floor,
    "torchao-ceil": Ceil,
    "torchao-even": Even,
    "torchao-rceil": TorchaoRceil,
    "compressed-tensors": CompressedTensors,
    "jax": RoundUp,  # a * (1/448), rounded to any input dtype, crosses a power of two exactly where a/448 does
    "modelopt": ModelOpt,
    "gguf": Gguf,
    "fbgemm": Fbgemm,
}
