"""Naming the fault in a quantizer whose scales are right and whose element codes are not."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fpsim.codec import encode
from fpsim.golden.values import midpoints
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.hypotheses import Hypothesis, first_fit
from fpsim.harness.hypotheses.encoding import Encodings, beside_a_boundary, encoding_causes
from fpsim.harness.hypotheses.formats import narrowings, other_formats
from fpsim.harness.hypotheses.orders import nibble_orders, scale_orders
from fpsim.harness.hypotheses.patterns import constant_ratio, distance, goes_by_size
from fpsim.harness.hypotheses.powers import wrong_powers
from fpsim.harness.ops.quantize.call import LARGEST_SCALE, LEAST_NORMAL_SCALE, Quantization
from fpsim.harness.ops.quantize.diagnosis.evidence import IGNORES_STATIC, Calls, codes_fit, pooled
from fpsim.harness.ops.quantize.laws import nearest_codes, wrong_codes
from fpsim.records import Format, Quantized

JAX_BUG = Cause(
    "zero-collapse",
    "The global scale is applied to the block scales but not to the elements, "
    "so with a small global scale every element rounds to zero.",
)
UNROUNDED = Cause(
    "unrounded-scale",
    "Elements are divided by the block scale as it was before rounding, not by the one that is stored.",
)
# A narrow step is not the only float32 operation before the cast, so a few elements may go another way.
NEARLY_ALL = 0.98
# Below this scale its reciprocal overflows float16.
TINY_UNIT = 2.0**-15
# With fewer blocks on each side, a threshold may part right from wrong by chance.
FEWEST_BLOCKS = 8
# Fewer elements than this may all cross a midpoint the same way by chance.
FEWEST_CROSSINGS = 32


def element_cause(calls: Calls) -> Cause:
    static = [call for call in calls if "static" in call.tags]
    if static and not any(_wrong(call).any() for call in calls if call not in static):
        calls = static
        if codes_fit(calls, lambda call: call.ideal_scales * call.multiplier):
            return IGNORES_STATIC
    guesses = (_misplaced_codes, _wrong_divisor, other_element_format, _whole_blocks, _wrong_cast)
    cause = next(filter(None, (guess(calls) for guess in guesses)), None)
    if cause and cause.fault == "double-rounding":
        return replace(cause, sentence=cause.sentence + _narrowing_dialect(calls))
    return cause or unclassified("Element codes are not the nearest under the stored scales")


def _narrowing_dialect(calls: Calls) -> str:
    """A remark, if a library rounds twice in just this way."""
    for recipe in (replace(calls[0].recipe, dialect=name) for name in calls[0].scheme.all_dialects):
        if recipe.facts.narrows_elements and not any(call.departures(recipe).any() for call in calls):
            return f" These are the bits of {recipe}; if that is meant, name it as the recipe."
    return ""


def _wrong(call: Quantization) -> np.ndarray:
    return nearest_codes(call, call.judged)


def other_nibble_order(calls: Calls) -> Cause | None:
    """Judged on every block in the domain: a code in the place of a zero leaves a block to no other law."""
    even = [call for call in calls if call.x.shape[-1] % 2 == 0 and call.scheme.element.bits == 4]

    def is_wrong(call: Quantization) -> bool:
        return bool(nearest_codes(call, call.domain & (call.block_amax > 0)).any())

    if not any(map(is_wrong, even)):
        return None
    orders = nibble_orders(lambda rearrange, call: call.under(replace(call.q, codes=rearrange(call.q.codes))))
    return first_fit(orders, lambda mended: not any(is_wrong(mended(call)) for call in even))


def _misplaced_codes(calls: Calls) -> Cause | None:
    whole = [call for call in calls if call.x.shape[-1] % 32 == 0 and call.judged.all()]
    if cause := other_nibble_order(whole or calls):
        return cause
    if calls[0].scheme.element.bits != 4 or not any(_wrong(call).any() for call in whole):
        return None
    got, right = (
        np.concatenate([q(call).codes.reshape(-1, 32) for call in whole]) for q in (_own, Quantization.reference)
    )
    if got[:, ::2].any() and not got[:, 1::2].any():
        return Cause("nibble-order", "Every high nibble is zero, as when codes are written one to a byte.")
    moved = np.concatenate([_wrong(call).ravel() for call in whole]).mean()
    # Dialects differ in a few codes, and in the sign of zero.
    got, right = (np.sort(values_of(codes, calls[0].scheme.element)) for codes in (got, right))
    if moved > 0.3 and (got != right).mean() < 0.05:
        return Cause(
            "nibble-order", "Each block has the right codes in another order: bytes do not hold adjacent pairs."
        )
    return None


def _own(call: Quantization) -> Quantized:
    return call.q


def divisors(two_level: bool) -> Iterator[Hypothesis]:
    """What the elements may have been divided by, for each block, in place of its scale times the global scale."""
    if two_level:
        yield Hypothesis(JAX_BUG, lambda call: call.scales)
        yield from wrong_powers(
            "global scale", "the elements", lambda power, call: call.scales * call.multiplier**power
        )
    yield from wrong_powers("block scale", "the elements", lambda power, call: call.scales**power * call.multiplier)
    if two_level:
        both = "product of the two scales"
        yield from wrong_powers(both, "the elements", lambda power, call: (call.scales * call.multiplier) ** power)


def _wrong_divisor(calls: Calls) -> Cause | None:
    scheme, all_zero = calls[0].scheme, not any(call.elements.any() for call in calls)
    fitting = [guess.cause for guess in divisors(scheme.two_level) if codes_fit(calls, guess.predict)]
    if all_zero:  # many divisors would give that
        also = ", as when the global scale is applied to the block scales but not to the elements"
        return Cause(
            "zero-collapse", f"Every element becomes zero under right scales{also if JAX_BUG in fitting else ''}."
        )
    if fitting:
        return fitting[0]

    def fit_loosely(scales: Callable[[Quantization], np.ndarray]) -> bool:
        """Kernels clamp the scale before they round it, or after, or not at all."""
        for call in calls:
            unclamped = (call.ideal_scales >= LEAST_NORMAL_SCALE) & (call.ideal_scales <= LARGEST_SCALE)
            blocks = call.judged & (unclamped | (scheme.family != "nvfp4"))
            if (wrong_codes(call, scales(call) * call.multiplier, slack=call.scale_slack) & call.spread(blocks)).any():
                return False
        return True

    if fit_loosely(lambda call: call.ideal_scales) and not fit_loosely(lambda call: call.scales):
        return UNROUNDED
    varied = [call for call in calls if call.scales.size > 1 and call.judged.all() and call.scales.all()]
    if not any(_wrong(call).any() for call in varied):
        return None
    start = "The stored scales are right, but the elements are divided by others"
    borrowed = scale_orders(start, lambda rearrange, call: rearrange(call.scales) * call.multiplier)
    return first_fit(borrowed, lambda units: codes_fit(varied, units))


def other_element_format(calls: Calls) -> Cause | None:
    """Judged on every block in the domain: another format's codes may spell NaN in this one."""

    def share_wrong(fmt: Format | None, call: Quantization) -> np.ndarray:
        blocks = call.spread(call.domain & (call.block_amax > 0))
        return wrong_codes(call, call.scales * call.multiplier, fmt)[blocks] | (fmt is not None and not fmt.signed)

    if not calls or np.concatenate([share_wrong(None, call) for call in calls]).mean() <= 0.5:
        return None
    readings = other_formats(calls[0].scheme.element, "Elements are encoded", share_wrong)
    return first_fit(readings, lambda wrong: not any(wrong(call).any() for call in calls))


