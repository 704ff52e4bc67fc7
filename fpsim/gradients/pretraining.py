"""The two steps that NVFP4 pretraining adds: stochastic rounding and the Hadamard transform."""

from math import prod
from typing import Any

import numpy as np

from fpsim.blocks import spread
from fpsim.codec import encode
from fpsim.dialects import dialect_of
from fpsim.quantizer import quantize
from fpsim.records import Quantized
from fpsim.records.arguments import as_input
from fpsim.records.training import HADAMARD_SIGNS, PRETRAINING_ROWS, check_word

BLOCK = 16
WORD = (1 << 32) - 1


def philox(counters: np.ndarray, seed: int, stream: int = 0) -> np.ndarray:
    """Philox4x32-10 (Salmon et al., 2011): four uint32 for each 64-bit counter, whose third word is `stream`."""
    seed, stream = check_word(seed, "seed", 64), check_word(stream, "stream", 32)
    counters = np.asarray(counters, np.uint64)
    a, b, c, d = counters & WORD, counters >> 32, np.full_like(counters, stream), np.zeros_like(counters)
    for turn in range(10):
        low_key, high_key = (seed + turn * 0x9E3779B9) & WORD, ((seed >> 32) + turn * 0xBB67AE85) & WORD
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ low_key, second & WORD, (first >> 32) ^ d ^ high_key, first & WORD
    return np.stack([a, b, c, d], axis=-1).astype(np.uint32)


def noise(shape: tuple[int, ...], seed: int, stream: int = 0) -> np.ndarray:
    """A random byte for each element. Blocks are numbered in row-major order, and each is one counter's 16 bytes."""
    blocks = PRETRAINING_ROWS.scheme.scales_shape(shape)
    words = philox(np.arange(prod(blocks)), seed, stream).astype("<u4")
    return words.view(np.uint8).reshape(*shape[:-1], blocks[-1] * BLOCK)[..., : shape[-1]]


def quantize_stochastic(x: Any, *, seed: int, stream: int = 0) -> Quantized:
    """`quantize` to nvfp4:te, with the elements rounded stochastically. The scales are rounded to nearest."""
    x = as_input(x, cast=False)
    nearest = quantize(x, PRETRAINING_ROWS)
    codes = encode(scaled_elements(x, nearest), "e2m1", rounding="stochastic", random_bits=noise(x.shape, seed, stream))
    return Quantized(codes, nearest.scales, nearest.global_scale, PRETRAINING_ROWS)


@np.errstate(all="ignore")
def scaled_elements(x: np.ndarray, q: Quantized) -> np.ndarray:
    """The values that `quantize` rounded to get the codes of `q`."""
    dialect, g = dialect_of(PRETRAINING_ROWS, x.dtype), np.asarray(q.global_scale)
    s = spread(dialect.scale_value(q.scales), q.recipe.scheme, x.shape)
    lift = np.float32(2.0**64 if g > 2.0**110 else 1)  # as in quantize
    scaled = dialect.scaled(x.astype(np.float32) * lift, s, s, g / lift)
    return np.where(np.isnan(s), np.float32(0), scaled + np.float32(0))


@np.errstate(all="ignore")
def hadamard(x: Any) -> np.ndarray:
    """Each 16 elements v of the last axis become v @ (D H) / 4, which is orthogonal. Zeros fill out a short block.

    D holds fixed signs and H is Sylvester's matrix. The sums are float32 butterflies, between neighbours first.
    """
    x = as_input(x, cast=False)
    *leading, blocks = PRETRAINING_ROWS.scheme.scales_shape(x.shape)
    wide = np.zeros((*leading, blocks * BLOCK), np.float32)
    wide[..., : x.shape[-1]] = x
    v = wide.reshape(-1, BLOCK) * (np.array(HADAMARD_SIGNS, np.float32) / 4)
    for distance in (1, 2, 4, 8):
        low, high = v.reshape(-1, 2, distance).swapaxes(0, 1)
        v = np.stack([low + high, low - high], axis=1)
    return v.reshape(wide.shape).astype(x.dtype)
