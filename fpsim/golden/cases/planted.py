"""Directed inputs for quantizers, each aimed at one bug."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fpsim.golden.model import SHORT_NAMES, Case
from fpsim.golden.tensors import BF16, F16, F32, arrange, block_width, filled, lengthwise, oriented, tie_blocks, varied
from fpsim.golden.values import midpoints, nudged
from fpsim.records import Scheme
from fpsim.records.formats import E4M3FN


def _case(
    stem: str, catches: str, why: str, x: np.ndarray, multiplier: np.ndarray | None = None, domain: str = "core"
) -> Case:
    """`multiplier` is a caller's global scale, in the convention that multiplies."""
    return Case(f"{stem}.{SHORT_NAMES[x.dtype.name]}", catches, why, {"x": x, "multiplier": multiplier}, domain=domain)


def planted(scheme: Scheme) -> Iterator[Case]:
    own = {"nvfp4": _nvfp4, "mx": _mx, "fp8": _fp8}[scheme.family]
    for cases_of in (_ordinary, _ties, own, _zeros_and_extremes, _shapes):
        for case in cases_of(lengthwise(scheme)):
            yield replace(case, inputs=case.inputs | {"x": oriented(scheme, case.inputs["x"])})


def under_given_scales(scheme: Scheme) -> Iterator[Case]:
    """Tensors for a caller's block scales, which are those that the input "calibrated" would get."""
    flat = lengthwise(scheme)

    def case(stem: str, catches: str, why: str, x: np.ndarray, calibrated: np.ndarray, domain: str = "core") -> Case:
        inputs = {"x": oriented(scheme, x), "calibrated": oriented(scheme, calibrated.astype(F32))}
        return replace(_case(f"static-{stem}", catches, why, x, domain=domain), inputs=inputs)

    for dtype, size in ((F32, 1), (BF16, 1), (F16, 16)):
        x, calibrated = (_tensor(flat, "static", np.array(tops) * size, dtype) for tops in ([2.9, 0.3], [7.3, 1.7]))
        why = "A caller's scales are applied once, in place of those that the blocks call for."
        yield case("roomy", "scale-dropped", why, x, calibrated)
        why = "Data outgrows the scales that were calibrated for it, and must saturate."
        yield case("outgrown", "overflow", why, calibrated, x)
    why = "Elements at and beside midpoints under a caller's scales: dividing by one is not multiplying by its inverse."
    for dtype, unit in ((F32, 0.00123), (BF16, 3 / 1024)):
        x = arrange(flat, tie_blocks(f"{scheme}/static-ties", flat, [unit, unit], dtype, 2 * (dtype == F32)))
        yield case("ties", "operation-order", why, x, x)
    calibrated = _tensor(flat, "static", [0.8, 2.5])
    x = calibrated.copy()
    x.flat[[0, -1]] = np.nan, -np.inf
    yield case("nan", "special-value", "A clamp that ignores NaN turns it into a number.", x, calibrated, "edge")


def _tensor(scheme: Scheme, stem: str, maxima: object, dtype: np.dtype = F32) -> np.ndarray:
    return arrange(scheme, filled(f"{scheme}/{stem}", maxima, block_width(scheme))).astype(dtype)


def _few(scheme: Scheme, values: list[float]) -> list[float]:
    """Wide blocks make large files."""
    return values[:2] if scheme.family == "fp8" else values


def _ordinary(scheme: Scheme) -> Iterator[Case]:
    why = "Plain blocks of unequal size: a scale that is dropped, inverted, unrounded or misplaced changes them."
    for dtype, size in ((F32, 1), (BF16, 1), (F16, 16)):
        maxima = np.array(_few(scheme, [2.9, 0.71, 1.37, 0.33, 2.2, 0.47, 0.93, 1.8])) * size
        yield _case("ordinary", "scale-misapplied", why, _tensor(scheme, "ordinary", maxima, dtype))
    why = "One outlier sets the scale, so the rest land on subnormal codes and signed zeros."
    for dtype in (F32, BF16):
        blocks = filled(f"{scheme}/outliers", _few(scheme, [1.9, 0.3, 7.0, 0.05]), block_width(scheme))
        span = scheme.element.max / 2.0**scheme.element.min_exponent
        place = 5 if blocks.shape[1] > 5 else 0
        blocks[:, place] = np.abs(blocks).max(axis=1) * min(span / 2, 2.0**9 if scheme.family == "nvfp4" else np.inf)
        blocks[:, 6:10] = [0.0, -0.0, -1e-9, 1e-9][: blocks[0, 6:10].size]
        yield _case("outliers", "subnormal", why, arrange(scheme, blocks).astype(dtype))