def _whole_blocks(calls: Calls) -> Cause | None:
    """Some blocks are wholly lost, and the rest are right."""
    wrong = pooled(calls, lambda call: call.any_in_block(_wrong(call)))
    dead = pooled(calls, lambda call: ~call.any_in_block(call.elements != 0)) & wrong
    units = pooled(calls, lambda call: call.scales * call.multiplier)
    if (
        calls[0].scheme.family == "mx"
        and (wrong == (units >= 2)).all()
        and min(wrong.sum(), (~wrong).sum()) >= FEWEST_BLOCKS
    ):
        return Cause(
            "e8m0-decode", "Elements go wrong under scale bytes of 128 and up, as when the byte is read as signed."
        )
    if dead.sum() >= 0.5 * wrong.sum():
        low, high = units[dead].min(), units[dead].max()
        if goes_by_size(units, dead, wrong):
            return Cause("zero-collapse", f"Whole blocks become zero, at scales from {low:.3g} to {high:.3g}.")
        return Cause("unwritten", "Some blocks have only zero codes, as if they were never written.")
    top = calls[0].recipe.element_max
    pinned = pooled(calls, lambda call: ~call.any_in_block((np.abs(call.elements) < top) & (call.wide != 0))) & wrong
    if pinned.any() and (units[pinned] < TINY_UNIT).all() and not pinned.all():
        return Cause("zero-amax", "Blocks with a small scale saturate, as when its reciprocal overflows.")
    return None


