"""Elements under float32 scales, in blocks of any shape."""

import ml_dtypes
import numpy as np

from fpsim.dialects.base import (
    FLT_MAX,
    FLT_TRUE_MIN,
    ONE,
    Dialect,
    Floats,
    log2,
    split,
    ties_toward_zero,
    without_negative_zero,
)

FLT_MIN = np.finfo(np.float32).tiny


def _power_above(value: Floats) -> Floats:
    """The least normal power of two that is at least `value`."""
    significand, exponent = split(np.maximum(value, FLT_MIN))
    return np.ldexp(ONE, exponent + (significand > 1))


def _power_by_log2(value: Floats) -> Floats:
    """The same through a float32 logarithm, which misses a value that is a few ulp above a power of two."""
    return np.ldexp(ONE, np.ceil(log2(np.maximum(value, FLT_MIN))).astype(np.int32))


class Plain(Dialect):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return np.where(a == 0, ONE, np.maximum(a / self.Q, FLT_TRUE_MIN))

    def quotient(self, x: Floats, s: Floats) -> Floats:
        return x / s

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return np.clip(self.quotient(x, s), -self.Q, self.Q)


class ByReciprocal(Plain):
    def quotient(self, x: Floats, s: Floats) -> Floats:
        return x * np.minimum(ONE / s, FLT_MAX)


class Ue8m0(Plain):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return _power_above(super().stored_scale(a, g))


class Torchao(Plain):
    """Float8Tensor, which divides in the input's dtype."""

    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        narrow = self.narrow(a / self.Q)
        return np.where(narrow == 0, super().stored_scale(a, g), narrow)  # the library goes on to divide by zero


class CompressedTensors(Torchao):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return np.where(a == 0, np.float32(ml_dtypes.finfo(self.dtype).eps), super().stored_scale(a, g))

    def quotient(self, x: Floats, s: Floats) -> Floats:
        return self.narrow(x / s) + np.float32(0)  # its zero point, which turns -0 into +0


class DeepSeek(Plain):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return np.maximum(a, np.float32(1e-4)) / self.Q


class DeepSeekUe8m0(DeepSeek):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return _power_by_log2(super().stored_scale(a, g))


class DeepGemm(ByReciprocal, DeepSeek):
    def codes(self, scaled: Floats) -> np.ndarray:
        return without_negative_zero(ties_toward_zero(scaled)) if self.element.bits == 4 else super().codes(scaled)


class DeepGemmUe8m0(DeepGemm):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return _power_above(super().stored_scale(a, g))


class Vllm(Plain):
    """Its group quantizer in torch, and its per-token one in CUDA."""

    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return np.maximum(a / self.Q, ONE / (self.Q * 512))


class VllmUe8m0(Vllm):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return _power_by_log2(super().stored_scale(a, g))


class VllmToken(ByReciprocal, Vllm):
    """Its per-token quantizer in torch, and its static ones."""


class VllmCuda(ByReciprocal):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return np.maximum(a, np.float32(1e-10)) / self.Q


class VllmCudaUe8m0(VllmCuda):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return _power_above(np.maximum(super().stored_scale(a, g), np.float32(1e-10)))


class VllmTriton(Plain):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return np.maximum(a, np.float32(1e-10)) * (ONE / self.Q)


class VllmTritonUe8m0(VllmTriton):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return _power_by_log2(super().stored_scale(a, g))


class ByMultiplier(ByReciprocal):
    """Elements are multiplied by a number that is worked out from a, and not from the stored scale."""

    def multiplier(self, a: Floats) -> Floats:
        raise NotImplementedError

    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return ONE / self.multiplier(a)

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return x * self.multiplier(a)

    def scaled_by_given(self, x: Floats, s: Floats, g: Floats) -> Floats:
        return self.quotient(x, s)


class TorchaoTraining(ByMultiplier):
    def multiplier(self, a: Floats) -> Floats:
        return (self.element.max / np.maximum(a.astype(np.float64), 1e-12)).astype(np.float32)


class Sglang(VllmTriton, ByMultiplier):
    def multiplier(self, a: Floats) -> Floats:
        return self.Q / np.maximum(a, np.float32(1e-10))


class SglangUe8m0(ByReciprocal, VllmTriton):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return _power_above(super().stored_scale(a, g))


class TransformerEngine(ByMultiplier):
    def multiplier(self, a: Floats) -> Floats:
        largest, multiplier = np.float32(ml_dtypes.finfo(self.dtype).max), self.Q / a
        return np.where(a == 0, ONE, np.where(np.isinf(multiplier), largest, multiplier))


class TransformerEngineUe8m0(TransformerEngine):
    def multiplier(self, a: Floats) -> Floats:
        return np.ldexp(ONE, split(super().multiplier(a))[1])


class Transformers(ByMultiplier):
    def multiplier(self, a: Floats) -> Floats:
        return np.where(a == 0, ONE, np.minimum((ONE / a) * self.Q, FLT_MAX))


class TransformersUe8m0(Transformers):
    def multiplier(self, a: Floats) -> Floats:
        return ONE / _power_by_log2(ONE / super().multiplier(a))


DIALECTS: dict[str, type[Dialect]] = {
    "plain": Plain,
    "rocm224": Plain,
    "torchao": Torchao,
    "torchao-training": TorchaoTraining,
    "ue8m0": Ue8m0,
    "deepgemm": DeepGemm,
    "deepgemm-ue8m0": DeepGemmUe8m0,
    "deepseek": DeepSeek,
    "deepseek-ue8m0": DeepSeekUe8m0,
    "vllm": Vllm,
    "vllm-ue8m0": VllmUe8m0,
    "vllm-token": VllmToken,
    "vllm-cuda": VllmCuda,
    "vllm-cuda-ue8m0": VllmCudaUe8m0,
    "vllm-triton": VllmTriton,
    "vllm-triton-ue8m0": VllmTritonUe8m0,
    "sglang": Sglang,
    "sglang-ue8m0": SglangUe8m0,
    "te": TransformerEngine,
    "te-ue8m0": TransformerEngineUe8m0,
    "transformers": Transformers,
    "transformers-ue8m0": TransformersUe8m0,
    "compressed-tensors": CompressedTensors,
    "quark": CompressedTensors,
}