def _ties(scheme: Scheme) -> Iterator[Case]:
    why = "Elements at and beside midpoints under a scale that is not a power of two: each order of operations differs."
    if scheme.family == "mx":
        why = "Elements at and beside midpoints: the tie rule, and any narrower step on the way."
    # Short factors put exact ties within reach of the narrow dtypes.
    trials = [(F32, 0.00123), (F32, 0.713), (F32, 37.9), (BF16, 3 / 1024), (BF16, 5 / 8), (BF16, 11), (F16, 7 / 64)]
    if scheme.family != "nvfp4":
        trials = [trials[0], trials[1], trials[4], trials[6]]
    for number, (dtype, factor) in enumerate(trials):
        if scheme.family == "nvfp4":
            scales = np.array([448, 1, 3, 0.625, 28, 13, 120, 0.4375, 9, 22, 1.875, 6, 80, 2, 0.1875, 56])
            units = scales * (factor if scheme.two_level else 1)
        elif scheme.family == "mx":
            units = np.ldexp(1.0, np.array([-2, -5, -3, -7]) + 3 * (number == 1))
        else:
            units = np.array([factor] if scheme.per_tensor else [factor, factor * 0.375])
        blocks = tie_blocks(f"{scheme}/ties-{number}", scheme, units, dtype, 2 if dtype == F32 else 0)
        yield _case(f"ties-{number}", "operation-order", why, arrange(scheme, blocks))


def _nvfp4(scheme: Scheme) -> Iterator[Case]:
    for dtype in (F32, BF16):
        g = 0.00437 if scheme.two_level else 1.0
        why = "Block maxima on the midpoints of the E4M3 scale, where the order of a, 6 and g decides the code."
        tops = (6 * g * midpoints(E4M3FN)[::-4]).astype(dtype)
        tops = nudged(tops, np.resize([0, 1, -1], tops.shape) * (dtype == F32)).astype(np.float64)
        tops[0] = 2688 * g
        yield _case("scale-ties", "rounding", why, _tensor(scheme, "scale-ties", tops, dtype))
        why = "Blocks whose scale is subnormal in E4M3, or rounds to zero."
        tops = 6 * g * np.array([448, 2.0**-5, 0.0137, 0.0081, 0.0043, 0.0021, 0.0006, 1e-7])
        yield _case("underflow", "zero-collapse", why, _tensor(scheme, "underflow", tops, dtype))
        if not scheme.two_level:
            why = "Block scales above 448 must saturate, not become NaN."
            yield _case("saturating", "overflow", why, _tensor(scheme, "saturating", [2880, 9e3, 2700, 5], dtype))
            continue
        shares = np.array([1, 0.43, 0.11, 0.027])
        why = "Tensors of any size must survive: the global scale exists to bring them into E4M3's range."
        for stem, size in (("small", 3e-4), ("tiny", 1e-20), ("large", 9e3), ("huge", 1e30)):
            yield _case(stem, "zero-collapse", why, _tensor(scheme, stem, size * shares, dtype))
        why = "A caller's global scale must come back unchanged, and apply exactly once to scales and elements."
        for stem, g, size in (("given-small", 0.75 / 2688, 0.75), ("given-near", 0.3, 40), ("given-large", 11, 700)):
            x = _tensor(scheme, stem, size * shares, dtype)
            yield _case(stem, "scale-misapplied", why, x, np.array(g, F32))
        why = "A caller's global scale too small for the data: block scales above 448 must saturate, not become NaN."
        x = _tensor(scheme, "saturating", [28.8, 90, 27, 0.05], dtype)
        yield _case("saturating", "overflow", why, x, np.array(0.01, F32))
        why = "Each expert has its own global scale."
        x = np.stack([_tensor(scheme, f"expert-{size}", size * shares, dtype) for size in (3, 17, 0.9)])
        yield _case("experts", "scale-shared", why, x, np.array([0.003, 0.011, 0.0007], F32))
    if scheme.global_per_row:
        why = "Each row has a global scale of its own, and a row of zeros must not be divided by."
        x = _tensor(scheme, "rows", [3, 1.1, 0, 0, 700, 90, 0.002, 0.009])
        yield _case("rows", "scale-shared", why, x, domain="edge")
    if scheme.two_level:
        why = "A global scale computed in float16 overflows here."
        x = _tensor(scheme, "narrow-global", [0.005, 0.003], F16)
        yield _case("narrow-global", "zero-collapse", why, x, domain="edge")
        why = "A caller's global scale whose reciprocal overflows."
        x = _tensor(scheme, "given-subnormal", [2e-36, 1e-37]) * (np.arange(block_width(scheme) * 2) % 4 > 0)
        yield _case("given-subnormal", "zero-amax", why, x.astype(F32), np.array(4e-39, F32), "edge")


