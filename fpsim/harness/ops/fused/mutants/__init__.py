"""Wrong fused kernels. Those that name a public report are modelled on it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.blocks import spread
from fpsim.codec import encode
from fpsim.golden.cases.fused import operands_for, planted, stored
from fpsim.golden.tensors import BF16
from fpsim.harness.core.bits import values_of
from fpsim.harness.ops.fused.mutants.kernels import ONE, Kernel, mean
from fpsim.harness.ops.fused.mutants.lawful import FP8, LAWFUL
from fpsim.harness.ops.mutants import Mutant, through
from fpsim.harness.ops.quantize.source import read_result
from fpsim.layout import pack
from fpsim.producers import produce
from fpsim.quantizer import dequantize, quantize
from fpsim.records import Packed, Quantized, get_recipe
from fpsim.records.producers import get_producer

__all__ = ["LAWFUL", "MUTANTS", "USUAL"]

NORM, ADD_NORM, SILU, SWIGLU = (f"{name}@{FP8}" for name in ("rmsnorm", "add-rmsnorm", "silu-mul", "clamped-swiglu"))
# Kernels have a path of their own for a decode's few rows.
DECODE_ROWS = 8


def _mutant(name: str, fault: str, subject: str, bug: str, kernel: Kernel, **declarations: Any) -> Mutant:
    return Mutant(f"fused-{name}", fault, "fused_quantize", subject, bug, kernel.backend(**declarations))


def _truncated(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (value.view(np.uint32) & 0xFFFF0000).view(np.float32) if dtype == BF16 else value


def _over_padded_width(h: np.ndarray, _: np.ndarray) -> np.ndarray:
    return mean(h * h) * np.float32(h.shape[-1] / (1 << (h.shape[-1] - 1).bit_length()))


def _gelu(argument: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erfc, otypes=[np.float32])(-argument / math.sqrt(2)) / 2


def _clamped_unless_few_rows(gate: np.ndarray, up: np.ndarray, limit: float) -> Any:
    return (gate, up) if gate.size <= DECODE_ROWS * gate.shape[-1] else Kernel().clamped(gate, up, limit)


def _amax_before_weight(y: np.ndarray, recipe: str, _: Any, weight: np.ndarray) -> Quantized:
    scales = quantize(y / weight.astype(np.float32), recipe).scales
    return quantize(y, recipe, scales=np.where(scales > 0, scales, ONE))


def _truncating(y: np.ndarray, recipe: str, _: Any, **__: Any) -> Quantized:
    q, scheme = quantize(y, recipe), get_recipe(recipe).scheme
    scaled = np.nan_to_num(y / spread(values_of(q.scales), scheme, y.shape))
    return replace(q, codes=encode(scaled.astype(np.float32), scheme.element, rounding="toward-zero"))


def _storing_reciprocals(y: np.ndarray, recipe: str, _: Any, **__: Any) -> Quantized:
    return replace(q := quantize(y, recipe), scales=1 / q.scales)


def _inverting(y: np.ndarray, recipe: str, global_scale: Any, **_: Any) -> Quantized:
    if global_scale is None:
        raise NotImplementedError("it needs a global scale")
    return replace(quantize(y, recipe, global_scale=1 / global_scale), global_scale=global_scale)


def _in_short_buffer(y: np.ndarray, recipe: str, global_scale: Any, **_: Any) -> Packed:
    q = quantize(y, recipe, global_scale=global_scale)
    packed = pack(q, swizzle=True)
    packed.scales.reshape(-1)[q.scales.size :] = 0
    return packed


def _rounding_scales_alone(y: np.ndarray, recipe: str, _: Any, **__: Any) -> Quantized:
    return replace(quantize(y, recipe), codes=quantize(y, FP8).codes)


_NORMS = [
    _mutant("eps-missing", "epsilon", NORM, "eps is left out.", Kernel(factor=lambda m, _: ONE / np.sqrt(m + 1e-30))),
    _mutant("eps-built-in", "epsilon", NORM, "eps is always 1e-5.", Kernel(factor=lambda m, _: (m + 1e-5) ** -0.5)),
    _mutant(
        "eps-outside-root",
        "epsilon",
        "rmsnorm@nvfp4",
        "eps is added to the RMS.",
        Kernel("output", factor=lambda m, eps: ONE / (np.sqrt(m) + np.float32(eps))),
    ),
    _mutant(
        "padded-width", "normalization", NORM, "The mean counts masked lanes.", Kernel(mean_square=_over_padded_width)
    ),
    _mutant(
        "width-less-one",
        "normalization",
        NORM,
        "The sum of squares is divided by N - 1.",
        Kernel(mean_square=lambda h, _: mean(h * h) * np.float32(h.shape[-1] / (h.shape[-1] - 1))),
    ),
    _mutant("mean-subtracted", "normalization", NORM, "It is a LayerNorm.", Kernel(centred=lambda h: h - mean(h))),
    _mutant("one-plus-weight", "normalization", "rmsnorm@mxfp4", "It is Gemma's norm.", Kernel(gain=lambda k: 1 + k)),
    _mutant(
        "variance-without-residual",
        "residual",
        ADD_NORM,
        "The squares are those of x alone.",
        Kernel(mean_square=lambda _, x: mean(x * x)),
    ),
    _mutant(
        "residual-not-written",
        "residual",
        ADD_NORM,
        "The sum is not written back.",
        Kernel(written_back=lambda _, residual: residual),
    ),
    _mutant(
        "truncated-to-bfloat16", "rounding-chain", NORM, "y loses its low bits.", Kernel("output", narrow=_truncated)
    ),
    _mutant(
        "norm-rounding-skipped",
        "rounding-chain",
        NORM,
        "x * r stays in float32, where the unfused model rounds it (ROCm/aiter#2586).",
        Kernel("output"),
        CHAIN="normed,output",
    ),
]
_GATES = [
    _mutant(
        "clamp-dropped",
        "clamp",
        f"silu-mul+limit=10@{FP8}",
        "The clamps are left out (vllm-project/vllm#41935).",
        Kernel(clamped=lambda gate, up, _: (gate, up)),
    ),
    _mutant(
        "clamp-dropped-in-fp4",
        "clamp",
        "clamped-swiglu@mxfp4",
        "The FP4 kernel has no clamps (ROCm/aiter#5502).",
        Kernel(clamped=lambda gate, up, _: (gate, up)),
    ),
    _mutant(
        "clamp-dropped-on-fast-path",
        "clamp",
        SWIGLU,
        "The path for a few rows has no clamps (vllm-project/vllm#57984).",
        Kernel("output", clamped=_clamped_unless_few_rows),
    ),
    _mutant(
        "gate-clamped-below",
        "clamp",
        SWIGLU,
        "The gate is clamped on both sides.",
        Kernel(clamped=lambda gate, up, limit: (np.clip(gate, -limit, limit), np.clip(up, -limit, limit))),
    ),
    _mutant("halves-swapped", "activation", SILU, "x is read as [up | gate].", Kernel(halves=lambda g, u: (u, g))),
    _mutant("gelu", "activation", "silu-mul@nvfp4", "The activation is GELU.", Kernel(sigmoid=_gelu)),
    _mutant(
        "tanh-in-bfloat16",
        "activation",
        SILU,
        "The sigmoid is (1 + tanh) / 2, in bfloat16 (vllm-project/vllm#24833).",
        Kernel("output", sigmoid=lambda argument: (ONE + through(np.tanh(argument / 2))) / 2),
    ),
    _mutant("no-plus-one", "activation", SWIGLU, "1 is not added to up.", Kernel(offset=0)),
    _mutant("no-alpha", "activation", SWIGLU, "The factor of 1.702 is left out.", Kernel(alpha=1)),
    _mutant(
        "rounding-skipped-under-e8m0",
        "rounding-chain",
        "silu-mul@mxfp4",
        "y stays in float32, which under these scales shows only on ties.",
        Kernel(),
        CHAIN="output",
    ),
    _mutant(
        "gate-rounding-skipped",
        "rounding-chain",
        "silu-mul@nvfp4",
        "y stays in float32, where the unfused model rounds it (NVIDIA/TensorRT-LLM#14464).",
        Kernel(),
        CHAIN="output",
    ),
]
_QUANTIZERS = [
    _mutant(
        "amax-before-weight", "amax-window", NORM, "The amax is that of x * r.", Kernel(quantizer=_amax_before_weight)
    ),
    _mutant(
        "floor-too-high",
        "zero-collapse",
        SILU,
        "A block's amax counts as at least 0.01.",
        Kernel(),
        dialect="plain+floor=0.01",
    ),
    _mutant(
        "reciprocal-stored",
        "scale-misapplied",
        NORM,
        "The multiplier is stored.",
        Kernel(quantizer=_storing_reciprocals),
    ),
    _mutant("codes-truncated", "rounding", SILU, "Codes are rounded toward zero.", Kernel(quantizer=_truncating)),
    _mutant(
        "global-scale-inverted",
        "scale-misapplied",
        "silu-mul@nvfp4:vllm-cuda",
        "The caller's global scale is inverted (vllm-project/vllm#55643).",
        Kernel("output", quantizer=_inverting),
    ),
    _mutant(
        "scale-buffer-unpadded",
        "padding",
        "silu-mul@nvfp4",
        "Swizzled scales go into a buffer of rows * blocks (vllm-project/vllm#55643).",
        Kernel("output", quantizer=_in_short_buffer),
        LAYOUT="swizzled",
    ),
    _mutant(
        "ue8m0-skipped",
        "e8m0-rule",
        f"{NORM}:ue8m0",
        "Scales are not rounded to powers of two (ROCm/aiter#3451).",
        Kernel(),
        dialect="plain",
    ),
    _mutant(
        "ue8m0-after-the-codes",
        "unrounded-scale",
        f"{SILU}:ue8m0",
        "Scales are rounded up, and the codes are left alone.",
        Kernel(quantizer=_rounding_scales_alone),
    ),
]
MUTANTS = _NORMS + _GATES + _QUANTIZERS


def _on_gaussians(backend: Any, subject: str) -> tuple[np.ndarray, np.ndarray]:
    name, _, recipe = subject.partition("@")
    producer = get_producer(name)
    x = stored(planted("usual", producer, ["gaussian"], (256, 256), 1e-6), BF16)
    operands = operands_for("usual", x, producer.operands, 1e-6)
    right = quantize(produce(producer=producer, **operands).astype(np.float32), recipe)
    got = backend.fused_quantize(recipe=recipe, producer=name, global_scale=right.global_scale, **operands)
    got = read_result(got[0] if producer.adds_residual else got, right.recipe, right.shape)
    return dequantize(got), dequantize(right)


USUAL = {"fused_quantize": _on_gaussians}
