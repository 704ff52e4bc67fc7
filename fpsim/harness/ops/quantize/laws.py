"""The laws that one call can break, whatever the dialect. Each marks the elements of `blocks` that break it."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from fpsim.golden.values import midpoints
from fpsim.harness.ops.quantize.call import LARGEST_SCALE, LEAST_NORMAL_SCALE, LEAST_SCALE, SPAN, Quantization
from fpsim.records import Format, Packed, packing
from fpsim.records.arguments import to_numpy
from fpsim.records.formats import E4M3FN

# A tag with this prefix names a law that binds on the call outside the core domain too.
BINDS = "binds:"


@lru_cache(maxsize=64)
def _intervals(fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """For each code, the least and the greatest value that it is nearest to; NaN if it is not a number."""
    codes = np.arange(1 << fmt.bits)
    ties = midpoints(fmt)
    edges = np.concatenate([[-ties[0]], ties, [np.inf], np.full(codes.size, np.nan)])
    low, high = edges[codes & fmt.magnitude_mask], edges[(codes & fmt.magnitude_mask) + 1]
    negative = (codes & fmt.sign_mask) != 0
    return np.where(negative, -high, low), np.where(negative, -low, high)


def not_nearest(codes: np.ndarray, exact: np.ndarray, fmt: Format, slack: float) -> np.ndarray:
    """Either side of a tie will do, and `exact` may be off by `slack`, relatively."""
    low, high = _intervals(fmt)
    room = np.abs(exact) * slack
    return ~((exact + room >= low.take(codes)) & (exact - room <= high.take(codes)))


def wrong_codes(call: Quantization, units: np.ndarray, fmt: Format | None = None, slack: float = 0) -> np.ndarray:
    """Elements that are not nearest to x over their block's unit. Under a zero scale any code will do."""
    limit = fmt.max if fmt else call.recipe.element_max
    exact = np.clip(call.wide / call.spread(units), -limit, limit)
    wrong = not_nearest(call.q.codes, exact, fmt or call.scheme.element, slack or call.code_slack)
    return wrong & call.spread(call.scales != 0)


def wrong_scales(call: Quantization, ideal: np.ndarray) -> np.ndarray:
    """The blocks whose stored scale is not a lawful one for `ideal`."""
    scales, slack = call.scales, call.scale_slack
    if call.scheme.family == "fp8":
        return ~(np.abs(scales - ideal) <= slack * ideal)
    if call.scheme.family == "mx":
        top_binade, largest = 2.0**call.scheme.element.max_exponent, ideal * call.recipe.element_max / scales
        return ~((top_binade / 2 < largest) & (largest < 2 * top_binade))
    floored = (ideal < LEAST_NORMAL_SCALE) & (scales == LEAST_NORMAL_SCALE)
    vanishing = ideal <= LEAST_SCALE / 2 * (1 + slack)
    return not_nearest(call.q.scales, np.minimum(ideal, LARGEST_SCALE), E4M3FN, slack) & ~floored & ~vanishing


def finite(call: Quantization, _: np.ndarray) -> np.ndarray:
    return call.broken


def global_scale(call: Quantization, blocks: np.ndarray) -> np.ndarray:
    tolerance = 2 * call.scale_slack if call.given is None else 0
    right = np.abs(call.multiplier - call.right_multiplier) <= tolerance * call.right_multiplier
    return call.spread(blocks & ~right)


def block_scale(call: Quantization, blocks: np.ndarray) -> np.ndarray:
    return call.spread(blocks & wrong_scales(call, call.ideal_scales))


def nearest_codes(call: Quantization, blocks: np.ndarray) -> np.ndarray:
    return call.spread(blocks) & wrong_codes(call, call.scales * call.multiplier)


def no_collapse(call: Quantization, blocks: np.ndarray) -> np.ndarray:
    if call.scheme.family == "nvfp4":
        blocks = blocks & (call.block_amax / (6 * call.right_multiplier) >= LEAST_SCALE)
    return call.spread(blocks) & (np.abs(call.wide) == call.spread(call.block_amax)) & (call.values == 0)


