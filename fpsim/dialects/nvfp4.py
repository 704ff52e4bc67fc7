"""NVFP4: E2M1 elements, E4M3 block scales and a float32 global scale."""

import numpy as np

from fpsim.codec import encode_float32
from fpsim.dialects.base import FLT_MAX, FLT_TRUE_MIN, ONE, Dialect, Floats, PositiveZero
from fpsim.records.formats import E4M3FN

SIX = np.float32(6)
SIXTH = ONE / SIX
SPAN = np.float32(6 * 448)


class Nvfp4(Dialect):
    def global_scale(self, amax: Floats) -> Floats:
        return np.maximum(amax / SPAN, FLT_TRUE_MIN)

    def ratio(self, a: Floats, g: Floats) -> Floats:
        """The block scale before it is rounded to E4M3."""
        raise NotImplementedError

    def stored_scale(self, a: Floats, g: Floats) -> np.ndarray:
        return encode_float32(self.ratio(a, g), E4M3FN)


class Torchao(Nvfp4):
    """With g = 1 this is also torchao's one-level arithmetic."""

    def ratio(self, a: Floats, g: Floats) -> Floats:
        return np.maximum((a / SIX) / g, 2.0**-6)

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return x * ((ONE / g) / s)


class ModelOpt(PositiveZero, Nvfp4):
    def ratio(self, a: Floats, g: Floats) -> Floats:
        ratio = a / (SIX * g)
        return np.where(ratio == 0, ONE, np.maximum(ratio, 2.0**-9))

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return x / (s * g)


class TransformerEngine(PositiveZero, Nvfp4):
    """g divides."""

    def global_scale(self, amax: Floats) -> Floats:
        return np.minimum(SPAN / amax, FLT_MAX)

    def ratio(self, a: Floats, g: Floats) -> Floats:
        return a * (g * SIXTH)

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return x * np.minimum(ONE / (s * (ONE / g)), FLT_MAX)


class CompressedTensors(PositiveZero, Nvfp4):
    """g divides."""

    def global_scale(self, amax: Floats) -> Floats:
        narrow = self.narrow(self.narrow(ONE / amax) * SPAN)
        # Where that overflows the library takes 1, which zeroes the tensor.
        return np.where(np.isfinite(narrow), narrow, np.minimum((ONE / amax) * SPAN, FLT_MAX))

    def ratio(self, a: Floats, g: Floats) -> Floats:
        ratio = g * self.narrow(a / SIX)
        return np.where(ratio <= 2.0**-10, np.float32(0.125), ratio)  # in place of a scale that rounds to zero

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return x / (s / g)


class Jax(Nvfp4):
    """The source divides three times; XLA multiplies by reciprocals."""

    def ratio(self, a: Floats, g: Floats) -> Floats:
        return (a * (ONE / g)) * SIXTH

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return (x * (ONE / g)) * np.minimum(ONE / s, FLT_MAX)  # the cap keeps 0 * (1/0) a zero


DIALECTS: dict[str, type[Dialect]] = {
    "torchao": Torchao,
    "modelopt": ModelOpt,
    "te": TransformerEngine,
    "compressed-tensors": CompressedTensors,
    "jax": Jax,
}
