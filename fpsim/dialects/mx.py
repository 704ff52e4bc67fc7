"""MX: blocks, usually of 32, under a power-of-two scale. Dialects differ in how they choose its exponent."""

import numpy as np

from fpsim.codec import encode_float32
from fpsim.dialects.base import Dialect, Floats, PositiveZero, log2, split, ties_toward_zero, without_negative_zero
from fpsim.records.formats import E2M1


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
        significand, exponent = split(a)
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
        return np.ceil(log2(a / self.Q))


class ModelOpt(TorchaoRceil):
    """Ties go toward zero, and only a positive value gets a clear sign bit."""

    def codes(self, scaled: Floats) -> np.ndarray:
        return np.where(scaled == 0, np.uint8(E2M1.sign_mask), ties_toward_zero(scaled))


class Gguf(Mx):
    """A search for the first nearest table entry: ties go toward zero, and there is no -0."""

    def exponent(self, a: Floats) -> np.ndarray:
        return np.floor(log2(a)) - 2

    def codes(self, scaled: Floats) -> np.ndarray:
        return without_negative_zero(ties_toward_zero(scaled))


class Fbgemm(Mx):
    """MX4 on CPU in mode `even`: ties go away from zero."""

    def exponent(self, a: Floats) -> np.ndarray:
        bumped = (a.view(np.int32) + (2**21 - 1)).view(np.float32)
        return np.floor(np.fmin(log2(bumped), 128)) - 2  # the library's sum runs into NaN near the top

    def codes(self, scaled: Floats) -> np.ndarray:
        return encode_float32(scaled, self.element, "nearest-away")


class TritonKernels(RoundUp):
    """The ceiling is taken of a float32's bits, so only a zero block gets the least scale. Ties go away from zero."""

    def exponent(self, a: Floats) -> np.ndarray:
        return np.where(a == 0, -127, np.maximum(super().exponent(a), -126))

    def codes(self, scaled: Floats) -> np.ndarray:
        return encode_float32(scaled, self.element, "nearest-away")


class Quark(Even):
    def codes(self, scaled: Floats) -> np.ndarray:
        return without_negative_zero(super().codes(scaled))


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
    "triton-kernels": TritonKernels,
    "quark": Quark,
    "mlx": RoundUp,
}
