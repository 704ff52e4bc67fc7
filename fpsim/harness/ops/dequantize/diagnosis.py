"""Why a dequantizer is wrong. Its inputs are known factor by factor, so the ratio of got to right names the factor."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fpsim.blocks import block_amax, padded, whole_blocks
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.calls import Rerun, Violation
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.exhibits import listed, number
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.severity import LEAST_ORDINARY
from fpsim.harness.hypotheses import Hypothesis, first_fit, patterns
from fpsim.harness.hypotheses.decoding import decoding_causes
from fpsim.harness.hypotheses.formats import other_formats
from fpsim.harness.hypotheses.orders import misplaced_scales, nibble_orders
from fpsim.harness.hypotheses.patterns import LOW_BITS, is_power_of_two
from fpsim.harness.hypotheses.powers import wrong_powers
from fpsim.harness.ops.dequantize.call import Dequantization
from fpsim.harness.ops.quantize.call import LEAST_NORMAL_SCALE, PIECE_ELEMENTS
from fpsim.records import Scheme
from fpsim.records.formats import E4M3FN

Pick = Callable[[Dequantization], np.ndarray]

# Beyond these global scales, a narrow type fails in ways of its own.
LEAST_MODERATE, LARGEST_MODERATE = 2.0**-16, 2.0**16
# The scale that float32 results imply is known this well.
IMPLIED_SLACK = 2.0**-18
RETRIED_CALLS = 4
_NARROW = "as when the scales are combined in a narrow type"
_SHARED_BY_ROWS = Cause("scale-shared", "Rows are right under equal global scales, and do not each get their own.")


def product_cause(
    calls: list[Dequantization],
    failures: list[Violation[Dequantization]],
    rerun: Rerun[Dequantization] | None,
    among: Pick = lambda call: call.judged,
) -> Cause:
    """`among` marks the elements that are evidence."""
    failing = [failure.call for failure in failures]
    if rerun and (cause := _by_shape(calls, failures, rerun)):
        return cause
    if not any(call.out.any() for call in calls):
        return Cause("unwritten", "Every value is zero, as if the output were never written.")
    small = [call for call in calls if call.size <= PIECE_ELEMENTS]
    if not any(call in small for call in failing):
        small = [next(piece for piece, _ in call.pieces() if piece.wrong.any()) for call in failing[:RETRIED_CALLS]]
    pure = [call for call in small if _shows_faults_purely(call)]
    values = _Values(pure if any((call.wrong & among(call)).any() for call in pure) else small, among)
    guesses = (
        values.by_formula,
        lambda: _vanished(small, values),
        values.by_scale_code,
        values.by_ratio,
        values.by_element_code,
    )
    cause = next(filter(None, (guess() for guess in (*guesses, values.by_magnitude, values.by_block))), None)
    return cause or unclassified("Values are wrong")


def _shows_faults_purely(call: Dequantization) -> bool:
    """An even width, and ordinary scales."""
    moderate = ((call.multiplier > LEAST_MODERATE) & (call.multiplier < LARGEST_MODERATE)).all()
    by_expert = call.multiplier.ndim and not call.scheme.global_per_row
    return bool(moderate) and not by_expert and call.q.shape[-1] % 2 == 0 and bool(np.isfinite(call.scales).all())


def _by_shape(
    calls: list[Dequantization], failures: list[Violation[Dequantization]], rerun: Rerun[Dequantization]
) -> Cause | None:
    failing, scheme = [failure.call for failure in failures], failures[0].call.scheme
    if all(call.multiplier.ndim for call in failing):
        with suppress(*NO_ANSWER):
            q = failing[0].q
            if not rerun(failing[0].but(q=replace(q, global_scale=patterns.levelled(q.global_scale)))).wrong.any():
                return _SHARED_BY_ROWS if scheme.global_per_row else patterns.SHARED_BY_EXPERTS
    if all(whole_blocks(scheme, call.q.shape) != call.q.shape for call in failing):
        grown = (
            call.but(q=replace(call.q, codes=padded(call.q.codes, whole_blocks(scheme, call.q.shape))))
            for call in failing
        )
        with suppress(*NO_ANSWER):
            if not any(rerun(case).wrong.any() for case, _ in zip(grown, range(RETRIED_CALLS), strict=False)):
                return patterns.ragged_cause(scheme, failures[0].wrong)
    right = (call.size for call in calls if call not in failing)
    return patterns.wrapped_offset([failure.wrong for failure in failures], right)


def _formulas(scheme: Scheme) -> Iterator[Hypothesis]:
    if scheme.two_level:
        yield from wrong_powers(
            "global scale", "the product", lambda power, c: c.elements * c.scales * c.multiplier**power
        )
    yield from wrong_powers("block scale", "the product", lambda power, c: c.elements * c.scales**power * c.multiplier)
    if scheme.two_level:
        both = "product of the two scales"
        yield from wrong_powers(both, "the result", lambda power, c: c.elements * (c.scales * c.multiplier) ** power)
    if scheme.element.bits == 4:
        yield from nibble_orders(lambda rearrange, c: rearrange(c.elements) * c.scales * c.multiplier)


def _other_formats(scheme: Scheme) -> Iterator[Hypothesis]:
    yield from other_formats(
        scheme.element, "Elements are read", lambda fmt, c: values_of(c.q.codes, fmt) * c.scales * c.multiplier
    )
    if scheme.scale_format:
        yield from other_formats(
            scheme.scale_format,
            "Block scales are read",
            lambda fmt, c: c.elements * c.spread(values_of(c.q.scales, fmt)) * c.multiplier,
        )


def _vanished(calls: list[Dequantization], values: "_Values") -> Cause | None:
    lost = [
        c
        for c in calls
        if c.wrong.any() and not c.out.any() and not c.multiplier.ndim and c.multiplier < LEAST_MODERATE
    ]
    if lost and np.mean(np.abs(np.log2(values.got / values.exact))[values.wrong] <= 1) > 0.5:
        return Cause(
            "zero-collapse", f"Under a global scale of {lost[0].multiplier:.3g} every value is zero, {_NARROW}."
        )
    return None


class _Values:
    """The judged elements of many calls."""

    def __init__(self, calls: list[Dequantization], among: Pick) -> None:
        self.calls, self.scheme, self.among = calls, calls[0].scheme, among
        self.got, self.exact = self.pooled(lambda call: call.got), self.pooled(lambda call: call.exact)
        self.wrong, self.scales = self.pooled(lambda call: call.wrong), self.pooled(lambda call: call.scales)

    def pooled(self, pick: Pick) -> np.ndarray:
        return np.concatenate([np.broadcast_to(pick(call), call.q.shape)[self.among(call)] for call in self.calls])

    def fits(self, formula: Pick) -> bool:
        """A formula that gives no value for most elements, or the right one for the wrong ones, explains nothing."""
        explained = 0
        for call in self.calls:
            predicted = np.broadcast_to(formula(call), call.q.shape)
            usable = np.isfinite(predicted) & np.isfinite(call.exact)
            if (call.misses(predicted) & usable).any() or 2 * usable.sum() < np.isfinite(call.exact).sum():
                return False
            explained += (call.wrong & usable).sum()
        return 2 * explained > self.wrong.sum()

    def by_formula(self) -> Cause | None:
        many_wrong = self.wrong.mean() > 0.5
        return first_fit([*_formulas(self.scheme), *(_other_formats(self.scheme) if many_wrong else ())], self.fits)

    def by_scale_code(self) -> Cause | None:
        """Only certain scale values go wrong."""
        scales, wrong, family = self.scales[self.wrong], self.wrong, self.scheme.family
        if family == "mx":
            codes = self.pooled(lambda call: call.spread(call.q.scales))
            bad = np.unique(codes[wrong])
            telling = np.isin(codes, bad) & (self.exact != 0) & np.isfinite(self.exact)
            if ((bad == 0) | (bad >= 128)).all() and wrong[telling].all():
                return Cause("e8m0-decode", f"Scale bytes {listed(map(str, bad))} are decoded wrongly.")
        if np.isnan(scales).all():
            return Cause("special-value", "NaN is lost: a NaN block scale is read as a number.")
        if family == "nvfp4" and not (scales >= LEAST_NORMAL_SCALE).any():
            subnormals = "Block scales below 2^-6, E4M3's subnormals, are"
            if not self.got[wrong & (self.scales > 0)].any():
                return Cause("zero-collapse", f"{subnormals} read as zero, so those blocks vanish.")
            return Cause("subnormal", f"{subnormals} decoded wrongly.")
        if family == "nvfp4" and not (scales < 2.0**E4M3FN.max_exponent).any():
            return Cause("overflow", "Block scales in E4M3's top binade are decoded wrongly.")
        return None

    def by_ratio(self) -> Cause | None:
        ratios = self.got / self.exact
        ratio = patterns.constant_ratio(ratios, LOW_BITS)
        if ratio and np.mean(np.abs(ratios / ratio - 1)[self.wrong & np.isfinite(ratios)] <= LOW_BITS) > patterns.MOST:
            if ratio in (0.5, 2) or (self.scheme.family == "mx" and is_power_of_two(ratio)):
                sentence = f"Values are {number(ratio)} times what they should be, as under the wrong exponent bias."
                return Cause("e8m0-decode" if self.scheme.family == "mx" else "wrong-format", sentence)
            return Cause("scale-misapplied", f"Values are {ratio:.6g} times what they should be.", "block-scale")
        if not (np.abs(ratios - 1)[self.wrong] <= LOW_BITS).all():
            return None
        failing = [call for call in self.calls if (call.wrong & self.among(call)).any()]
        if all(call.out.dtype != np.float32 for call in failing):
            if (np.abs(self.got) < np.abs(self.exact))[self.wrong].all():
                return Cause("rounding", "The product is cut toward zero in the output dtype, not rounded to nearest.")
        elif self.scheme.family == "fp8" and _implied_scales(failing[0]) is not None:
            sentence = (
                "The scale loses its low bits before it is applied, so it is not the one the codes were made with."
            )
            return Cause("unrounded-scale", sentence)
        return Cause("operation-order", "Values are off in their low bits, as when a step is taken in a narrow type.")

    def by_element_code(self) -> Cause | None:
        """Each code that goes wrong anywhere is given the same value everywhere."""
        usable = np.isfinite(self.scales) & (self.scales != 0)
        codes, wrong = self.pooled(lambda call: call.q.codes)[usable], self.wrong[usable]
        implied = (self.got / self.pooled(lambda call: call.scales * call.multiplier))[usable]
        for code in np.unique(codes[wrong]):
            values = implied[codes == code]
            if not np.allclose(values, values[0], rtol=2 * LOW_BITS, atol=0, equal_nan=True):
                return None
        causes = decoding_causes(self.scheme.element, codes, values_of(implied.astype(np.float32)), wrong)
        return next(causes)[0] if wrong.any() else None

    def by_magnitude(self) -> Cause | None:
        sizes, wrong = np.abs(self.exact), self.wrong & np.isfinite(self.exact)
        vanished, live = wrong & (self.got == 0), (sizes > 0) & np.isfinite(sizes)
        units = self.pooled(lambda call: np.abs(call.scales * call.multiplier))

        def by_size(lost: np.ndarray) -> bool:
            return any(patterns.goes_by_size(size[live], lost[live], wrong[live]) for size in (sizes, units))

        if by_size(vanished) and units[vanished].max() < LEAST_ORDINARY:
            return Cause("zero-collapse", f"Values of up to {sizes[vanished].max():.3g} become zero, {_NARROW}.")
        if vanished[wrong].all() and wrong.any():
            return Cause("unwritten", "Some values are zero whatever their size, as if they were never written.")
        if by_size(wrong) and not np.isfinite(self.got[wrong]).any() and sizes[wrong].min() > 1:
            return Cause("overflow", f"Values from {sizes[wrong].min():.3g} up become infinite or NaN, {_NARROW}.")
        return None

    def by_block(self) -> Cause | None:
        """Elements are right, and each block is scaled by something other than its scale."""
        failing = (call for call in self.calls if call.wrong.any())
        call = max(failing, key=lambda call: (call.out.dtype == np.float32, call.q.scales.size))
        right = values_of(call.q.scales, self.scheme.scale_format)
        if (implied := _implied_scales(call)) is None:
            return _shuffled_elements(call)
        if right.size > 1 and np.ptp(implied) <= IMPLIED_SLACK * implied.max():
            if np.isclose(right, implied.max(), rtol=IMPLIED_SLACK, atol=0).any():
                return Cause("scale-shared", "All the blocks of a tensor are given the scale of one of them.")
            return unclassified(f"Every block is scaled by {number(implied.max())}, which is none of the stored scales")
        if cause := misplaced_scales("Block scales are read from the wrong places", implied, right, IMPLIED_SLACK):
            return cause
        if (np.abs(np.log2(implied / right)) <= 1).all() and _has_fewer_bits(implied, right):
            sentence = "Each scale is rounded to fewer bits than it had when the codes were made."
            return Cause("unrounded-scale", sentence)
        return None


def _implied_scales(call: Dequantization) -> np.ndarray | None:
    """The scale that each block was given, if each was given one."""
    implied = call.got / (call.elements * call.multiplier)
    known = np.isfinite(implied) & call.judged
    scales = values_of(block_amax(np.where(known, implied, 0).astype(np.float32), call.scheme))
    return scales if np.allclose(implied[known], call.spread(scales)[known], rtol=IMPLIED_SLACK, atol=0) else None


def _has_fewer_bits(implied: np.ndarray, right: np.ndarray) -> bool:
    return (
        np.unique(np.frexp(implied)[0].round(3)).size < np.unique(np.frexp(right)[0].round(3)).size or right.size == 1
    )


def _shuffled_elements(call: Dequantization) -> Cause | None:
    width = call.q.shape[-1] // 32 * 32
    got, right = (
        np.sort(a[..., :width].reshape(-1, 32)) for a in (call.got / (call.scales * call.multiplier), call.elements)
    )
    if call.scheme.element.bits == 4 and call.wrong[..., :width].any() and np.allclose(got, right, rtol=2 * LOW_BITS):
        return Cause(
            "nibble-order", "Each block has the right values in another order: bytes are not read as adjacent pairs."
        )
    return None
