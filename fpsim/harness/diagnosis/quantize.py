"""Findings for quantize: sorts the violations by cause, and gives each cause its smallest example."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fpsim.harness.backend import BackendError, Unsupported
from fpsim.harness.check import Check
from fpsim.harness.diagnosis.causes import Cause, corroborated, quietly, ragged_cause, unclassified, wrapped_offset
from fpsim.harness.diagnosis.elements import dialect_cause, element_cause, nibble_cause, other_format
from fpsim.harness.diagnosis.examples import quantize_finding
from fpsim.harness.diagnosis.scales import block_scale_cause, global_scale_cause
from fpsim.harness.faults import Fault
from fpsim.harness.fitting import padded, whole_blocks
from fpsim.harness.laws import pointwise
from fpsim.harness.laws.relations import unequal
from fpsim.harness.laws.sample import Sample, Violation, dialects_of
from fpsim.harness.quantizing import Quantizer, read_result
from fpsim.harness.results import Finding

Judge = Callable[[Sample], list[Violation]]

# After one of these, nothing is where the other laws look for it.
_SCRAMBLING = ("nibble-order", "scale-index", "scale-shared", "unwritten", "wrong-format", "unclassified")


@np.errstate(all="ignore")
def findings(
    check: Check, quantize: Quantizer, samples: list[Sample], violations: list[Violation], judge: Judge
) -> list[Finding]:
    return [
        quantize_finding(cause, group, quantize, judge)
        for cause, group in _causes(check, quantize, samples, violations, judge)
    ]


def _causes(
    check: Check, quantize: Quantizer, samples: list[Sample], violations: list[Violation], judge: Judge
) -> Iterator[tuple[Cause, list[Violation]]]:
    def by_law(*laws: str) -> list[Violation]:
        return [violation for violation in violations if violation.law in laws]

    padding = by_law("padding")
    if offsets := by_law("offsets"):
        yield (
            Cause("index-overflow", "Rows past element 2^31 differ from the same rows alone: an offset overflows."),
            offsets,
        )
    rest = [violation for violation in violations if violation.law not in ("padding", "offsets")]
    if impure := by_law("purity") or _depends_on_history(quantize, rest):
        yield Cause("state", f"{impure[0].detail}."), impure + rest
        return
    if views := by_law("strides"):
        yield (
            Cause("stride", f"A {views[0].detail} view gives other results than its copy: its strides are ignored."),
            views,
        )
    core = [violation for violation in rest if violation.law != "strides" and _in_core(violation)]
    edge = [violation for violation in rest if violation.law != "strides" and not _in_core(violation)]
    apart: dict[tuple[str, bool], tuple[Cause, list[Violation]]] = {}
    for violation in edge:
        cause, sample = _edge_cause(violation), violation.sample
        # Guarding against a scale of zero does not mend one that is merely tiny.
        tiny = cause.fault == "zero-amax" and bool((sample.unit[violation.wrong] > 0).all())
        apart.setdefault((cause.fault, tiny), (cause, []))[1].append(violation)
    if other := _misread_codes(edge):
        yield other, edge + core
        return
    if core:
        # Read under the closest dialect, and with the calls that the relations made.
        seen = list({id(s): s for s in [*(v.sample for v in core), *samples]}.values())
        seen = [replace(s, q=replace(s.q, recipe=quantize.recipe)) for s in seen if s.judged.any()]
        cause = _collapse_first(_core_cause(quantize, seen, core, judge), core)
        cause = corroborated(check, cause, lambda fault: _reproduces(fault, seen))
        for kind, (_, group) in list(apart.items()):
            if cause.fault in _SCRAMBLING or not any(map(_stands_alone, group)):
                core += apart.pop(kind)[1]
        if cause.fault in ("nibble-order", "scale-index"):  # which also put data where padding is due
            core, padding = core + padding, []
        yield cause, core
    yield from apart.values()
    if padding:
        yield Cause("padding", f"{padding[0].detail}, and a matmul may read it."), padding


def _misread_codes(edge: list[Violation]) -> Cause | None:
    """Codes of another format can spell NaN in every block, which leaves no block for the other laws."""
    samples = [replace(v.sample) for v in edge if v.law == "finite" and (v.sample.domain & (v.sample.a > 0)).any()]
    for sample in samples:
        sample.judged = sample.domain & (sample.a > 0)
    return other_format(samples) if samples else None


def _depends_on_history(quantize: Quantizer, violations: list[Violation]) -> list[Violation]:
    """A failure that a freshly started backend does not repeat."""
    backend = quantize.backend
    plain = [v for v in violations if v.law in (*pointwise.LAWS, "dialect") and "swizzled" not in v.sample.case]
    if not plain or not backend.restart():
        return []
    sample = plain[0].sample
    with suppress(Unsupported, BackendError):
        fresh = quantize(sample.x, sample.given)
        # A kernel that leaves a ragged tail unwritten returns whatever was in memory, which is another fault.
        aligned = whole_blocks(sample.scheme, sample.x.shape)[-1:] == sample.x.shape[-1:]
        if aligned and (wrong := unequal(sample, fresh.q)).any():
            detail = "The result depends on earlier calls: a fresh process gives other bits for the same input"
            return [Violation("purity", sample, wrong, fresh.q, detail)]
    backend.fruitless_restarts += 1
    return []


def _in_core(violation: Violation) -> bool:
    return violation.law not in ("finite", "nan-kept") and bool(
        (violation.wrong & violation.sample.spread(violation.sample.judged)).any()
        or (
            violation.law == "dialect"
            and (violation.wrong & violation.sample.spread(violation.sample.domain & violation.sample.intact)).any()
        )
    )


def _stands_alone(violation: Violation) -> bool:
    """Whether an edge failure is a bug of its own, whatever else is wrong with the quantizer."""
    sample = violation.sample
    if violation.law == "nan-kept":
        return not np.isnan(sample.y).any()
    return violation.law == "finite" and sample.A == 0


def _edge_cause(violation: Violation) -> Cause:
    sample, wrong = violation.sample, violation.wrong
    if not sample.finite_input:
        if violation.law == "nan-kept":
            return Cause("special-value", "NaN is lost: it comes out as a number, so a maximum or a clamp ignores it.")
        return Cause("special-value", "A block that holds NaN or infinity does not get zero codes and a NaN scale.")
    a = sample.spread(sample.a)[wrong].max()
    small = a < 2.0**-12 or (sample.scheme.family == "nvfp4" and a < 6 * 2.0**-9 * np.min(sample.due_g))
    if violation.law == "no-collapse" or (violation.law == "nearest-codes" and not sample.y.any()):
        return Cause(
            "zero-collapse",
            f"A {sample.x.dtype} block with amax {a:.3g} becomes zero, although its scale can be stored.",
        )
    if violation.law == "nearest-codes":
        return Cause(
            "e8m0-decode", "Under scale byte 0, elements are divided by another scale than the 2^-127 it stands for."
        )
    if violation.law == "dialect":
        return Cause(
            "zero-amax" if small else "overflow", f"A block with amax {a:.3g} does not get the bits of {sample.recipe}."
        )
    if a == 0:
        what = "tensor" if sample.A == 0 else "block"
        return Cause(
            "zero-amax",
            f"An all-zero {what} comes out as {'NaN' if np.isnan(sample.y).any() else 'non-zero'}: "
            "its amax of zero is divided by.",
        )
    scaled = np.abs(sample.wide / sample.unit)[wrong]
    if (
        np.isfinite(sample.unit[wrong]).all()
        and (scaled < 2.0**sample.scheme.element.min_exponent).all()
        and np.signbit(sample.wide[wrong]).all()
    ):
        return Cause(
            "special-value",
            "NaN is created: a negative value that rounds to zero keeps its sign, which is NaN in fnuz.",
        )
    # Scales make size irrelevant to a missing clamp, so it shows on small blocks too.
    too_large = sample.domain & np.isnan(sample.s) & (sample.t > 448) & (sample.t < np.inf)
    unclamped_scales = sample.scheme.family == "nvfp4" and sample.spread(too_large)[wrong].all()
    unclamped = unclamped_scales or ((scaled > sample.Q) & (scaled < 2 * sample.Q)).all()
    if not unclamped and (small or (sample.wide[wrong] == 0).all()):
        return Cause(
            "zero-amax",
            f"A block with amax {a:.3g} gives NaN, or turns zeros into numbers: its scale underflows "
            "or its reciprocal overflows.",
        )
    part = "elements" if np.isfinite(sample.unit[wrong]).all() else "scales"
    return Cause(
        "overflow", f"Finite input with amax {a:.3g} gives non-finite {part}: they overflow where they should saturate."
    )


def _core_cause(quantize: Quantizer, samples: list[Sample], core: list[Violation], judge: Judge) -> Cause:
    if cause := _by_shape(quantize, core, judge):
        return cause
    # Extreme magnitudes overflow in ways of their own, so they are evidence only when nothing else fails.
    moderate = [s for s in samples if 2.0**-16 < s.A < 2.0**20 and s.due_g.ndim == 0]
    extreme_only = not any(pointwise.violations(s) for s in moderate)
    evidence = samples if extreme_only else moderate
    laws = {v.law for s in evidence for v in pointwise.violations(s) if _in_core(v)}
    if "global-scale" in laws:
        return global_scale_cause(evidence)
    if "block-scale" in laws:
        return block_scale_cause(evidence)
    if "nearest-codes" in laws:
        return nibble_cause(evidence) or element_cause(evidence)
    first = {violation.law: violation for violation in reversed(core)}
    if "ties" in first:
        rule = first["ties"].detail
        return Cause(
            "rounding", f"Elements on a midpoint go {rule or 'by no single rule'}, where ties to even are due."
        )
    if "dialect" in first:
        return dialect_cause(samples)
    if "no-collapse" in first:
        return Cause("zero-collapse", "Blocks become zero although their scales can be stored.")
    if "independence" in first:
        return Cause("scale-index", "A block's result changes with the contents of other blocks.")
    if "power-of-two" in first and samples[0].scheme.family == "mx":
        return Cause("e8m0-rule", "The scale exponent does not follow one rule at every magnitude.")
    if "sign" in first:
        return Cause("rounding", "Negating the input does not negate the result: rounding is biased by the sign.")
    return unclassified(f"The {core[0].law} law is broken")


def _collapse_first(cause: Cause, core: list[Violation]) -> Cause:
    """A narrow type on the way costs low bits on most tensors and everything on small ones, which matters more."""
    lost = [v.sample.spread(v.sample.a)[v.wrong].max() for v in core if v.law == "no-collapse"]
    lost = [a for a in lost if a < 2.0**16]  # a narrow type may lose huge blocks too, but not those in between
    if lost and cause.fault in ("unclassified", "double-rounding", "operation-order") and max(lost) < 2.0**-8:
        return Cause(
            "zero-collapse",
            f"Blocks with an amax of {max(lost):.3g} or less become zero, where the reference keeps them.",
        )
    return cause


def _by_shape(quantize: Quantizer, core: list[Violation], judge: Judge) -> Cause | None:
    """Faults that show only on some kinds of tensor."""
    failing, scheme = [violation.sample for violation in core], quantize.scheme
    if all(s.due_g.ndim for s in failing):
        return Cause("scale-shared", "Experts do not each get their own global scale: one is used for them all.")
    if all("swizzled" in s.case for s in failing):
        return Cause("scale-index", "Row-major scales are right, and swizzled ones are in the wrong places.")
    if cause := wrapped_offset([violation.wrong for violation in core if violation.law == core[0].law]):
        return cause
    if all(whole_blocks(scheme, s.x.shape) != s.x.shape for s in failing):
        with suppress(Unsupported, BackendError):
            grown = (quantize(padded(s.x, whole_blocks(scheme, s.x.shape)), s.given) for s in failing[:8])
            if core[0].law in (*pointwise.LAWS, "dialect") and not any(_in_core(v) for s in grown for v in judge(s)):
                return ragged_cause(scheme, failing[0].x.shape, core[0].wrong)
    return None


def _reproduces(fault: Fault, samples: list[Sample]) -> bool:
    """On top of some dialect, on the first failing samples and a few that pass."""
    chosen = [s for s in samples if s.x.size < 1 << 12]
    recipe = samples[0].recipe

    def alike(name: str, sample: Sample) -> bool:
        theirs = fault.make(name).quantize(sample.x, name, global_scale=sample.given)
        return not (unequal(sample, read_result(theirs, recipe, sample.x.shape)) & sample.spread(sample.domain)).any()

    if not chosen or chosen[0] is not samples[0]:
        return False
    names = [r.name for r in dialects_of(recipe.scheme, recipe.global_divides)]
    return any(quietly(lambda: all(alike(name, s) for s in chosen[:8] + chosen[-8:])) for name in names)  # noqa: B023