def _wrong_cast(calls: Calls) -> Cause | None:
    fmt, top = calls[0].scheme.element, calls[0].recipe.element_max

    def live(pick: Callable[[Quantization], np.ndarray]) -> np.ndarray:
        return np.concatenate([pick(call)[call.spread(call.judged & (call.scales != 0))] for call in calls])

    exact, got, wrong = (
        np.clip(live(lambda call: call.wide / call.unit), -top, top),
        live(lambda c: c.q.codes),
        live(_wrong),
    )
    values = values_of(got, fmt)
    if (distance(exact[wrong], midpoints(fmt)) < beside_a_boundary(fmt) / 2).all() and _are_neighbours(
        exact[wrong], values[wrong], fmt
    ):
        return _crossed_midpoints(exact, got, wrong, fmt)
    steps_off = np.unique((got.astype(int) - encode(exact, fmt))[wrong & (np.abs(values) < top)])
    if steps_off.size == 1 and abs(steps_off[0]) < 2**fmt.mantissa_bits and wrong.mean() > 0.5:
        return unclassified(f"The wrong codes differ from the nearest by {steps_off[0]:+d} as integers")
    middling = (np.abs(exact) >= 2.0**fmt.min_exponent) & (np.abs(values) < top)
    rounding = 1.4 * 2.0 ** -(fmt.mantissa_bits + 1)
    if (gain := constant_ratio((values / exact)[middling], rounding)) and wrong[middling].mean() > 0.5:
        return Cause(
            "scale-misapplied", f"Elements are about {gain:.3g} times what the stored scales call for.", "block-scale"
        )
    negative = exact < 0
    if (np.abs(values) == np.abs(values_of(encode(exact, fmt), fmt)))[wrong].all():
        which = "Negative elements lose" if negative[wrong].all() else "Some elements have the wrong"
        return Cause(
            "unclassified", f"{which} {'their ' if negative[wrong].all() else ''}sign, and keep their magnitude."
        )
    cast = Encodings(fmt, exact, got, np.where(wrong, encode(exact, fmt), got), wrong)
    cause = next((cause for cause, _ in encoding_causes(cast)), None)
    if cause and cause.fault == "unclassified" and not values[wrong].any():
        coded = values_of(encode(exact, fmt), fmt) != 0
        for which, side in (("Negative", negative), ("Positive", ~negative)):
            if side[wrong].all() and not values[side].any() and values[~side].any():
                return unclassified(f"{which} elements become zero")
        if (np.abs(exact[wrong]) < top / 2).all() and goes_by_size(np.abs(exact[coded]), wrong[coded]):
            return Cause(
                "zero-collapse", "Small elements become zero, although their block's scale has codes for them."
            )
        return Cause("unwritten", "Some elements have zero codes whatever their size, as if they were never written.")
    return None if cause is None or cause.fault == "unclassified" else cause


def _crossed_midpoints(exact: np.ndarray, got: np.ndarray, wrong: np.ndarray, fmt: Format) -> Cause:
    def fits(narrow: Callable[[np.ndarray], np.ndarray]) -> bool:
        """The elements that it would move must have moved, too."""
        predicted = encode(narrow(exact), fmt)
        telling = wrong | (predicted != encode(exact, fmt))
        return bool(np.mean((predicted == got)[telling]) > NEARLY_ALL)

    steps = narrowings("Scaled elements are {} before they are encoded, so values beside a midpoint cross it.")
    if cause := first_fit(steps, fits):
        return cause
    outward = (np.abs(values_of(got, fmt)) > np.abs(exact))[wrong]
    if outward.size >= FEWEST_CROSSINGS and (outward.all() or not outward.any()):
        way = "away from" if outward.all() else "toward"
        return Cause("rounding", f"Elements near a midpoint cross it, always {way} zero.")
    hint = "as when the multiplier or the input passes through a narrow type; SLACK allows for that"
    return Cause("operation-order", f"Elements near a midpoint cross it, {hint}.")


def _are_neighbours(exact: np.ndarray, values: np.ndarray, fmt: Format) -> bool:
    below, above = (values_of(encode(exact, fmt, rounding=way), fmt) for way in ("down", "up"))
    return bool(((values == below) | (values == above)).all())


def dialect_cause(calls: Calls) -> Cause:
    """Every law holds, but the bits are not those of the declared dialect."""
    declared, scheme = calls[0].recipe, calls[0].scheme
    alike = [replace(declared, dialect=name) for name in scheme.all_dialects]
    alike = [recipe for recipe in alike if recipe.global_divides == declared.global_divides and recipe != declared]
    fitting = next((recipe for recipe in alike if not any(call.departures(recipe).any() for call in calls)), None)
    ending = f"The results are lawful but not {declared}; "
    ending += f"they are the bits of {fitting}." if fitting else "no known dialect has them."
    references = [call.under(call.reference()) for call in calls]
    pairs = list(zip(calls, references, strict=True))
    if any((call.q.scales != reference.q.scales)[call.domain].any() for call, reference in pairs):
        if any((call.floored != reference.floored)[call.domain].any() for call, reference in pairs):
            return Cause("zero-collapse", f"Small blocks get their scales under another floor. {ending}", "dialect")
        if scheme.family == "mx" or declared.facts.power_of_two:
            return Cause("e8m0-rule", f"The scale exponent follows another rule. {ending}")
    elif all((call.values == reference.values)[call.spread(call.judged)].all() for call, reference in pairs):
        return Cause("special-value", f"Zeros get another sign. {ending}", "dialect")
    elif scheme.family == "mx" or (declared.facts.power_of_two and all(call.static is None for call in calls)):
        return Cause("rounding", f"Ties follow another rule. {ending}", "ties")
    return Cause(
        "operation-order", f"Roundings differ, as when float32 operations come in another order. {ending}", "dialect"
    )
