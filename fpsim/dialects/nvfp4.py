"""NVFP4: E2M1 elements, E4M3 block scales and a float32 global scale."""

import numpy as np

from fpsim.codec import code_values, encode_float32
from fpsim.dialects.base import FLT_MAX, FLT_TRUE_MIN, ONE, Dialect, Floats, PositiveZero, without_negative_zero
from fpsim.records.formats import E4M3FN

SIX = np.float32(6)
SIXTH = ONE / SIX
SPAN = np.float32(6 * 448)


class Nvfp4(Dialect):
    def global_scale(self, amax: Floats) -> Floats:
        span = np.float32(self.recipe.span)
        return np.minimum(span / amax, FLT_MAX) if self.recipe.global_divides else np.maximum(amax / span, FLT_TRUE_MIN)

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


class Quark(ModelOpt):
    def codes(self, scaled: Floats) -> np.ndarray:
        return without_negative_zero(super().codes(scaled))


class Mlx(Nvfp4):
    """One level."""

    def ratio(self, a: Floats, g: Floats) -> Floats:
        return a / SIX

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return np.where(s == 0, x * 0, x / s)


class MlxExperts(Nvfp4):
    """Its stacked experts, which have a global scale each. g divides."""

    def ratio(self, a: Floats, g: Floats) -> Floats:
        return self.narrow(a / SIX) * g

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return np.where(s == 0, x * 0, self.narrow(x / s) * g)


class FlashInfer(Nvfp4):
    """g divides. The CUDA kernels' reciprocals are approximate, and these are exact."""

    def ratio(self, a: Floats, g: Floats) -> Floats:
        return g * (a * SIXTH)

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return x * np.minimum(ONE / (s * (ONE / g)), FLT_MAX)


class VllmCuda(FlashInfer):
    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return np.where(s == 0, x * 0, super().scaled(x, a, s, g))


class Vllm(PositiveZero, FlashInfer):
    """Its emulation in torch, where the reciprocal of zero is 1e-8."""

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return np.where(s == 0, x * np.float32(1e-8), super().scaled(x, a, s, g))


class FlashInferToken(TransformerEngine):
    """The caps on its global scale and its multipliers keep it finite, so they stay as the library has them."""

    global_scale_of_zeros = FLT_MAX
    lifts_vanishing = False


class FourOverSix(TransformerEngine):
    """Each block's largest magnitude is scaled to 6 or to 4, whichever loses less."""

    def ratio(self, a: Floats, g: Floats) -> Floats:
        return (a / SIX) * g

    def penalty(self, error: Floats) -> Floats:
        return np.abs(error)

    def loss(self, x: Floats, a: Floats, stored: np.ndarray, g: Floats) -> Floats:
        s = self.scale_value(stored)
        q = code_values(self.element).take(self.codes(self.scaled(x, a, s, g)))
        return np.cumsum(self.penalty((q * s) * (ONE / g) - x), axis=-1)[..., -1:]  # summed in order

    def chosen_scale(self, x: Floats, a: Floats, g: Floats) -> np.ndarray:
        to_six, to_four = self.stored_scale(a, g), encode_float32(self.ratio(a, g) * np.float32(1.5), E4M3FN)
        return np.where(self.loss(x, a, to_four, g) < self.loss(x, a, to_six, g), to_four, to_six)


class FourOverSixSquared(FourOverSix):
    def penalty(self, error: Floats) -> Floats:
        return error * error


DIALECTS: dict[str, type[Dialect]] = {
    "torchao": Torchao,
    "modelopt": ModelOpt,
    "te": TransformerEngine,
    "compressed-tensors": CompressedTensors,
    "jax": Jax,
    "vllm": Vllm,
    "vllm-cuda": VllmCuda,
    "flashinfer": FlashInfer,
    "flashinfer-token": FlashInferToken,
    "flashinfer-4over6": FourOverSix,
    "flashinfer-4over6-mse": FourOverSixSquared,
    "te-4over6": FourOverSix,
    "te-4over6-mse": FourOverSixSquared,
    "quark": Quark,
    "mlx": Mlx,
    "mlx-experts": MlxExperts,
}
