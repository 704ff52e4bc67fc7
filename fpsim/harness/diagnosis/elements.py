"""Naming the fault in a quantizer whose scales are right and whose element codes are not."""

from dataclasses import replace

import numpy as np

from fpsim.codec import encode
from fpsim.golden.values import midpoints
from fpsim.harness.compare import values_of
from fpsim.harness.diagnosis.causes import Cause, constant_ratio, swapped_pairs, unclassified
from fpsim.harness.diagnosis.encoding import distance, encoding_causes, narrowed, siblings
from fpsim.harness.diagnosis.scales import MISUSES, codes_fit, pooled
from fpsim.harness.laws import pointwise
from fpsim.harness.laws.sample import Sample
from fpsim.records import Recipe

JAX_BUG = (
    "The global scale is applied to the block scales but not to the elements, "
    "so with a small global scale every element rounds to zero."
)


def nibble_cause(samples: list[Sample]) -> Cause | None:
    """Right codes in the wrong order, within each block."""
    whole = [s for s in samples if s.x.shape[-1] % 32 == 0 and s.judged.all()]
    if samples[0].scheme.element.bits != 4 or not any(pointwise.nearest_codes(s, s.judged).any() for s in whole):
        return None
    swapped = [replace(s, q=replace(s.q, codes=swapped_pairs(s.q.codes))) for s in whole]
    if not any(pointwise.nearest_codes(s, s.judged).any() for s in swapped):
        return Cause(
            "nibble-order", "Adjacent elements are exchanged: the even element is in the high nibble, not the low one."
        )
    got, due = (
        np.concatenate([np.sort(values_of(pick(s).codes, s.scheme.element).reshape(-1, 32)) for s in whole])
        for pick in (lambda s: s.q, lambda s: s.reference())
    )
    moved = np.concatenate([pointwise.nearest_codes(s, s.judged).ravel() for s in whole])
    if moved.mean() > 0.3 and (got != due).mean() < 0.05:
        return Cause(
            "nibble-order", "Each block has the right codes in another order: bytes do not hold adjacent pairs."
        )
    return None


def element_cause(samples: list[Sample]) -> Cause:
    return _wrong_divisor(samples) or other_format(samples) or _whole_blocks(samples) or _wrong_cast(samples)


def _wrong_divisor(samples: list[Sample]) -> Cause | None:
    scheme = samples[0].scheme
    if not any(s.elements.any() for s in samples):
        return Cause("zero-collapse", "Every element becomes zero, although the scales are right.")
    for power, (fault, how) in MISUSES.items():
        if scheme.two_level and codes_fit(samples, lambda s: s.s * s.g**power):  # noqa: B023
            return (
                Cause(fault, f"The global scale is {how} the elements.") if power else Cause("zero-collapse", JAX_BUG)
            )
        if codes_fit(samples, lambda s: s.s**power * s.g):  # noqa: B023
            return Cause(fault, f"The block scale is {how} the elements.")
        if scheme.two_level and codes_fit(samples, lambda s: (s.s * s.g) ** power):  # noqa: B023
            return Cause(fault, f"Both scales are {how} the elements.")
    # Kernels clamp the scale before they round it, or after, or not at all.
    normal = [replace(s) for s in samples]
    for s in normal:
        s.judged = s.judged & ((scheme.family != "nvfp4") | ((s.t >= 2.0**-6) & (s.t <= 448)))
        s.e = s.slack = s.w
    if codes_fit(normal, lambda s: s.t * s.g) and not codes_fit(normal, lambda s: s.s * s.g):
        return Cause(
            "unrounded-scale",
            "Elements are divided by the block scale as it was before rounding, not by the one that is stored.",
        )
    borrowed = [
        lambda s: np.roll(s.s, 1),
        lambda s: np.roll(s.s, -1),
        lambda s: s.s.flat[0],
        lambda s: s.s.T.reshape(s.s.shape),
    ]
    borrowed += [lambda s, k=k, axis=axis: np.roll(s.s, k, axis) for k in (1, -1) for axis in (0, -1)]  # type: ignore[misc]
    varied = [s for s in samples if s.s.size > 1 and s.judged.all() and s.s.all()]
    for pick in borrowed if varied and not codes_fit(varied, lambda s: s.s * s.g) else ():
        if codes_fit(varied, lambda s: pick(s) * s.g):  # noqa: B023
            return Cause(
                "scale-index", "The stored scales are right, but elements are divided by another block's scale."
            )
    return None


def other_format(samples: list[Sample]) -> Cause | None:
    element = samples[0].scheme.element
    if np.concatenate([pointwise.nearest_codes(s, s.judged)[s.spread(s.judged)] for s in samples]).mean() > 0.5:
        for other in siblings(element):
            if other.signed and not any(pointwise.wrong_codes(s, s.unit, s.judged, other).any() for s in samples):
                return Cause("wrong-format", f"Elements are encoded as {other}, not {element}.")
    return None