def error_bound(call: Quantization, blocks: np.ndarray) -> np.ndarray:
    largest, element = call.block_amax, call.scheme.element
    half_step = 2.0 ** -(element.mantissa_bits + 1)
    if call.scheme.family == "nvfp4":
        # Half of E2M1's top step under a scale that was rounded up; the same under a floor; and saturation.
        rounded, floored = 3 * largest / 17, call.multiplier * LEAST_NORMAL_SCALE
        bound = np.maximum(np.maximum(rounded, floored), largest - SPAN * call.multiplier)
    elif call.scheme.family == "mx":
        clipped = 1 - element.max / 2.0 ** (element.max_exponent + 1)  # the floor rule's worst case
        bound = largest * max(half_step, clipped)
    else:
        bound = largest * half_step * 2.0**element.max_exponent / call.recipe.element_max
    return call.spread(blocks) & (np.abs(call.wide - call.values) > call.spread(bound + call.scale_slack * largest))


def survival(call: Quantization, _: np.ndarray) -> np.ndarray:
    """Outside the core domain libraries lose precision, but an ordinary block must still resemble its input."""
    blocks = call.ordinary & ~call.domain & call.intact
    if not blocks.any():
        return np.zeros(call.x.shape, bool)
    bound = call.block_amax / 2
    if call.scheme.family == "nvfp4":  # a floor on the scale, and saturation
        bound = bound + 6 * LEAST_NORMAL_SCALE * call.right_multiplier
        blocks = blocks & (call.block_amax <= SPAN * call.right_multiplier)
    blocks = blocks & call.any_in_block(call.values != 0)  # or else it is a collapse
    return call.spread(blocks) & (np.abs(call.wide - call.values) > call.spread(bound))


def nan_kept(call: Quantization, _: np.ndarray) -> np.ndarray:
    return np.isnan(call.wide) & ~np.isnan(call.values)


LAWS: dict[str, Callable[[Quantization, np.ndarray], np.ndarray]] = {
    "finite": finite,
    "global-scale": global_scale,
    "block-scale": block_scale,
    "nearest-codes": nearest_codes,
    "no-collapse": no_collapse,
    "error-bound": error_bound,
    "survival": survival,
    "nan-kept": nan_kept,
}


@np.errstate(all="ignore")
def broken_laws(call: Quantization) -> dict[str, np.ndarray]:
    """Each law that the call breaks, with the elements that break it."""
    broken: dict[str, np.ndarray] = {}
    for piece in call.pieces():
        for name, law in LAWS.items():
            blocks = piece.intact & (piece.block_amax > 0) if BINDS + name in call.tags else piece.judged
            if (wrong := law(piece, blocks)).any():
                rows = piece.rows[0] if piece is not call and piece.rows else ...
                broken.setdefault(name, np.zeros(call.x.shape, bool))[rows] = wrong
    return {name: broken[name] for name in LAWS if name in broken}


def padding_of(stored: Packed) -> dict[str, tuple[np.ndarray, int]]:
    """Where a matmul reads places that hold no code and no scale: what is there, and what should be."""
    scheme, layout, padding = stored.recipe.scheme, stored.layout, {}
    if scheme.element.bits == 4 and stored.shape[-1] % 2:
        padding["rows of packed codes"] = packing.unpack_nibbles(to_numpy(stored.data)[..., -1:])[..., 1], 0
    if (unused := layout.padding_read(shape := scheme.scales_shape(stored.shape))).any():
        memory = np.ascontiguousarray(layout.in_memory(to_numpy(stored.scales), shape))
        padding[f"{layout} scales"] = (
            memory.view(f"u{memory.nbytes // unused.size}").ravel()[unused.ravel()],
            layout.filler,
        )
    return padding
