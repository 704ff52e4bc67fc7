"""Shrinking a failure to a block that a person can read."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from fpsim.harness.backend import BackendError, Unsupported
from fpsim.harness.compare import locate, shown
from fpsim.harness.diagnosis.causes import Cause
from fpsim.harness.laws.sample import Sample, Violation
from fpsim.harness.quantizing import Quantizer
from fpsim.harness.results import Exhibit, Finding
from fpsim.records import Quantized, Scheme

SHOWN_ELEMENTS = 128
# These depend on the shape or on other calls, so a smaller input would show something else.
_NOT_SHRUNK = ("ragged", "state", "stride", "padding", "index-overflow", "scale-shared", "scale-index")


def block_at(scheme: Scheme, wrong: np.ndarray) -> tuple[tuple, tuple]:
    """The index of the first wrong element's row of its block, and that of the block's scale."""
    *leading, column = (int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape))
    width = scheme.block[1] or SHOWN_ELEMENTS
    elements = (*leading, slice(column // width * width, (column // width + 1) * width))
    if scheme.per_tensor:
        return elements, ()
    if scheme.tiled:
        leading[-1] //= scheme.block[0] or 1
    return elements, (*leading, column // width if scheme.block[1] else 0)


def block_exhibit(q: Quantized, elements: tuple, scale: tuple) -> Exhibit:
    scheme = q.recipe.scheme
    exhibit = {"codes": shown(q.codes[elements], scheme.element), "scale": shown(q.scales[scale], scheme.scale_format)}
    return exhibit if q.global_scale is None else exhibit | {"global_scale": shown(q.global_scale)}


def _simpler(violation: Violation) -> Iterator[np.ndarray]:
    """Inputs that may fail in the same way, the simplest first."""
    sample = violation.sample
    elements, _ = block_at(sample.scheme, violation.wrong)
    block = sample.x[elements][None]
    culprit = sample.x.flat[violation.wrong.argmax()]
    top = block.flat[np.abs(sample.wide[elements]).argmax()]
    pair = np.zeros_like(block)
    pair.flat[:2] = [top, culprit]
    yield np.full_like(block, 0.75)
    yield np.full_like(block, top)
    yield pair
    yield block
    if sample.scheme.two_level:  # the tensor's amax sets the global scale, so it may have to stay
        anchor = np.full_like(block, sample.A)
        yield from (np.concatenate([anchor, part], axis=1) for part in (pair, block))


def _smallest(violation: Violation, quantize: Quantizer, judge: Callable[[Sample], list[Violation]]) -> Violation:
    sample = violation.sample
    if violation.law == "ties" or sample.due_g.ndim:
        return violation
    with suppress(Unsupported, BackendError):
        for x in _simpler(violation):
            trial = quantize(x, None if quantize.needs_scale and "given" not in sample.case else sample.given)
            trial.extended = sample.extended
            for again in judge(trial):
                if again.law == violation.law:
                    return again
    return violation


def quantize_finding(
    cause: Cause, violations: list[Violation], quantize: Quantizer, judge: Callable[[Sample], list[Violation]]
) -> Finding:
    def telling(violation: Violation) -> tuple:
        """A fixed case before a random one, and for a collapse or a zero amax the plainest sign of it."""
        plain = {"zero-collapse": violation.law == "no-collapse", "zero-amax": violation.sample.A == 0}
        return not plain.get(cause.fault, True), violation.sample.case.endswith("law-search")

    first = violations[0] if cause.fault == "state" else min(violations, key=telling)
    example = first if cause.fault in _NOT_SHRUNK else _smallest(first, quantize, judge)
    sample = example.sample
    elements, scale = block_at(sample.scheme, example.wrong)
    given: Exhibit = {"x": shown(sample.x[elements])}
    if sample.x[elements].size != sample.x.size:
        place = ", ".join(f"{i.start}:{i.stop}" if isinstance(i, slice) else str(i) for i in elements)
        given["part"] = f"[{place}] of a {list(sample.x.shape)} tensor with amax {sample.A:.9g}"
    if sample.given is not None:
        given["global_scale"] = shown(sample.given)
    expected = example.expected or sample.reference(quantize.recipe)
    got, due = (block_exhibit(q, elements, scale) for q in (sample.q, expected))
    wrong = np.logical_or.reduce([v.wrong for v in violations if v.sample is first.sample])
    cases = [violation.sample.case for violation in violations]
    return Finding(cause.fault, cause.sentence, first.sample.case, given, got, due, cases=cases, **locate(wrong))
