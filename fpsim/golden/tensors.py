"""Building tensors block by block."""

from dataclasses import replace

import numpy as np

from fpsim.blocks import spread
from fpsim.golden.values import bell, both_signs, midpoints, nudged, random_words, signs, uniform
from fpsim.records import Scheme
from fpsim.records.arguments import WIDE_DTYPES

F32, F16, BF16 = WIDE_DTYPES.values()


def block_width(scheme: Scheme) -> int:
    return scheme.block[1] or 32


def runs_down(scheme: Scheme) -> bool:
    """Whether blocks are narrow and tall, so that a run of elements in one is a column and not a row."""
    return scheme.tiled and block_width(scheme) < min(16, scheme.block[0] or 16)


def lengthwise(scheme: Scheme) -> Scheme:
    """The scheme to build a tensor for, block by block along its rows. `oriented` then turns the tensor."""
    return replace(scheme, block=scheme.block[::-1]) if runs_down(scheme) else scheme


def oriented(scheme: Scheme, x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x.swapaxes(-1, -2)) if runs_down(scheme) else x


def arrange(scheme: Scheme, blocks: np.ndarray) -> np.ndarray:
    """A matrix with these rows as its blocks. Tiles are left one row high, which keeps the files small."""
    if scheme.tiled:
        return blocks.reshape(1, -1)
    return blocks.reshape(-1, 2 * blocks.shape[1]) if scheme.block[1] and len(blocks) % 2 == 0 else blocks


def filled(label: str, maxima: object, width: int) -> np.ndarray:
    """Dense blocks with the given largest magnitudes, at varying places and of either sign."""
    tops = np.asarray(maxima, np.float64).reshape(-1, 1)
    shares = 2 * uniform(label, (len(tops), width)) - 1
    place = random_words(label + "/place", (len(tops),)) % width
    shares[np.arange(len(tops)), place] = np.resize([1, -1, -1], len(tops))
    return tops * shares


def varied(label: str, scheme: Scheme, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Bell-shaped data whose blocks differ in size, so that a scale in the wrong place shows."""
    per_block = scheme.scales_shape(shape)
    gain = np.ldexp(1 + uniform(label + "/gain", per_block), random_words(label + "/octave", per_block, "uint8") % 6)
    data = bell(label, shape)
    return ((data + np.copysign(2.0**-6, data)) * spread(np.asarray(gain), scheme, shape)).astype(dtype)


def tie_blocks(label: str, scheme: Scheme, units: object, dtype: np.dtype, reach: int) -> np.ndarray:
    """A block for each unit (its scale times the global scale), with elements within `reach` ulp of midpoints."""
    unit, width, ties = np.asarray(units, np.float64).reshape(-1, 1), block_width(scheme), midpoints(scheme.element)
    shape = (len(unit), width)
    chosen = np.resize(np.roll(ties[::-1], int(random_words(label, ())) % ties.size), shape)
    blocks = np.maximum(chosen * unit, 2.0**-14 if dtype == F16 else 0).astype(dtype)
    blocks = nudged(blocks, random_words(label + "/ulps", shape).astype(np.int64) % (2 * reach + 1) - reach)
    blocks[:, 0] = scheme.element.max * unit[:, 0]
    return (blocks.astype(np.float64) * signs(label, shape)).astype(dtype)


def exact_ties(scheme: Scheme, dtype: np.dtype) -> np.ndarray:
    """Under scales that are powers of two: [3, blocks, width] for one ulp under, at and one ulp over each midpoint."""
    width = max(block_width(scheme), 2)
    ties = midpoints(scheme.element)
    ties = np.resize(both_signs(ties), (-(-2 * ties.size // (width - 1)), width - 1)).astype(dtype)
    blocks = np.full((3, len(ties), width), scheme.element.max, dtype)
    blocks[..., 1:] = nudged(ties, np.array([-1, 0, 1])[:, None, None])
    return blocks
