"""JAX's casts, and the block quantizer behind `jax.nn.scaled_dot_general`, on the CPU."""

# ruff: noqa: E402
import os
from typing import Any

import numpy as np

import fpsim
from fpsim.backends._adapting import one_global_scale, own_overflow, type_name
from fpsim.backends._libraries import expected_failures, need, versions

need("jax")
os.environ["JAX_PLATFORMS"] = "cpu"  # read when jax is imported

import jax
from jax import numpy as jnp
from jax._src.cudnn import scaled_matmul_stablehlo

FORMATS = [name for name in fpsim.FORMATS if fpsim.get_format(name).bits != 6]
RECIPES = ["nvfp4", "nvfp4-1level", "mxfp8-e4m3"]
GLOBAL_SCALE = "multiply"
MULTIPLE_OF = "block"
VERSIONS = versions("jax")
CONVENTIONS = ["run eagerly; jax.jit can change what happens to zero and tiny blocks"]
EXPECTED_FAILURES = expected_failures("jax")


def encode(x: np.ndarray, format: str, *, overflow: str = "saturate") -> np.ndarray:
    own_overflow(fpsim.get_format(format), overflow, "nonfinite")
    with jax.enable_x64(x.dtype == np.float64):
        return _bytes(jnp.asarray(x).astype(getattr(jnp, type_name(format))))


def decode(codes: np.ndarray, format: str) -> Any:
    return jnp.asarray(codes.view(getattr(jnp, type_name(format)))).astype(jnp.float32)


def quantize(x: np.ndarray, recipe: str, *, global_scale: Any = None) -> fpsim.Quantized:
    scheme = fpsim.get_recipe(recipe).scheme
    if scheme.two_level and global_scale is None:
        raise NotImplementedError("JAX computes no global scale")
    one_global_scale(global_scale)
    g = None if global_scale is None else jnp.asarray(global_scale)
    config = jax.nn.get_scaled_dot_general_config("mxfp8" if scheme.family == "mx" else "nvfp4", g)
    codes, scales = scaled_matmul_stablehlo.quantize(jnp.asarray(x), config)
    return fpsim.Quantized(_bytes(codes), _bytes(scales), global_scale, recipe)


def _bytes(codes: Any) -> np.ndarray:
    return np.asarray(codes).view(np.uint8)
