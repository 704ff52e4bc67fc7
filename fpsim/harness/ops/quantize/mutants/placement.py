"""Quantizers whose arithmetic is right, but which put things in the wrong place or remember too much."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from fpsim.blocks import spread
from fpsim.dialects import dialect_of
from fpsim.harness.hypotheses.orders import split_halves
from fpsim.harness.ops.mutants import Make
from fpsim.harness.ops.quantize.mutants.builders import afterwards, mutant, quantizer
from fpsim.layout import pack
from fpsim.quantizer import quantize
from fpsim.records import Packed, Quantized, packing


def _packed(change: Any, *, swizzle: bool = False) -> Make:
    """`change(packed, q)` gives the fields that go wrong."""

    def spoil(q: Quantized) -> Packed:
        packed = pack(q, swizzle=swizzle)
        return replace(packed, **change(packed, q))

    return afterwards(spoil, LAYOUT="swizzled" if swizzle else "packed")


def _scales(change: Any) -> Make:
    return afterwards(lambda q: replace(q, scales=change(q.scales).reshape(q.scales.shape)))


def _not_swizzled(packed: Packed, q: Quantized) -> dict[str, np.ndarray]:
    rows, columns = np.atleast_2d(q.scales).shape[-2:]
    widths = [(0, 0)] * max(q.scales.ndim - 2, 0) + [(0, -rows % 128), (0, -columns % 4)]
    return {"scales": np.pad(np.atleast_2d(q.scales), widths).reshape(packed.scales.shape)}


def _swizzled_again(packed: Packed, q: Quantized) -> dict[str, np.ndarray]:
    return {"scales": packing.swizzle(packed.scales.reshape(-1, 4)).reshape(packed.scales.shape)}


def _dirty_padding(packed: Packed, q: Quantized) -> dict[str, np.ndarray]:
    return {"scales": np.where(packing.swizzle(np.ones_like(q.scales)) == 1, packed.scales, np.uint8(0x7F))}


def _dirty_nibble(packed: Packed, q: Quantized) -> dict[str, np.ndarray]:
    return {"data": packing.pack_nibbles(np.append(q.codes, q.codes[..., : q.shape[-1] % 2] | 1, axis=-1))}


def _unmasked(scales: np.ndarray) -> np.ndarray:
    return scales | np.roll(scales, 1, axis=-1) << 7 | (np.arange(scales.shape[-1]) % 4 < 3) * np.uint8(1)


def _as_if_contiguous(x: np.ndarray, recipe: Any, g: Any) -> Quantized:
    memory = x if x.base is None else x.base
    return quantize(np.resize(np.ravel(memory, "K"), x.shape), recipe, global_scale=g)


def _tail_dropped(q: Quantized) -> Quantized:
    width = q.recipe.scheme.block[1] or 1
    return replace(q, codes=q.codes * (np.arange(q.shape[-1]) < q.shape[-1] // width * width))


def _tail_reads_on(x: np.ndarray, recipe: Any, g: Any) -> Quantized:
    """A short last block takes in the start of the next row."""
    extra = -x.shape[-1] % recipe.scheme.block[1]
    following = np.resize(np.roll(x.ravel(), -x.shape[-1]), x.shape)[..., np.arange(extra) % x.shape[-1]]
    q = quantize(np.concatenate([x, following], axis=-1), recipe, global_scale=g)
    return replace(q, codes=q.codes[..., : x.shape[-1]])


def _last_lane_missed(x: np.ndarray, recipe: Any, g: Any) -> Quantized:
    dialect, scheme = dialect_of(recipe, x.dtype), recipe.scheme
    seen = np.where((np.arange(x.shape[-1]) % 32 == 31) & np.isfinite(x), np.zeros_like(x), x)
    scales = quantize(seen, recipe).scales
    return Quantized(
        dialect.codes(x.astype(np.float32) / spread(dialect.scale_value(scales), scheme, x.shape)), scales, None, recipe
    )


def _wrapped_offsets(bits: int) -> Make:
    return quantizer(lambda x, recipe, g: quantize(np.resize(x.ravel()[: 1 << bits], x.shape), recipe, global_scale=g))


def _remembering(recall: Any) -> Make:
    """`recall(q, memory)` may answer from earlier calls."""

    def make(subject: str) -> Any:
        memory: dict[Any, Any] = {}
        return afterwards(lambda q: recall(q, memory))(subject)

    return make


def _reused_buffer(q: Quantized, memory: dict) -> Quantized:
    codes = memory.setdefault("buffer", np.empty(1 << 24, np.uint8))[: prod(q.shape)].reshape(q.shape)
    codes[...] = q.codes
    return replace(q, codes=codes)


def _in_place(x: np.ndarray, recipe: Any, g: Any) -> Quantized:
    q = quantize(x, recipe, global_scale=g)
    np.abs(x, out=x)
    return q


# fmt: off
MUTANTS = [
    mutant("nibbles-swapped", "nibble-order", "nvfp4", "The even element is in the high nibble.",
           _packed(lambda p, q: {"data": p.data << 4 | p.data >> 4})),
    mutant("nibbles-split", "nibble-order", "mxfp4", "Bytes hold elements j and j + 16.",
           afterwards(lambda q: replace(q, codes=split_halves(q.codes)))),
    mutant("scales-transposed", "scale-index", "fp8-e4m3fn-128x128", "The scale matrix is transposed.",
           _scales(np.transpose)),
    mutant("swizzle-skipped", "scale-index", "nvfp4", "The scales are padded but not swizzled.",
           _packed(_not_swizzled, swizzle=True)),
    mutant("swizzled-twice", "scale-index", "mxfp8-e4m3", "The scales are swizzled twice.",
           _packed(_swizzled_again, swizzle=True)),
    mutant("scales-shifted", "scale-index", "nvfp4", "Each scale is stored one place on.",
           _scales(lambda s: np.roll(s, 1))),
    mutant("scale-rows-reversed", "scale-index", "mxfp4", "The rows of scales are in reverse order.",
           _scales(lambda s: s[::-1])),
    mutant("scales-unwritten", "unwritten", "fp8-e5m2-row", "The scales are never stored.", _scales(np.zeros_like)),
    mutant("scales-packed-unmasked", "e8m0-decode", "mxfp8-e4m3", "Stray bits spill into neighbouring scale bytes.",
           _scales(_unmasked)),
    mutant("swizzle-padding-dirty", "padding", "nvfp4", "The swizzle's padding is left unfilled.",
           _packed(_dirty_padding, swizzle=True)),
    mutant("last-nibble-dirty", "padding", "mxfp4", "The spare nibble of an odd row is not zero.",
           _packed(_dirty_nibble)),
    mutant("strides-ignored", "stride", "nvfp4", "The buffer is read as if it were contiguous.",
           quantizer(_as_if_contiguous)),
    mutant("last-lane-missed", "amax-window", "mxfp4", "The maximum leaves out the last element of a block.",
           quantizer(_last_lane_missed)),
    mutant("tail-dropped", "ragged", "mxfp4", "A short last block is left as zeros.", afterwards(_tail_dropped)),
    mutant("tail-reads-on", "ragged", "fp8-e4m3fn-1x128", "A short last block reads into the next row.",
           quantizer(_tail_reads_on)),
    mutant("offsets-15-bit", "index-overflow", "mxfp8-e5m2", "Flat offsets wrap at 2^15.", _wrapped_offsets(15)),
    mutant("scales-cached-by-shape", "state", "nvfp4", "Scales are cached by shape.",
           _remembering(lambda q, memory: replace(q, scales=memory.setdefault(q.shape, q.scales)))),
    mutant("offsets-16-bit", "index-overflow", "fp8-e4m3fn-row", "Flat offsets wrap at 2^16.", _wrapped_offsets(16)),
    mutant("buffer-reused", "state", "mxfp4", "Each call overwrites the last one's result.",
           _remembering(_reused_buffer)),
    mutant("input-overwritten", "state", "fp8-e4m3fn-tensor", "The input is overwritten.", quantizer(_in_place)),
    mutant("global-latched", "state", "nvfp4", "The first global scale is kept for ever.",
           _remembering(lambda q, memory: replace(q, global_scale=memory.setdefault("g", q.global_scale)))),
]
# fmt: on
