"""Naming the fault in a quantizer whose global scale or block scales are wrong."""

from collections.abc import Callable

import numpy as np

from fpsim.blocks import block_amax
from fpsim.codec import encode
from fpsim.golden.values import midpoints
from fpsim.harness.compare import number, values_of
from fpsim.harness.diagnosis.causes import Cause, constant_ratio, scale_order, unclassified
from fpsim.harness.diagnosis.encoding import distance, siblings
from fpsim.harness.laws import pointwise
from fpsim.harness.laws.pointwise import not_nearest, wrong_codes, wrong_scales
from fpsim.harness.laws.sample import SPAN, Sample
from fpsim.records import FORMATS
from fpsim.records.formats import E4M3FN

# What a scale raised to this power, in place of 1, has had done to it.
MISUSES = {
    0: ("scale-dropped", "left out of"),
    -1: ("scale-misapplied", "inverted in"),
    2: ("scale-misapplied", "applied twice in"),
}
SIGNED_MAXIMUM = Cause(
    "unclassified", "The scale follows the largest value, not the largest magnitude: an abs is missing."
)


def pooled(samples: list[Sample], pick: Callable[[Sample], np.ndarray]) -> np.ndarray:
    """One value for each judged block of each sample."""
    return np.concatenate([np.broadcast_to(pick(s), s.a.shape)[s.judged] for s in samples])


def codes_fit(samples: list[Sample], unit: Callable[[Sample], np.ndarray]) -> bool:
    """Whether every code is nearest to x / unit, for a unit per block."""
    return not any(wrong_codes(s, s.spread(unit(s)), s.judged).any() for s in samples)


def _scales_fit(samples: list[Sample], ideal: Callable[[Sample], np.ndarray]) -> bool:
    return not any(wrong_scales(s, ideal(s), s.judged & (ideal(s) > 0)).any() for s in samples)


def global_scale_cause(samples: list[Sample]) -> Cause:
    failing = [s for s in samples if pointwise.global_scale(s, s.judged).any()]
    g, due = (np.array([np.max(pick(s)) for s in failing]) for pick in (lambda s: s.g, lambda s: s.due_g))
    if (g == 1).all():
        if _scales_fit(failing, lambda s: s.t):
            sentence = "The global scale is fixed at 1, so the E4M3 block scales carry the whole magnitude, and tensors"
            return Cause("zero-collapse", f"{sentence} below about {number(6 * 2.0**-10)} round to zero.")
        return Cause("scale-dropped", "The global scale is used for the codes, but 1 is returned in its place.")
    if np.allclose(g * due, 1, rtol=2.0**-6):
        return Cause(
            "scale-misapplied", "The returned global scale is inverted: a multiplier and a divisor are confused."
        )
    if all(s.given is not None and np.allclose(s.g * SPAN, s.A, rtol=2.0**-6, atol=0) for s in failing):
        return Cause("scale-dropped", "The caller's global scale is ignored, and one from the tensor's amax is used.")
    far = np.abs(g / due - 1) > 2.0**-7
    if not far.any():
        return Cause("operation-order", "The global scale is off in its low bits: it passes through a narrow type.")
    spared = not far.all() or any(s.given is None and s not in failing for s in samples)
    if spared and (due[far] < 2.0**-14).all():
        return Cause(
            "zero-collapse",
            f"A floor, an epsilon or a narrow type spoils global scales of {due[far].max():.3g} and "
            "below, so small tensors are lost.",
        )
    if ratio := constant_ratio(np.resize(g / due, max(4, g.size)), 2.0**-6):
        return Cause(
            "scale-misapplied", f"The global scale is {ratio:.4g} times what it should be (amax/2688, or the caller's)."
        )
    if all(np.allclose(s.g * SPAN, abs(s.wide.max()), rtol=2.0**-6, atol=0) for s in failing):
        return SIGNED_MAXIMUM
    if np.allclose(g, due**2, rtol=2.0**-6, atol=0):
        return Cause(
            "scale-misapplied", "The returned global scale is the square of the right one: it is applied twice."
        )
    return unclassified("The global scale is neither amax/2688 nor the caller's")


