"""ggml's blocks, in which each run of FP4 codes lies beside its scale, as GGUF files hold them."""

from typing import Any

import numpy as np

from fpsim.records.arguments import to_numpy
from fpsim.records.formats import E4M3FN
from fpsim.records.recipes import RecipeLike, Scheme, get_recipe
from fpsim.records.tensors import Packed, Quantized

# By scheme, the scales in one ggml block. They come first, and then their blocks' codes.
SCALES_IN_A_BLOCK = {"mxfp4": 1, "nvfp4": 4, "nvfp4-1level": 4}


def _geometry(scheme: Scheme) -> tuple[int, int]:
    """The scales in a ggml block, and the bytes of codes under each."""
    if scheme.name not in SCALES_IN_A_BLOCK:
        raise ValueError(f"ggml has blocks for {', '.join(SCALES_IN_A_BLOCK)}, and none for {scheme}")
    return SCALES_IN_A_BLOCK[scheme.name], (scheme.block[1] or 0) // 2


def to_ggml(q: Quantized | Packed) -> np.ndarray:
    """Rows of bytes. Byte j of a run holds element j of its first half (low) and of its second. No global scale."""
    q = (q.unpack() if isinstance(q, Packed) else q).checked()
    (count, run), (*leading, columns) = _geometry(q.recipe.scheme), q.shape
    blocks, rest = divmod(columns, 2 * run * count)
    if rest:
        raise ValueError(f"ggml's rows are whole blocks of {2 * run * count} elements, got {columns}")
    halves = q.codes.reshape(*leading, blocks, count, 2, run)
    codes = (halves[..., 0, :] | halves[..., 1, :] << 4).reshape(*leading, blocks, count * run)
    stored = np.concatenate([q.scales.reshape(*leading, blocks, count), codes], axis=-1)
    return stored.reshape(*leading, blocks * stored.shape[-1])


def from_ggml(data: Any, recipe: RecipeLike, global_scale: Any = None) -> Quantized:
    """The inverse of `to_ggml`. ggml reads the NVFP4 scale 0x7F, which is NaN in E4M3, as zero, and so does this."""
    data, scheme = to_numpy(data), get_recipe(recipe).scheme
    count, run = _geometry(scheme)
    size = count * (1 + run)
    if data.dtype != np.uint8 or not data.ndim or data.shape[-1] % size:
        raise ValueError(f"ggml's {scheme} is uint8 rows of {size}-byte blocks, got {data.dtype}{list(data.shape)}")
    leading, blocks = data.shape[:-1], data.shape[-1] // size
    stored = data.reshape(*leading, blocks, size)
    scales = stored[..., :count].reshape(*leading, blocks * count).copy()
    if scheme.scale_format == E4M3FN:
        scales[scales == E4M3FN.nan_code] = 0
    runs = stored[..., count:].reshape(*leading, blocks * count, run)
    codes = np.concatenate([runs & 0xF, runs >> 4], axis=-1).reshape(*leading, blocks * count * 2 * run)
    return Quantized(codes, scales, global_scale, recipe).checked()
