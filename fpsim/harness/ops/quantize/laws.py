"""The laws that one call can break, whatever the dialect. Each marks the elements of `blocks` that break it."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from fpsim.blocks import padded, whole_blocks
from fpsim.codec import encode
from fpsim.golden.values import midpoints
from fpsim.harness.core.bits import values_of
from fpsim.harness.hypotheses.patterns import is_power_of_two
from fpsim.harness.ops.quantize.call import (
    LARGEST_SCALE,
    LEAST_NORMAL_SCALE,
    LEAST_SCALE,
    SPAN,
    THRESHOLD_BLUR,
    Quantization,
)
from fpsim.records import Format, Packed, packing
from fpsim.records.arguments import to_numpy
from fpsim.records.formats import E4M3FN

# A tag with this prefix names a law that binds on the call outside the core domain too.
BINDS = "binds:"
# Beyond this and its inverse, the squared errors by which 4/6 chooses leave float32's range.
LARGEST_SEARCHED = 2.0**40


@lru_cache(maxsize=64)
def _intervals(fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """For each code, the least and the greatest value that it is nearest to; NaN if it is not a number."""
    codes = np.arange(1 << fmt.bits)
    ties = midpoints(fmt)
    edges = np.concatenate([[-ties[0]], ties, [np.inf], np.full(codes.size, np.nan)])
    negative, magnitude = (codes & fmt.sign_mask) != 0, codes & fmt.magnitude_mask
    if fmt.twos_complement:  # the code under -max serves for what is clipped to -max
        magnitude = np.where(negative, fmt.sign_mask - magnitude, magnitude)
        edges[fmt.max_code + 1 : fmt.max_code + 3] = np.inf
    low, high = np.minimum(edges[magnitude], fmt.max if fmt.twos_complement else np.inf), edges[magnitude + 1]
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
    if call.static is not None:
        return np.asarray(call.q.scales != call.static)
    if call.recipe.facts.power_of_two:
        slack += THRESHOLD_BLUR
        least_above = is_power_of_two(scales) & (scales >= ideal * (1 - slack)) & (scales < 2 * ideal * (1 + slack))
        return ~(least_above | call.floored)
    if call.scheme.family == "fp8":
        return ~((np.abs(scales - ideal) <= slack * ideal) | call.floored)
    if call.scheme.family == "mx":
        top_binade, largest = 2.0**call.scheme.element.max_exponent, ideal * call.recipe.element_max / scales
        return ~((top_binade / 2 < largest) & (largest < 2 * top_binade))
    wrong = _not_e4m3_of(call, ideal)
    return wrong & _not_e4m3_of(call, 1.5 * ideal) if call.recipe.facts.searches else wrong


def _not_e4m3_of(call: Quantization, ideal: np.ndarray) -> np.ndarray:
    floored = (ideal < LEAST_NORMAL_SCALE) & (call.scales == LEAST_NORMAL_SCALE)
    vanishing = ideal <= LEAST_SCALE / 2 * (1 + call.scale_slack)
    return (
        not_nearest(call.q.scales, np.minimum(ideal, LARGEST_SCALE), E4M3FN, call.scale_slack) & ~floored & ~vanishing
    )


def _losses(call: Quantization, scales: np.ndarray) -> np.ndarray:
    """For each block, the sum, the norm and the largest of its errors under these scales."""
    unit, element = call.spread(scales * call.multiplier), call.scheme.element
    errors = np.abs(values_of(encode(call.wide / unit, element), element) * unit - call.wide)
    errors = padded(errors, whole_blocks(call.scheme, errors.shape)).reshape(*scales.shape, -1)
    return np.array([np.linalg.norm(errors, order, axis=-1) for order in (1, 2, np.inf)])


def better_choice(call: Quantization, blocks: np.ndarray) -> np.ndarray:
    """Under 4/6, the other of a block's two scales must not lose less by every measure that libraries use."""
    if not call.recipe.facts.searches or call.static is not None or not call.x.size:
        return np.zeros(call.x.shape, bool)
    ideal, slack = call.ideal_scales, call.scale_slack
    other = np.where(_not_e4m3_of(call, ideal), ideal, 1.5 * ideal)
    rivals = [_losses(call, values_of(encode(other * nudge, E4M3FN), E4M3FN)) for nudge in (1 - slack, 1 + slack)]
    worse = _losses(call, call.scales) > np.maximum(*rivals) + 16 * slack * call.block_amax
    moderate = (call.block_amax > 1 / LARGEST_SEARCHED) & (call.block_amax < LARGEST_SEARCHED)
    return call.spread(blocks & moderate & (ideal >= LEAST_NORMAL_SCALE) & worse.all(axis=0))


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
    blocks = blocks & call.self_scaled
    if call.scheme.family == "nvfp4":
        blocks = blocks & (call.block_amax / (6 * call.right_multiplier) >= LEAST_SCALE)
    return call.spread(blocks) & (np.abs(call.wide) == call.spread(call.block_amax)) & (call.values == 0)


def error_bound(call: Quantization, blocks: np.ndarray) -> np.ndarray:
    largest, element, blocks = call.block_amax, call.scheme.element, blocks & call.self_scaled
    half_step = 2.0 ** -(element.mantissa_bits + 1)
    if call.scheme.family == "nvfp4":
        # Half of E2M1's top step under a scale that was rounded up; the same under a floor; and saturation.
        rounded, floored = 3 * largest / 17, call.multiplier * LEAST_NORMAL_SCALE
        if call.recipe.facts.searches:  # a scale that is cut to 448 may leave the amax at 5
            rounded = largest / 5
        bound = np.maximum(np.maximum(rounded, floored), largest - SPAN * call.multiplier)
    elif call.scheme.family == "mx":
        clipped = 1 - element.max / 2.0 ** (element.max_exponent + 1)  # the floor rule's worst case
        if element.twos_complement:  # an integer's step does not shrink under a scale that was rounded up
            half_step *= 2
        bound = largest * max(half_step, clipped)
    else:
        bound = largest * half_step * 2.0**element.max_exponent / call.recipe.element_max
        bound = bound * 2 if call.recipe.facts.power_of_two else bound
    return call.spread(blocks) & (np.abs(call.wide - call.values) > call.spread(bound + call.scale_slack * largest))


def survival(call: Quantization, _: np.ndarray) -> np.ndarray:
    """Outside the core domain libraries lose precision, but an ordinary block must still resemble its input."""
    blocks = call.ordinary & ~call.domain & call.intact & call.self_scaled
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
    "better-choice": better_choice,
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
