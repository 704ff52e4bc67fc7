"""The laws that one call can break. Each gives a mask of the elements that break it."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from fpsim.golden.model import bits_of
from fpsim.golden.values import midpoints
from fpsim.harness.compare import differing
from fpsim.harness.laws.sample import Sample, Violation
from fpsim.records import Format, Quantized
from fpsim.records.formats import E4M3FN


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


def wrong_codes(sample: Sample, unit: np.ndarray, blocks: np.ndarray, fmt: Format | None = None) -> np.ndarray:
    """Elements of `blocks` that are not nearest to x / unit. Under a zero scale any code will do."""
    fmt, limit = fmt or sample.scheme.element, fmt.max if fmt else sample.Q
    slack = sample.slack if sample.scheme.family == "mx" else sample.e
    exact = np.clip(sample.wide / unit, -limit, limit)
    return not_nearest(sample.q.codes, exact, fmt, slack) & sample.spread(blocks & (sample.s != 0))


def wrong_scales(sample: Sample, ideal: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Those of `blocks` whose stored scale is not a lawful one for `ideal`."""
    s, element = sample.s, sample.scheme.element
    if sample.scheme.family == "fp8":
        return blocks & ~(np.abs(s - ideal) <= sample.w * ideal)
    if sample.scheme.family == "mx":
        top_binade, largest = 2.0**element.max_exponent, ideal * sample.Q / s
        return blocks & ~((top_binade / 2 < largest) & (largest < 2 * top_binade))
    lawful_floor = (ideal < 2.0**-6) & (s == 2.0**-6)
    free = ideal <= 2.0**-10 * (1 + sample.w)
    return blocks & not_nearest(sample.q.scales, np.minimum(ideal, 448), E4M3FN, sample.w) & ~lawful_floor & ~free


def finite(sample: Sample, _: np.ndarray) -> np.ndarray:
    return sample.broken


def global_scale(sample: Sample, blocks: np.ndarray) -> np.ndarray:
    tolerance = 2 * sample.w if sample.given is None else 0
    return sample.spread(blocks & ~(np.abs(sample.g - sample.due_g) <= tolerance * sample.due_g))


def block_scale(sample: Sample, blocks: np.ndarray) -> np.ndarray:
    return sample.spread(wrong_scales(sample, sample.t, blocks))


def nearest_codes(sample: Sample, blocks: np.ndarray) -> np.ndarray:
    return wrong_codes(sample, sample.unit, blocks)


def no_collapse(sample: Sample, blocks: np.ndarray) -> np.ndarray:
    if sample.scheme.family == "nvfp4":
        blocks = blocks & (sample.a / (6 * sample.due_g) >= 2.0**-9)
    return sample.spread(blocks) & (np.abs(sample.wide) == sample.spread(sample.a)) & (sample.y == 0)


def error_bound(sample: Sample, blocks: np.ndarray) -> np.ndarray:
    a, element = sample.a, sample.scheme.element
    half_step = 2.0 ** -(element.mantissa_bits + 1)
    if sample.scheme.family == "nvfp4":
        bound = np.maximum(np.maximum(3 * a / 17, sample.g / 64), a - 2688 * sample.g)
    elif sample.scheme.family == "mx":
        clipped = 1 - element.max / 2.0 ** (element.max_exponent + 1)  # the floor rule's worst case
        bound = a * max(half_step, clipped)
    else:
        bound = a * half_step * 2.0**element.max_exponent / sample.Q
    return sample.spread(blocks) & (np.abs(sample.wide - sample.y) > sample.spread(bound + sample.w * a))


def nan_kept(sample: Sample, _: np.ndarray) -> np.ndarray:
    return np.isnan(sample.wide) & ~np.isnan(sample.y)


LAWS: dict[str, Callable[[Sample, np.ndarray], np.ndarray]] = {
    "finite": finite,
    "global-scale": global_scale,
    "block-scale": block_scale,
    "nearest-codes": nearest_codes,
    "no-collapse": no_collapse,
    "error-bound": error_bound,
    "nan-kept": nan_kept,
}


@np.errstate(all="ignore")
def violations(sample: Sample) -> list[Violation]:
    found = []
    for name, law in LAWS.items():
        blocks = sample.intact & (sample.a > 0) if name in sample.extended else sample.judged
        if (wrong := np.asarray(law(sample, blocks))).any():
            found.append(Violation(name, sample, wrong))
    return found


@np.errstate(all="ignore")
def departures(sample: Sample, expected: Quantized, *, total: bool = False) -> np.ndarray:
    """Elements whose code, scale or global scale is not `expected`'s: anywhere if `total`, else in the core domain."""
    q, scheme = sample.q, sample.scheme
    # Zeros are the point of an input with no block in the domain, and of NVFP4 blocks that are meant to underflow.
    live = sample.domain & (sample.a > (6 * 2.0**-8 * sample.due_g if scheme.family == "nvfp4" else 0))
    wrong = differing(q.codes, expected.codes, scheme.element, zeros_intended=not live.any())
    if not total:
        wrong &= (sample.wide != 0) | (sample.unit != 0)  # libraries give 0/0 any code
    blocks = np.asarray(bits_of(q.scales) != bits_of(expected.scales))
    if q.global_scale is not None and (q.global_scale != expected.global_scale).any():
        blocks = np.ones_like(blocks)
    if not (wrong.any() or blocks.any()):
        return wrong
    return np.asarray((wrong | sample.spread(blocks)) & (total or sample.spread(sample.domain & sample.intact)))