def _whole_blocks(samples: list[Sample]) -> Cause | None:
    """Some blocks are wholly lost, and the rest are right."""
    scheme = samples[0].scheme
    wrong = pooled(samples, lambda s: s.any_in_block(pointwise.nearest_codes(s, s.judged)))
    dead = pooled(samples, lambda s: ~s.any_in_block(s.elements != 0)) & wrong
    unit = pooled(samples, lambda s: s.s * s.g)
    if scheme.family == "mx" and (unit[wrong] >= 2).all() and wrong[unit >= 2].mean() > 0.9 and not wrong.all():
        return Cause("e8m0-decode", "Elements go wrong under scale bytes of 128 and up: the byte is read as signed.")
    if dead.sum() >= 0.5 * wrong.sum():
        return Cause(
            "zero-collapse",
            "Whole blocks become zero although their scales are right, at scales from "
            f"{unit[dead].min():.3g} to {unit[dead].max():.3g}.",
        )
    pinned = pooled(samples, lambda s: ~s.any_in_block((np.abs(s.elements) < s.Q) & (s.wide != 0))) & wrong
    if pinned.any() and (unit[pinned] < 2.0**-15).all() and not pinned.all():
        return Cause("zero-amax", "The reciprocal of a small scale overflows, so whole blocks saturate.")
    return None


def _wrong_cast(samples: list[Sample]) -> Cause:
    fmt, limit = samples[0].scheme.element, samples[0].Q
    live = [s.spread(s.judged & (s.s != 0)) for s in samples]
    exact, got, wrong = (
        np.concatenate([pick(s)[mask] for s, mask in zip(samples, live, strict=True)])
        for pick in (lambda s: s.wide / s.unit, lambda s: s.q.codes, lambda s: pointwise.nearest_codes(s, s.judged))
    )
    value = values_of(got, fmt)
    exact = np.clip(exact, -limit, limit)
    if (distance(exact[wrong], midpoints(fmt)) < min(2.0**-6, 2.0 ** -(fmt.mantissa_bits + 3))).all():
        for step, inputs in narrowed(exact):
            if np.mean(encode(inputs[wrong], fmt) == got[wrong]) > 0.98:
                return Cause(
                    "double-rounding",
                    f"Scaled elements are {step} before they are encoded, so values beside a midpoint cross it.",
                )
        return Cause(
            "operation-order",
            "Elements near a midpoint cross it: the multiplier or the input passes through a narrow type.",
        )
    middling = (np.abs(exact) >= 2.0**fmt.min_exponent) & (np.abs(value) < limit)
    if gain := constant_ratio((value / exact)[middling], 2.0 ** -(fmt.mantissa_bits + 1) * 1.4):
        return Cause("scale-misapplied", f"Elements are about {gain:.3g} times what the stored scales call for.")
    causes = encoding_causes(fmt, exact, got, np.where(wrong, encode(exact, fmt), got), wrong, "nearest-even")
    if causes and causes[0][0].fault == "unclassified" and not value[wrong].any():
        return Cause("zero-collapse", "Small elements become zero, although their block's scale has codes for them.")
    return causes[0][0] if causes else unclassified("Element codes are not the nearest under the stored scales")


def dialect_cause(samples: list[Sample]) -> Cause:
    """Every law holds, but the bits are not those of the declared dialect."""
    declared, scheme = samples[0].recipe, samples[0].scheme
    others = [Recipe(scheme, dialect) for dialect in scheme.dialects]
    alike = [r for r in others if r.global_divides == declared.global_divides]
    fitting = [r for r in alike if not any(pointwise.departures(s, s.reference(r)).any() for s in samples)]
    verdict = f"they are the bits of {fitting[0]}" if fitting else "no known dialect has them"
    ending = f"The results are lawful but not {declared}; {verdict}."
    if not any((s.q.scales != s.reference().scales)[s.domain].any() for s in samples):
        if all(
            (s.y == values_of(s.reference().codes, scheme.element) * s.unit)[s.spread(s.judged)].all() for s in samples
        ):
            if all(np.array_equal(s.q.global_scale, s.reference().global_scale) for s in samples):  # type: ignore[arg-type]
                return Cause("special-value", f"Zeros get another sign. {ending}")
        elif scheme.family == "mx":
            return Cause("rounding", f"Ties follow another rule. {ending}")
    elif scheme.family == "mx":
        return Cause("e8m0-rule", f"The scale exponent follows another rule. {ending}")
    return Cause("operation-order", f"The float32 operations come in another order. {ending}")
