"""Cases for encode and decode."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import ml_dtypes
import numpy as np

from fpsim.codec import decode, encode
from fpsim.golden.model import SHORT_NAMES, Case, Variant, canonical_nan
from fpsim.golden.values import bell, both_signs, magnitudes, midpoints, nudged, random_words, uniform, with_neighbours
from fpsim.records import FORMATS, OVERFLOWS, ROUNDINGS, Format
from fpsim.records.arguments import CAST_DTYPES

DETERMINISTIC = tuple(rounding for rounding in ROUNDINGS if rounding != "stochastic")
SEEDED_SHAPE = (259, 257)

PURPOSES = {
    "codes": ("wrong-format", "Every finite value is its own code; a sibling format's bias or limits would move it."),
    "midpoints": ("rounding", "Ties go the wrong way, a carry is lost, or a narrower step hides which side x is on."),
    "sticky": ("double-rounding", "Each low bit alone decides a side of a boundary, so none may be dropped."),
    "between": ("rounding", "Values well away from ties, where truncation and a wrong direction show."),
    "subnormals": ("subnormal", "Values under the least normal are flushed, or rounded with a normal's precision."),
    "overflow": ("overflow", "The clamp is missing or takes the whole top binade, or the overflow tie goes astray."),
    "specials": ("special-value", "A zero or a tiny negative gets the wrong sign, which is NaN in fnuz; NaN is lost."),
    "unrepresentable": ("special-value", "Input that the format has no code for. Libraries lawfully differ here."),
}


def cases() -> Iterator[Case]:
    for fmt in FORMATS.values():
        yield from cases_of(fmt)


def cases_of(fmt: Format) -> Iterator[Case]:
    codes = np.arange(1 << fmt.bits, dtype=np.uint8)
    why = "Every code: subnormals, the top binade and NaN are where shift-and-scale decoders go wrong."
    answer = Variant({}, {"values": canonical_nan(decode(codes, fmt))})
    yield Case(f"decode/{fmt}/every-code", "special-value", why, {"codes": codes}, (answer,))
    for dtype in CAST_DTYPES.values():
        for name, x in directed_inputs(fmt, dtype).items():
            if x.size:
                variants = _variants(x, fmt, DETERMINISTIC)
                domain = "edge" if name == "unrepresentable" else "core"
                case = f"encode/{fmt}/{name}.{SHORT_NAMES[dtype.name]}"
                yield Case(case, *PURPOSES[name], {"x": x}, variants, domain)
    yield from _stochastic_cases(fmt)


def _variants(x: np.ndarray, fmt: Format, roundings: tuple[str, ...], bits: np.ndarray | None = None) -> tuple:
    return tuple(
        Variant({"rounding": r, "overflow": o}, {"codes": encode(x, fmt, rounding=r, overflow=o, random_bits=bits)})
        for r, o in product(roundings, OVERFLOWS)
    )


@np.errstate(all="ignore")
def directed_inputs(fmt: Format, dtype: np.dtype) -> dict[str, np.ndarray]:
    """The inputs of one source dtype, by the keys of PURPOSES."""

    def held(values: object) -> np.ndarray:
        """Those that the source dtype holds exactly."""
        wide = np.asarray(values, np.float64)
        return wide.astype(dtype)[wide.astype(dtype).astype(np.float64) == wide]

    def signed(*parts: np.ndarray) -> np.ndarray:
        return both_signs(np.concatenate(parts)) if fmt.signed else np.concatenate(parts)

    grid, info = magnitudes(fmt), ml_dtypes.finfo(dtype)
    least, normal, step = grid[grid > 0][0], 2.0**fmt.min_exponent, 2.0 ** (fmt.max_exponent - fmt.mantissa_bits)
    some = np.linspace(0, grid.size - 2, min(grid.size - 1, 24)).astype(int)
    between = (grid[some] + np.diff(grid)[some] * np.array([[0.1875], [0.4375], [0.5625], [0.9375]])).ravel()
    # The neighbours of exact values are the boundaries of the directed roundings.
    beside = with_neighbours(held(grid[some + 1]))
    # A value, and the midpoints above an even and an odd code.
    boundaries = held(1 + np.array([0, 0.5, 1.5]) / 2**fmt.mantissa_bits if fmt.mantissa_bits else [1, 1.5, 3])
    top = held([fmt.max - step, fmt.max, fmt.max + step / 2, fmt.max + step, 2 * fmt.max])
    huge = held([fmt.max * 3, fmt.max * 2.0**7, 2.0**16, 2.0**100, 2.0**200, float(info.max), np.inf])
    tiny = held([float(info.smallest_subnormal), float(info.tiny), least / 8])
    tiny = tiny[tiny.astype(np.float64) < least]
    zeros = held([0.0, -0.0])
    quiet = both_signs(np.array([np.nan], dtype))
    nans = np.concatenate([quiet, nudged(held([np.inf]), 1), nudged(quiet[:1], (1 << (info.nmant - 1)) - 1)])
    unrepresentable = [nans[: 0 if fmt.nan_code is not None else None]]
    if not fmt.signed:
        unrepresentable += [zeros, held([-1.0, -2.0, -least, -np.inf])]
    return {
        "codes": signed(held(grid[grid > 0])),
        "midpoints": signed(with_neighbours(held(midpoints(fmt)))),
        "sticky": signed(
            nudged(boundaries[:, None], both_signs(1 << np.arange(info.nmant - fmt.mantissa_bits - 1))).ravel()
        ),
        "between": signed(held(between), beside),
        "subnormals": signed(
            with_neighbours(held([least / 2, least, normal])), held(least * np.array([0.25, 0.75, 1.25, 1.75]))
        ),
        "overflow": signed(with_neighbours(top), huge),
        "specials": np.concatenate(
            [zeros[: 2 * fmt.signed], signed(tiny), nans[: 0 if fmt.nan_code is None else None]]
        ),
        "unrepresentable": np.concatenate(unrepresentable),
    }


def _stochastic_cases(fmt: Format) -> Iterator[Case]:
    why = "The random bits sit just under and at the carry; shifted noise or a masked carry changes the code."
    grid = magnitudes(fmt)
    for bits in ("uint8", "uint16", "uint32"):
        span, label = 2 ** (8 * np.dtype(bits).itemsize), f"stochastic/{fmt}/{bits}"
        below = random_words(label, (40,)) % (grid.size - 1)
        below[:4] = np.minimum(
            [0, (1 << fmt.mantissa_bits) - 1, (2 << fmt.mantissa_bits) - 1, grid.size], grid.size - 2
        )
        step = np.diff(grid)[below]
        x = (grid[below] + step * uniform(label + "/fraction", below.shape)).astype(np.float32)
        x[-2:] = grid[below[-2:] + 1]
        carry = span - np.floor(span * (x - grid[below]) / step)
        r = np.clip([carry - 1, carry, 0 * carry, 0 * carry + span], 0, span - 1).astype(bits)
        x = np.broadcast_to(x * np.where(fmt.signed & (np.arange(x.size) % 2 == 1), -1, 1), r.shape).astype(np.float32)
        inputs = {"x": x.ravel(), "random_bits": r.ravel()}
        variants = _variants(x.ravel(), fmt, ("stochastic",), r.ravel())
        yield Case(f"encode/{fmt}/stochastic-{bits}.f32", "stochastic", why, inputs, variants)


@lru_cache(maxsize=4)
@np.errstate(over="ignore")
def seeded_inputs(fmt: Format, dtype: str) -> np.ndarray:
    """Across the format's whole range, and a little past each end."""
    low, high = max(fmt.min_exponent - fmt.mantissa_bits - 1, -120), min(fmt.max_exponent + 1, 120)
    octave = low + (random_words(f"{fmt}/octave", SEEDED_SHAPE) % (high - low)).astype(int)
    x = np.ldexp(bell(f"{fmt}/seeded", SEEDED_SHAPE), octave)
    return (x if fmt.signed else np.abs(x)).astype(CAST_DTYPES[dtype])


def seeded_codes(fmt: Format) -> np.ndarray:
    return random_words(f"{fmt}/codes", SEEDED_SHAPE, "uint8") >> (8 - fmt.bits)