def block_scale_cause(samples: list[Sample]) -> Cause:
    scheme = samples[0].scheme
    for power, (fault, how) in MISUSES.items():
        if scheme.two_level and _scales_fit(samples, lambda s: s.a / (6 * s.g**power)):  # noqa: B023
            also = " and the elements" * codes_fit(samples, lambda s: s.s * s.g**power)  # noqa: B023
            return Cause(fault, f"The global scale is {how} the block scales{also}.")
    s, t = pooled(samples, lambda s: s.s), pooled(samples, lambda s: s.t)
    wrong = pooled(samples, lambda s: wrong_scales(s, s.t, s.judged))
    if not pooled(samples, lambda s: s.q.scales).any():
        return Cause("unwritten", "Every block scale is zero: the scales are never stored.")
    if (s == 1).all():
        return Cause("scale-dropped", "Every block scale is 1, whatever the block holds.")
    return (
        _small_blocks(samples, s, t, wrong)
        or _skipped(samples, wrong)
        or _misvalued(samples, s, t, wrong)
        or _misplaced(samples)
        or unclassified("Block scales are wrong")
    )


def _small_blocks(samples: list[Sample], s: np.ndarray, t: np.ndarray, wrong: np.ndarray) -> Cause | None:
    """Only the smallest blocks go wrong: by their ideal scale, or by their magnitude."""
    nvfp4 = samples[0].scheme.family == "nvfp4"
    if nvfp4 and (t[wrong] < 2.0**-6).all():
        if not s[wrong].any():
            return Cause(
                "zero-collapse", "Block scales below 2^-6, E4M3's subnormals, are flushed, so those blocks become zero."
            )
        if (s[wrong] < 2.0**-5).all():
            return Cause("subnormal", "Block scales below 2^-6, E4M3's subnormals, get the wrong code.")
    gross = wrong & ((s == 0) | (s > 1.5 * t))
    a = pooled(samples, lambda s: s.a)
    for size, name in ((t, "an ideal scale"), (a, "an amax")):
        # An epsilon that is added, not a floor, also nudges larger scales.
        if gross.any() and (~wrong).any() and (s >= t)[wrong & ~gross].all():
            limit = size[gross].max()
            smaller = (size < limit / 8) & (t > 2.0**-9 * nvfp4)
            if limit < 0.25 and gross[smaller].all() and (smaller.any() or not nvfp4):
                how = "a zero scale" if not s[gross].any() else "too large a scale, from a floor or an epsilon"
                return Cause("zero-collapse", f"Blocks with {name} of {limit:.3g} or less get {how}, and are lost.")
    return None