def _mx(scheme: Scheme) -> Iterator[Case]:
    element = scheme.element
    even = 2 - 2.0 ** -(element.mantissa_bits + 1)
    thresholds = np.array(sorted({1, element.max / 2.0**element.max_exponent, 1.5, 1.75, even}))
    why = "Block maxima at and beside every threshold at which some rule moves to the next exponent."
    for dtype, octaves in ((F32, [0, 36]), (BF16, [-9])):
        tops = np.ldexp(thresholds[:, None], octaves).astype(dtype).reshape(-1, 1)
        tops = np.append(nudged(tops, np.array([-1, 0, 1])).astype(np.float64), [1.03125, 1.125, 1.375, 1.625, 5.5])
        yield _case("thresholds", "e8m0-rule", why, _tensor(scheme, "thresholds", tops[: tops.size // 2 * 2], dtype))
    for dtype in (F32, BF16):
        why = "Blocks across the exponent range, with scale bytes on both sides of 128."
        tops = np.ldexp(1.3, [-90, -50, -24, 20, 60, 120])
        yield _case("wide", "zero-collapse", why, _tensor(scheme, "wide", tops, dtype))
        why = "Scale byte 0 means 2^-127, for the elements too."
        x = np.resize([1, -0.5, 0.75, 0], (1, 32)) * 2.0 ** (element.max_exponent - 127)
        yield _case("least-scale", "e8m0-decode", why, x.astype(dtype), domain="edge")


def _fp8(scheme: Scheme) -> Iterator[Case]:
    why = "A reciprocal held in a narrow type, or an epsilon in the scale, shows on small and large blocks."
    yield _case("small", "zero-collapse", why, _tensor(scheme, "small", [1.7e-4]))
    yield _case("large", "overflow", why, _tensor(scheme, "large", [3e33], BF16))
    why = "Block maxima at and just above Q times a power of two, which a float32 log2 does not tell apart."
    tops = nudged(np.ldexp(np.float32(scheme.element.max), [-9, 20]), np.array([0, 2]))
    yield _case("thresholds", "e8m0-rule", why, _tensor(scheme, "thresholds", tops))


def _zeros_and_extremes(scheme: Scheme) -> Iterator[Case]:
    def edge(stem: str, catches: str, why: str, x: np.ndarray) -> Case:
        return _case(stem, catches, why, x, domain="edge")

    width = block_width(scheme)
    gaps = np.arange(width) % 4 != 2
    for dtype in (F32, BF16):
        why = "An amax of zero must not be divided by."
        yield edge("zero-tensor", "zero-amax", why, np.zeros((1, width), dtype))
        if not scheme.per_tensor:
            x = np.where(np.arange(2 * width) < width, 0, _tensor(scheme, "zero-block", [1, 0.1]).ravel())
            x = arrange(scheme, x.reshape(2, width)).astype(dtype)
            yield _case("zero-block", "zero-amax", why, x, domain="core" if scheme.family == "nvfp4" else "edge")
    why = "So small an amax that its scale underflows or its reciprocal overflows; zeros must stay zeros."
    for stem, dtype, size in (("vanishing", F32, 1e-36), ("vanishing", BF16, 1.2e-38), ("vanishing", F16, 1e-5)):
        yield edge(stem, "zero-amax", why, (_tensor(scheme, stem, [size]) * gaps).astype(dtype))
    yield edge("subnormal-input", "zero-amax", why, (_tensor(scheme, "subnormal-input", [1e-43]) * gaps).astype(F32))
    why = "An amax near the input type's maximum: rounding it up for the scale overflows."
    for dtype, size in ((F32, 3.3e38), (F16, 61440)):
        yield edge("top-of-range", "overflow", why, _tensor(scheme, "top-of-range", [size], dtype))
    why = "A maximum or a clamp that ignores NaN turns it into a number."
    for stem, dtype, special in (("nan", F32, np.nan), ("nan", BF16, np.nan), ("infinity", F32, -np.inf)):
        x = _tensor(scheme, stem, [0.8, 2.5], dtype)
        x.flat[-min(3, x.size) if dtype == F32 else 0] = special
        reason = why if stem == "nan" else "Infinity must not set the global scale, or pass for an ordinary value."
        yield edge(stem, "special-value", reason, x)


def _shapes(scheme: Scheme) -> Iterator[Case]:
    width, height = block_width(scheme), scheme.block[0] or 1
    why = "A last block that is short: dropped, read past its end, or sized from the number of scales."
    shapes = {"one": (2, 1), "short": (2, width - 1), "over": (2, width + 1)}
    if scheme.tiled:
        shapes["rows"] = (height + 1, 3)
    for stem, shape in shapes.items():
        yield _case(f"ragged-{stem}", "ragged", why, varied(f"{scheme}/ragged-{stem}", scheme, shape, BF16))
    why = "No elements: nothing to reduce, and scales of the right shape."
    yield _case("empty", "ragged", why, np.zeros((0, width), F32), domain="edge")
