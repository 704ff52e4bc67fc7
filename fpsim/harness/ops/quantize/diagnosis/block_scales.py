"""Naming the fault in a quantizer whose block scales are wrong."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fpsim.codec import encode
from fpsim.golden.values import midpoints
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.exhibits import number
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.hypotheses import first_fit
from fpsim.harness.hypotheses.amax_windows import amax_windows, larger_blocks
from fpsim.harness.hypotheses.formats import other_formats
from fpsim.harness.hypotheses.orders import Rearrange, misplaced_scales
from fpsim.harness.hypotheses.patterns import LOW_BITS, constant_ratio, distance, is_power_of_two
from fpsim.harness.hypotheses.powers import MISUSES, misuse
from fpsim.harness.ops.quantize.call import LARGEST_SCALE, LEAST_NORMAL_SCALE, LEAST_SCALE, Quantization
from fpsim.harness.ops.quantize.diagnosis.evidence import IGNORES_STATIC, Calls, codes_fit, pooled, scales_fit
from fpsim.harness.ops.quantize.laws import not_nearest, wrong_codes, wrong_scales
from fpsim.records import FORMATS, Format
from fpsim.records.formats import E4M3FN, E4M3FNUZ

# A floor or an epsilon on a scale or an amax lies below this.
LARGEST_FLOOR = 0.25
E4M3_ROUNDING = 2.0**-4


def block_scale_cause(calls: Calls) -> Cause:
    dynamic = [call for call in calls if call.static is None]
    if not _are_wrong(dynamic):
        return _static_cause([call for call in calls if call.static is not None])
    scales = _Scales(dynamic)
    by_formula = (scales.wrong_power, scales.another_rows_global, scales.constant, scales.unlimited, scales.limited)
    guesses = (*by_formula, scales.small_blocks, scales.blank, scales.by_rule, scales.misplaced)
    return next(filter(None, (guess() for guess in guesses)), None) or unclassified("Block scales are wrong")


def _are_wrong(calls: Calls) -> bool:
    return any((wrong_scales(call, call.ideal_scales) & call.judged).any() for call in calls)


def _static_cause(calls: Calls) -> Cause:
    """Other scales come back than the caller gave."""
    if scales_fit([call.but(scales=None).under(call.q) for call in calls], lambda call: call.ideal_scales):
        return IGNORES_STATIC
    got, given = (pooled(calls, pick) for pick in (lambda call: call.scales, _given_values))
    if np.allclose(got * given, 1, rtol=LOW_BITS, atol=0):
        return misuse("caller's scale", -1, "the scales that are returned")
    return unclassified("The scales that are returned are not the caller's")


def _given_values(call: Quantization) -> np.ndarray:
    return values_of(np.asarray(call.static), call.scheme.scale_format)


class _Scales:
    """The stored and the ideal scale of every judged block."""

    def __init__(self, calls: Calls) -> None:
        self.calls, self.recipe, self.scheme = calls, calls[0].recipe, calls[0].scheme
        self.got, self.ideal = pooled(calls, lambda call: call.scales), pooled(calls, lambda call: call.ideal_scales)
        self.stored = pooled(calls, lambda call: call.q.scales)
        self.wrong = pooled(calls, lambda call: wrong_scales(call, call.ideal_scales))

    def _codes_follow(self) -> bool:
        """Whether the elements were scaled by the wrong scales, which were then wrong before they were stored."""
        fitting = []
        for call in self.calls:
            blocks = wrong_scales(call, call.ideal_scales) & call.judged & (call.scales != 0)
            nearest = ~wrong_codes(call, call.scales * call.multiplier) & (call.elements != 0)
            fitting.append(nearest[call.spread(blocks)])
        return bool((share := np.concatenate(fitting)).size and share.mean() > 0.5)

    def wrong_power(self) -> Cause | None:
        def in_scales(power: int) -> bool:
            return scales_fit(self.calls, lambda call: call.block_amax / (6 * call.multiplier**power))

        def in_codes(power: int) -> bool:
            return codes_fit(self.calls, lambda call: call.scales * call.multiplier**power)

        powers = list(filter(in_scales, MISUSES)) if self.scheme.two_level else []
        in_both = list(filter(in_codes, powers))
        if len(powers := in_both or powers) > 1:  # every scale is at an end of its range
            ways = ", or ".join(MISUSES[power] for power in powers)
            return Cause("scale-misapplied", f"In the block scales, the global scale is {ways}.", "global-scale")
        place = "the block scales and the elements" if in_both else "the block scales"
        return misuse("global scale", powers[0], place) if powers else None

    def another_rows_global(self) -> Cause | None:
        def under(rearrange: Rearrange, call: Quantization) -> np.ndarray:
            return call.block_amax / (6 * rearrange(call.multiplier))

        matrices = [call for call in self.calls if self.scheme.global_per_row and call.x.ndim == 2]
        rows: dict[str, Rearrange] = {
            "the row before it": partial(np.roll, shift=1),
            "the row after it": partial(np.roll, shift=-1),
            "the first row": lambda scales: scales[:1],
        }
        for words, rearrange in rows.items() if _are_wrong(matrices) else ():
            if scales_fit(matrices, partial(under, rearrange)):
                return Cause("scale-index", f"A row's block scales are worked out under the global scale of {words}.")
        return None

    def unlimited(self) -> Cause | None:
        """The recipe has a floor or a bound, and the scales show another use of it, or none."""
        for name, limit, held in (("floor", self.recipe.floor, np.maximum), ("bound", self.recipe.bound, np.minimum)):
            if limit is None:
                continue
            without = replace(self.recipe, floor=None) if name == "floor" else replace(self.recipe, bound=None)
            calls = [call.under(replace(call.q, recipe=without)) for call in self.calls]
            fitting = {
                "is ignored": scales_fit(calls, lambda call: call.ideal_scales),
                "is applied to the scale, not to the amax": scales_fit(calls, partial(_held, held, limit)),
            }
            if ways := [way for way, fits in fitting.items() if fits]:
                return Cause("scale-misapplied", f"The {name} of {limit:g} {', or '.join(ways)}.", "block-scale")
        return None

    def constant(self) -> Cause | None:
        if not self.stored.any() and not self._codes_follow():
            return Cause("unwritten", "Every block scale is zero bits, as if the scales were never stored.")
        if (self.got == 1).all():
            return Cause("scale-dropped", "Every block scale is 1, whatever the block holds.", "block-scale")
        return None

    def limited(self) -> Cause | None:
        """All the blocks beyond some amax share one float32 scale, and the rest are right."""
        if self.scheme.family != "fp8" or np.unique(self.ideal[self.wrong]).size < 2 or self.wrong.all():
            return None
        scale, top = self.got[self.wrong][0], self.recipe.element_max
        if not (0 < scale < np.inf and np.allclose(self.got[self.wrong], scale, rtol=LOW_BITS, atol=0)):
            return None
        maxima, limit = pooled(self.calls, lambda call: call.block_amax), float(np.float32(scale * top))
        remedy = f"If that is meant, add +{{}}={limit:.7g} to the recipe."
        if (maxima[self.wrong] > limit).all() and self.wrong[maxima > 2 * limit].all():
            return Cause("overflow", f"Scales stop growing at an amax of {limit:.4g}. {remedy.format('bound')}")
        if (maxima[self.wrong] < limit).all() and self.wrong[maxima < limit / 4].all():
            sentence = f"Blocks with an amax below {limit:.4g} get too large a scale, that of a floor."
            return Cause("zero-collapse", f"{sentence} {remedy.format('floor')}")
        return None

    def small_blocks(self) -> Cause | None:
        """Only the smallest blocks go wrong: by their ideal scale, or by their magnitude."""
        got, ideal, wrong = self.got, self.ideal, self.wrong
        nvfp4 = self.scheme.family == "nvfp4"
        if nvfp4 and (ideal[wrong] < LEAST_NORMAL_SCALE).all():
            if not got[wrong].any():
                return Cause(
                    "zero-collapse", "Block scales below 2^-6, E4M3's subnormals, become zero, as do those blocks."
                )
            if (got[wrong] < 2 * LEAST_NORMAL_SCALE).all():
                return Cause("subnormal", "Block scales below 2^-6, E4M3's subnormals, get the wrong code.")
        gross = wrong & ((self.stored == 0) | (got > (3 if self.recipe.facts.power_of_two else 1.5) * ideal))
        # An epsilon that is added, not a floor, also nudges larger scales.
        if not gross.any() or wrong.all() or not (got >= ideal)[wrong & ~gross].all():
            return None
        sizes = {"an amax": pooled(self.calls, lambda call: call.block_amax), "an ideal scale": ideal}
        for name, size in reversed(sizes.items()) if nvfp4 else sizes.items():
            limit = size[gross].max()
            smaller = (size < limit / 8) & (ideal > (LEAST_SCALE if nvfp4 else 0))
            if limit < LARGEST_FLOOR and gross[smaller].all() and gross[size <= limit].mean() > 0.5:
                how = "too large a scale, as under a floor or an epsilon" if self.stored[gross].any() else "zero bits"
                return Cause("zero-collapse", f"Blocks with {name} of up to {limit:.3g} get {how}.")
        return None

    def blank(self) -> Cause | None:
        if self.stored[self.wrong].any() or self._codes_follow():
            return None
        return Cause("unwritten", "Some block scales are zero bits, as if they were never stored; the rest are right.")

    def by_rule(self) -> Cause | None:
        """Each scale follows from its own block's amax, but by the wrong rule."""
        got, ideal = self.got, self.ideal
        if self.scheme.family == "nvfp4":
            if cause := self._miscast():
                return cause
            usable = (ideal >= LEAST_NORMAL_SCALE) & (ideal <= E4M3FNUZ.max) & (got < LARGEST_SCALE)
            got, ideal = got[usable], ideal[usable]
        if not got.size:
            return None
        if np.allclose(np.log2(got * ideal), 0, atol=1.1) and np.abs(np.log2(ideal)).max() > 3:
            return misuse("block scale", -1, "the stored scales")
        if self.scheme.family == "mx":
            return self._wrong_exponent()
        return self._constant_factor(got / ideal) or self._coarse(got, got / ideal) or self._other_power()

    def _falls(self) -> bool:
        """Whether some block has a smaller scale than one with a smaller amax, which no rounding of the amax gives."""
        return bool((np.diff(self.got[np.lexsort((self.got, self.ideal))]) < 0).any())

    def _has_one_threshold(self) -> bool:
        """A rounding to powers of two goes down below some significand and up above it, in every binade."""
        significand, exponent = np.frexp(self.ideal)
        up, inexact = self.got >= np.exp2(exponent), (significand > 0.5 + LOW_BITS) & (significand < 1 - LOW_BITS)
        return bool(significand[inexact & ~up].max(initial=0) <= significand[inexact & up].min(initial=1) + LOW_BITS)

    def _other_power(self) -> Cause | None:
        """Float32 scales that are powers of two, and never fall as the amax rises."""
        if not is_power_of_two(self.got).all() or self._falls() or np.ptp(self.got) == 0:
            return None
        steps = np.unique(np.log2(self.got) - np.ceil(np.log2(self.ideal)))
        found = f"{steps[0]:+.0f}" + (f" to {steps[-1]:+.0f}" if steps.size > 1 else "")
        return Cause("e8m0-rule", f"Scales are powers of two, with an exponent {found} from that of amax/Q rounded up.")

    def _miscast(self) -> Cause | None:
        got, ideal, wrong = self.got, self.ideal, self.wrong
        normal = (ideal >= LEAST_NORMAL_SCALE) & (ideal <= E4M3FNUZ.max)

        def is_nearest(other: Callable[[None], Format]) -> bool:
            fmt = other(None)
            return (
                fmt.signed
                and not not_nearest(self.stored[normal], np.minimum(ideal[normal], fmt.max), fmt, LOW_BITS).any()
            )

        if wrong[normal].any() and (
            cause := first_fit(other_formats(E4M3FN, "Block scales are stored", lambda fmt, _: fmt), is_nearest)
        ):
            return cause
        least = ideal[wrong].min()
        if least > 2.0 ** (E4M3FN.max_exponent - 1) and np.unique(got[ideal >= least]).size == 1:
            return Cause(
                "overflow",
                f"Block scales from {least:.4g} up all become {number(got[wrong][0])}: a clamp takes too much.",
            )
        if (distance(ideal[wrong], midpoints(E4M3FN)) < LOW_BITS).all() and self._one_code_off():
            return Cause(
                "operation-order", "Block scales beside a midpoint cross it, as when a step is taken in a narrow type."
            )
        if self._one_code_off() and not self._missed_window():
            ways = {"up": got > ideal, "down": got < ideal}
            way = next((way for way, holds in ways.items() if holds[wrong].all()), "to the farther neighbour")
            return Cause("rounding", f"Block scales are rounded {way}, not to the nearest E4M3 value.", "block-scale")
        return None

    def _one_code_off(self) -> bool:
        below, above = (encode(self.ideal[self.wrong], E4M3FN, rounding=way) for way in ("down", "up"))
        return bool(((self.stored[self.wrong] == below) | (self.stored[self.wrong] == above)).all())

    def _wrong_exponent(self) -> Cause | None:
        """For scales that never fall as the amax rises."""
        if self._falls() or not np.isfinite(self.got).all() or np.unique(self.got).size < 2:
            return None
        element = self.scheme.element
        floor_rule = np.floor(np.log2(self.ideal * element.max)) - element.max_exponent
        steps = np.unique(np.log2(self.got) - floor_rule)
        found = (
            " or ".join(f"{step:+.0f}" for step in steps) if steps.size < 4 else f"{steps[0]:+.0f} to {steps[-1]:+.0f}"
        )
        return Cause("e8m0-rule", f"The scale exponent follows no known rule: it is the floor rule's {found}.")

    def _constant_factor(self, ratios: np.ndarray) -> Cause | None:
        tolerance = E4M3_ROUNDING if self.scheme.family == "nvfp4" else 2 * LOW_BITS
        if not (gain := constant_ratio(ratios, tolerance) if ratios.size > 3 else None) or not np.allclose(
            ratios, gain, rtol=2 * tolerance
        ):
            return None
        implied, element = self.recipe.element_max / gain, self.scheme.element
        if (
            self.scheme.family == "fp8"
            and np.isclose(implied, [224, *(f.max for f in FORMATS.values())], rtol=LOW_BITS).any()
        ):
            return Cause(
                "wrong-format", f"Scales are amax/{implied:.0f}, but the largest {element} value is {element.max:.0f}."
            )
        factor = f"about {gain:.2g}" if self.scheme.family == "nvfp4" else f"{gain:.4g}"
        return Cause("scale-misapplied", f"Block scales are {factor} times what they should be.", "block-scale")

    def _coarse(self, got: np.ndarray, ratios: np.ndarray) -> Cause | None:
        if not (np.abs(np.log2(ratios)) <= 1 + LOW_BITS).all():
            return None
        if self.recipe.facts.power_of_two and not is_power_of_two(got).all():
            if (np.abs(ratios - 1) < LOW_BITS)[self.wrong].all():
                return Cause("e8m0-rule", "Scales are amax/Q itself, where they should be rounded up to powers of two.")
            return None
        if (np.abs(ratios - 1) < LOW_BITS).all() or is_power_of_two(got).all():
            if codes_fit(self.calls, lambda call: call.ideal_scales * call.multiplier):
                return Cause("unrounded-scale", "Elements are divided by the exact scale, but a coarser one is stored.")
            if is_power_of_two(got).all() and self.scheme.family == "fp8" and not self._has_one_threshold():
                return None
            if is_power_of_two(got).all() and self.scheme.family == "fp8" and (ratios < 1 - LOW_BITS).any():
                return Cause(
                    "e8m0-rule", "Scales are rounded to powers of two, but not always up, so block maxima clip."
                )
            if is_power_of_two(got).all() and not self.recipe.facts.power_of_two:
                return Cause("e8m0-rule", f"Scales are rounded to powers of two, which {self.recipe} does not do.")
            if is_power_of_two(got).all():
                return None
            sentence = (
                "Scales are off in their low bits, as when they pass through a narrow type; SLACK allows for that."
            )
            return Cause("operation-order", sentence)
        return None

    def misplaced(self) -> Cause | None:
        """The scales do not follow from their own blocks."""
        failing = [call for call in self.calls if (wrong_scales(call, call.ideal_scales) & call.judged).any()]
        if all(np.unique(call.scales[call.judged]).size == 1 < call.judged.sum() for call in failing):
            tensors = (call.whole or call for call in failing)
            if all((~wrong_scales(call, call.ideal_scales) & call.judged).any() for call in tensors):
                return Cause("scale-shared", "All the blocks of a tensor get the scale of one of them.")
            shared = number(failing[0].scales[failing[0].judged][0])
            return unclassified(f"Every block of a tensor gets the scale {shared}, which none of them calls for")
        if cause := self._missed_window():
            return cause
        if self.scheme.family == "mx" and all(
            not (c.reference().scales & ~c.q.scales)[c.judged].any() for c in failing
        ):
            return Cause("e8m0-decode", "Scale bytes have stray bits set, as when they are packed without a mask.")
        richest = max((call.whole or call for call in failing), key=lambda call: call.scales.size)
        right = values_of(richest.reference().scales, self.scheme.scale_format)
        start, slack = "Block scales are in the wrong places", 2 * richest.scale_slack
        # A byte that is worked out wrongly is bound to be some other block's too.
        in_any_order = self.scheme.scale_format is None or not self._codes_follow()
        return misplaced_scales(start, richest.scales, right, slack, in_any_order=in_any_order)

    def _missed_window(self) -> Cause | None:
        # A piece of a tensor with one scale does not hold its own maximum.
        calls = [replace(call.whole or call) if self.scheme.block[0] is None else call for call in self.calls]
        missed = [_too_large(call) & call.spread(call.judged) for call in calls]

        def fits(amax_of: Callable[[np.ndarray], np.ndarray]) -> bool:
            """Nothing is predicted for a block of which the window leaves nothing, so those must be few."""
            predicted = []
            for call in calls:
                ideal = call.ideal_for(values_of(amax_of(call.x.astype(np.float32))))
                if (wrong_scales(call, ideal) & call.judged & (ideal > 0)).any():
                    return False
                predicted.append((ideal > 0)[wrong_scales(call, call.ideal_scales) & call.judged])
            return bool(np.concatenate(predicted).mean() > 0.5)

        what = "Block scales follow"
        return first_fit([*amax_windows(self.scheme, missed, what), *larger_blocks(self.scheme, what)], fits)


def _held(clamp: np.ufunc, limit: float, call: Quantization) -> np.ndarray:
    return clamp(call.ideal_scales, limit)


def _too_large(call: Quantization) -> np.ndarray:
    """The elements that no lawful rule would leave under their stored scale."""
    scheme = call.scheme
    if scheme.family == "mx":
        return np.abs(call.x.astype(np.float32)) >= call.spread(call.scales * 2.0 ** (scheme.element.max_exponent + 1))
    reach = call.scales * (1 + 2 * call.scale_slack)
    if scheme.family == "nvfp4":
        reach = np.append(midpoints(E4M3FN), [np.inf] * 130).take(call.q.scales) * (1 + call.scale_slack)
    sizes = np.minimum(np.abs(call.x.astype(np.float32)), call.recipe.bound or np.inf)
    return sizes > call.spread(reach * call.multiplier * call.recipe.element_max)