def _misvalued(samples: list[Sample], s: np.ndarray, t: np.ndarray, wrong: np.ndarray) -> Cause | None:
    """Each scale follows from its own block's amax, but by the wrong rule."""
    scheme, ratio = samples[0].scheme, s / t
    if scheme.family == "nvfp4":
        codes, normal = pooled(samples, lambda s: s.q.scales), (t >= 2.0**-6) & (t <= 240)
        for other in siblings(E4M3FN):
            if (
                other.signed
                and not not_nearest(codes[normal], np.minimum(t[normal], other.max), other, 2.0**-7).any()
                and wrong[normal].any()
            ):
                return Cause("wrong-format", f"Block scales are stored as {other}, not e4m3fn.")
        if (t[wrong] > 240).all() and not (s[wrong] == 448).any() and wrong[t > 448].all():
            return Cause("overflow", f"Large block scales stop at {number(s[wrong].max())}, not at 448.")
        if (distance(t[wrong], midpoints(E4M3FN)) < 2.0**-7).all():
            return Cause(
                "operation-order", "Block scales beside a midpoint cross it: a step is taken in a narrow type."
            )
        if (np.abs(codes.astype(int) - encode(t, E4M3FN))[wrong] == 1).all():
            way = (
                "up" if (ratio[wrong] > 1).all() else "down" if (ratio[wrong] < 1).all() else "to the farther neighbour"
            )
            return Cause("rounding", f"Block scales are rounded {way}, not to the nearest E4M3 value.")
        s, t, ratio = s[normal], t[normal], ratio[normal]
    if np.allclose(np.log2(s * t), 0, atol=1.1) and np.ptp(np.log2(t)) > 3:
        return Cause(
            "scale-misapplied", "The stored block scales are inverted: they divide, where a multiplier is due."
        )
    if scheme.family == "mx":
        if (np.diff(s[np.argsort(t, kind="stable")]) < 0).mean() > 0.02:
            return None
        steps = np.unique(np.log2(s) - np.floor(np.log2(t * scheme.element.max)) + scheme.element.max_exponent)
        found = " or ".join(f"{step:+.0f}" for step in steps[:4])
        return Cause(
            "e8m0-rule",
            f"The scale exponent follows no known rule: it is the floor rule's {found}, so block "
            "maxima clip or waste a binade.",
        )
    if gain := constant_ratio(
        ratio[s < 448] if scheme.family == "nvfp4" else ratio, 2.0**-4 if scheme.family == "nvfp4" else 2.0**-6
    ):
        implied = samples[0].Q / gain
        for maximum in (224, *(fmt.max for fmt in FORMATS.values())):
            if scheme.family == "fp8" and abs(implied / maximum - 1) < 2.0**-7:
                return Cause(
                    "wrong-format",
                    f"Scales are amax/{implied:.0f}, but the largest {scheme.element} value is "
                    f"{scheme.element.max:.0f}.",
                )
        return Cause("scale-misapplied", f"Every block scale is {gain:.4g} times what it should be.")
    if (np.abs(np.log2(ratio)) <= 1.01).all():
        if codes_fit(samples, lambda s: s.t * s.g):
            return Cause("unrounded-scale", "Elements are divided by the exact scale, but a coarser one is stored.")
        if (np.abs(ratio - 1) < 2.0**-7).all():
            return Cause("operation-order", "Scales are off in their low bits: they pass through a narrow type.")
        if (np.frexp(s)[0] == 0.5).all():
            return Cause("e8m0-rule", f"Scales are rounded to powers of two, which {scheme} does not do.")
    return None


def _skipped(samples: list[Sample], wrong: np.ndarray) -> Cause | None:
    if not pooled(samples, lambda s: s.q.scales)[wrong].any():
        return Cause("unwritten", "Some blocks, whatever their size, have a zero scale: they are never written.")
    return None


def _misplaced(samples: list[Sample]) -> Cause | None:
    """The scales do not follow from their own blocks."""
    failing = [s for s in samples if wrong_scales(s, s.t, s.judged).any()]
    scheme = failing[0].scheme
    if _scales_fit(
        samples, lambda s: values_of(block_amax(np.maximum(s.wide, 0).astype(np.float32), scheme)) / (s.Q * s.g)
    ):
        return SIGNED_MAXIMUM
    if all(np.unique(s.s[s.judged]).size == 1 and s.s.size > 1 for s in failing):
        return Cause("scale-shared", "All the blocks of a tensor share one scale.")
    if scheme.family == "mx" and all(not (s.reference().scales & ~s.q.scales)[s.judged].any() for s in failing):
        return Cause(
            "e8m0-decode",
            "Scale bytes have stray bits set: they are packed without a mask, and spill into their neighbours.",
        )
    richest = max(failing, key=lambda s: s.s.size)
    due = values_of(richest.reference().scales, scheme.scale_format)
    if order := scale_order(richest.s, due, lambda a, b: np.abs(a - b) <= 2 * richest.w * b):
        return Cause("scale-index", f"Block scales are in the wrong places: {order}.")
    return None
