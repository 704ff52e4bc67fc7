"""The fused kernels that libraries ship, which must all pass."""

from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.blocks import block_amax, spread
from fpsim.codec import encode
from fpsim.harness.ops.fused.mutants.kernels import ONE, Kernel
from fpsim.harness.ops.mutants import Mutant, through
from fpsim.records import Quantized, get_recipe

FP8 = "fp8-e4m3fn-1x128"


def _by_approximate_tanh(argument: np.ndarray) -> np.ndarray:
    """As the GPU's instruction, with a relative error of up to 2^-11."""
    return (ONE + np.tanh(argument / 2).astype(np.float16).astype(np.float32)) / 2


def _in_bfloat16(y: np.ndarray, name: str, _: Any, **__: Any) -> Quantized:
    """The scale, its reciprocal and the product are each rounded."""
    recipe = get_recipe(name)
    scales = through(np.maximum(block_amax(y, recipe.scheme), np.float32(1e-10)) / np.float32(recipe.element_max))
    scaled = through(y * spread(through(1 / scales), recipe.scheme, y.shape))
    return Quantized(encode(scaled, recipe.scheme.element), scales, None, recipe)


# By name: the producer, and the kernel.
VARIANTS = {
    "flashinfer-norm": ("rmsnorm", Kernel()),
    "vllm-static-norm": ("rmsnorm", Kernel("output")),
    "flashinfer-fp4-norm": ("rmsnorm", Kernel("weighted")),
    "vllm-norm": ("rmsnorm", Kernel("normed,output")),
    "flashinfer-add-norm": ("add-rmsnorm", Kernel()),
    "vllm-add-norm": ("add-rmsnorm", Kernel("normed,output")),
    "vllm-static-add-norm": ("add-rmsnorm", Kernel("sum,output")),
    "unfused-add-norm": ("add-rmsnorm", Kernel("sum,normed,output")),
    "vllm-block-silu": ("silu-mul", Kernel()),
    "vllm-fp4-silu": ("silu-mul", Kernel("output")),
    "vllm-static-silu": ("silu-mul", Kernel("activation,output")),
    "sglang-silu": ("silu-mul", Kernel("activation,output", sigmoid=_by_approximate_tanh)),
    "triton-kernels-swiglu": ("clamped-swiglu", Kernel()),
    "vllm-cuda-swiglu": ("clamped-swiglu", Kernel("output")),
    "vllm-triton-swiglu": ("clamped-swiglu", Kernel("activation,up,output")),
    "vllm-torch-swiglu": ("clamped-swiglu", Kernel("argument,sigmoid,activation,up,output")),
}
# Each is declared by its bare scheme, and speaks this dialect.
SPOKEN = [(FP8, "vllm-cuda"), (FP8, "deepgemm-ue8m0"), ("nvfp4", "vllm-cuda")]


def variant(name: str, producer: str, kernel: Kernel, scheme: str, dialect: str) -> Mutant:
    label = f"fused-{name}@{scheme}:{dialect}"
    return Mutant(label, "", "fused_quantize", f"{producer}@{scheme}", "", kernel.backend(dialect))


_MASKED_SILU = replace(VARIANTS["vllm-static-silu"][1], quantizer=_in_bfloat16)
LAWFUL = [
    *(variant(name, *entry, *spoken) for name, entry in VARIANTS.items() for spoken in SPOKEN),
    variant("vllm-masked-silu", "silu-mul", _MASKED_SILU, FP8, "plain"),
]
