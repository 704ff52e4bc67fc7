"""The laws that relate several calls. Each takes a quantizer and a sample that it made."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from fpsim.codec import encode
from fpsim.golden.tensors import arrange, exact_ties
from fpsim.harness.backend import BackendError, Unsupported, View
from fpsim.harness.compare import differing, values_of
from fpsim.harness.laws.pointwise import violations
from fpsim.harness.laws.sample import SPAN, Sample, Violation
from fpsim.records import Quantized, Scheme


class Quantize(Protocol):
    def __call__(self, x: np.ndarray, given: np.ndarray | None = None, *, view: str | None = None) -> Sample: ...


def _changed(one: Sample, other: Sample, blocks: np.ndarray, *, sign: int = 1, gain: float = 1) -> np.ndarray:
    """Where `other` is not `one` with elements times `sign` and scales times `gain`. Zeros have no sign here."""
    blocks = blocks & one.judged & other.judged
    elements = (other.elements != sign * one.elements) & one.spread(one.s != 0)
    return np.asarray((elements | one.spread(other.s != gain * one.s)) & one.spread(blocks))


def ties(quantize: Quantize, scheme: Scheme, given: np.ndarray | None = None) -> Iterator[Violation]:
    """With scales that are powers of two, a multiplier that sends both neighbours the right way is exact."""
    planted = exact_ties(scheme, np.dtype(np.float32))
    if scheme.two_level:  # a block that makes the automatic global scale 1
        planted = np.concatenate([planted, np.full_like(planted[:, :1], SPAN)], axis=1)
    under, at, over = (quantize(arrange(scheme, x), given) for x in planted)

    def misses(sample: Sample, rounding: str, inward: bool = False) -> np.ndarray:
        exact = sample.wide / sample.unit
        due = encode(np.nextafter(exact, 0) if inward else exact, scheme.element, rounding=rounding)
        return sample.elements != values_of(due, scheme.element)

    for sample in (under, at, over):
        if found := violations(sample):
            yield from found
            return
    if not all((np.frexp(s.unit)[0] == 0.5)[s.wide != SPAN].all() for s in (under, at, over)):
        return
    if misses(under, "nearest-even").any() or misses(over, "nearest-even").any():
        return
    wrong = misses(at, "nearest-even")
    rule = "toward zero" if not misses(at, "nearest-away", inward=True).any() else ""
    rule = "away from zero" if not misses(at, "nearest-away").any() else rule
    if wrong.any() and not (rule and scheme.family == "mx"):
        yield Violation("ties", at, wrong, detail=rule)


def power_of_two(quantize: Quantize, sample: Sample, octaves: int = 5) -> Iterator[Violation]:
    gain, scheme = 2.0**octaves, sample.scheme
    with np.errstate(over="ignore"):
        x = (sample.wide * gain).astype(sample.x.dtype)
    least_normal = 2.0**-14 if x.dtype == np.float16 else 2.0**-126
    subnormal = (sample.wide != 0) & (np.abs(sample.wide) * min(gain, 1) < least_normal)
    if (values_of(x) != sample.wide * gain).any():
        return
    step = np.float32(1 / gain if sample.recipe.global_divides else gain)
    moved = quantize(x, None if sample.given is None else np.asarray(sample.given * step))
    blocks = ~sample.any_in_block(subnormal)
    if scheme.family == "mx":
        # A float32 log2 blurs each rule's threshold, by more at larger exponents.
        element, significand = scheme.element, 2 * np.frexp(sample.a)[0]
        for threshold in (1, 2, 1.75, element.max / 2.0**element.max_exponent, 2 - 2.0 ** -(element.mantissa_bits + 1)):
            blocks &= np.abs(significand / threshold - 1) > 2.0**-17
    elif scheme.family == "nvfp4" and not scheme.two_level:
        blocks &= (np.minimum(sample.t, moved.t) >= 2.0**-6) & (np.maximum(sample.t, moved.t) <= 448)
    wrong = _changed(sample, moved, blocks, gain=1 if scheme.two_level else gain)
    if scheme.two_level and (moved.g != sample.g * gain).any():
        wrong = sample.spread(blocks & sample.judged & moved.judged)
    yield from violations(moved)
    if wrong.any():
        yield Violation("power-of-two", moved, wrong, detail=f"2^{octaves}")


def sign(quantize: Quantize, sample: Sample) -> Iterator[Violation]:
    negated = quantize(-sample.x, sample.given)
    wrong = _changed(sample, negated, sample.judged, sign=-1) | sample.spread(sample.judged & (sample.g != negated.g))
    yield from violations(negated)
    if wrong.any():
        yield Violation("sign", negated, wrong)


def independence(quantize: Quantize, sample: Sample) -> Iterator[Violation]:
    kept = (np.arange(sample.a.size).reshape(sample.a.shape) % 3 == 0) | (sample.a == sample.A)
    if kept.all():
        return
    other = quantize(
        np.where(sample.spread(kept), sample.wide, sample.wide * -0.375).astype(sample.x.dtype), sample.given
    )
    yield from violations(other)
    if (wrong := _changed(sample, other, kept)).any():
        yield Violation("independence", other, wrong)


def nan_anywhere(quantize: Quantize, sample: Sample, place: int = -1) -> Iterator[Violation]:
    x = sample.x.copy()
    x.flat[place % x.size] = np.nan
    yield from violations(quantize(x, sample.given))


def strides(quantize: Quantize, sample: Sample, kinds: tuple[str, ...] = View.KINDS) -> Iterator[Violation]:
    for kind in kinds:
        try:
            viewed = quantize(sample.x, sample.given, view=kind)
        except Unsupported:
            continue
        except BackendError as error:
            if error.refusal:
                continue  # refusing a view is not a wrong answer
            raise
        if (wrong := unequal(viewed, sample.q)).any():
            yield Violation("strides", viewed, wrong, sample.q, kind)


def purity(quantize: Quantize, sample: Sample) -> Iterator[Violation]:
    """Calls A, B, A. The quantizer itself watches for changes to its input."""
    quantize((np.flip(sample.wide) * 0.75).astype(sample.x.dtype), sample.given)
    again = quantize(sample.x, sample.given)
    if (wrong := unequal(again, sample.q)).any():
        yield Violation("purity", again, wrong, sample.q, "The same input gives another result the second time")


def unequal(sample: Sample, earlier: Quantized) -> np.ndarray:
    """Two answers of one backend. An all-zero pair is left to the no-collapse law, which both calls also face."""
    q = sample.q
    blocks = differing(q.scales, earlier.scales, sample.scheme.scale_format, zeros_intended=True)
    if q.global_scale is not None and not np.array_equal(q.global_scale, earlier.global_scale, equal_nan=True):  # type: ignore[arg-type]
        blocks = np.ones_like(blocks)
    return np.asarray(
        differing(q.codes, earlier.codes, sample.scheme.element, zeros_intended=True) | sample.spread(blocks)
    )


RELATIONS: dict[str, Callable[[Quantize, Sample], Iterator[Violation]]] = {
    "power-of-two": power_of_two,
    "sign": sign,
    "independence": independence,
    "nan-kept": nan_anywhere,
    "strides": strides,
    "purity": purity,
}
