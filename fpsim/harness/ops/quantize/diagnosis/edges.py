"""Naming a failure on input outside the core domain, or one that gives NaN."""

from functools import partial

import numpy as np

from fpsim.harness.core.calls import Violation
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.judges import Explained, worst_first
from fpsim.harness.core.severity import LARGEST_ORDINARY, LEAST_ORDINARY, MAJOR
from fpsim.harness.ops.quantize.call import LARGEST_SCALE, LEAST_SCALE, Quantization

Violations = list[Violation[Quantization]]

# The cases across a dtype's range lie this factor apart.
NEARBY = 16
# Below this amax, the reciprocal of a scale overflows float16.
SMALL_FOR_FLOAT16 = 2.0**-5
# Above this, a scale that is not clamped rounds to NaN in E4M3.
SCALE_OVERFLOW = 464
_NUMBERS = "numbers in place of zeros"
ZEROS_BECOME_NAN = Cause("special-value", "NaN is created: elements that are exactly zero come out as NaN.")


def stands_alone(violation: Violation[Quantization]) -> bool:
    """Whether an edge failure is a bug of its own, whatever else is wrong with the quantizer."""
    call = violation.call
    if violation.law == "nan-kept":
        return not any(np.isnan(piece.values).any() for piece in call.pieces())
    return violation.law == "finite" and call.tensor_amax == 0


def edge_causes(violations: Violations) -> list[Explained]:
    kinds: dict[tuple[str, str], Explained] = {}
    for violation in violations:
        cause, kind = _cause_and_kind(violation)
        kinds.setdefault((cause.fault, kind), (cause, []))[1].append(violation)
    for key, (_, others) in list(kinds.items()):
        rivals = (entry for entry in kinds.values() if entry[1] is not others)
        if covering := next((entry for entry in rivals if _accounts_for(entry, key, others)), None):
            covering[1].extend(kinds.pop(key)[1])
    return [_as_shown(cause, group) for cause, group in kinds.values()]


def _accounts_for(explained: Explained, key: tuple[str, str], others: Violations) -> bool:
    """Whether one cause would give the failures of another class and kind too."""
    cause, group = explained
    if key == ("unclassified", "survival"):
        return _same_small_blocks(group, others)
    if cause == ZEROS_BECOME_NAN:
        return key == ("zero-amax", "")
    # NaN at ordinary sizes leaves no reason to blame the size of a tiny or a huge block.
    garbles = cause.fault == "unclassified" and any(v.law == "finite" and v.severity == MAJOR for v in group)
    return garbles and key in (("zero-amax", "tiny"), ("overflow", "")) and all(v.law == "finite" for v in others)


def _as_shown(cause: Cause, group: Violations) -> Explained:
    """The sentence must be true of the violation that the finding will show."""
    group.sort(key=partial(obscurity, cause))
    named = [violation for violation in group if violation.law != "survival"] or group
    shown = _cause_and_kind(worst_first(named)[0])[0]
    return shown if shown.fault == cause.fault else cause, group


def _same_small_blocks(lost: Violations, garbled: Violations) -> bool:
    """Whether blocks are garbled only in a dtype, and at about a size, at which others are lost outright."""

    def sizes(group: Violations) -> list[tuple[np.dtype, float]]:
        return [(violation.call.x.dtype, largest_wrong_block(violation)) for violation in group]

    reach = [(dtype, size) for dtype, size in sizes([v for v in lost if v.severity == MAJOR]) if size < 1]
    return all(
        size < 1 and size <= NEARBY * max((other for kind, other in reach if kind == dtype), default=0)
        for dtype, size in sizes(garbled)
    )


def largest_wrong_block(violation: Violation[Quantization]) -> float:
    call = violation.call
    return float(call.spread(call.block_amax).max(where=violation.wrong, initial=0))


def obscurity(cause: Cause, violation: Violation[Quantization]) -> tuple[bool, bool]:
    """For a collapse or a zero amax the plainest sign of it comes first, and a fixed case before a random one."""
    if violation.law == "survival":
        return True, True
    telling = {"zero-collapse": violation.law == "no-collapse", "zero-amax": violation.call.tensor_amax == 0}
    return not telling.get(cause.fault, True), "random" in violation.call.tags


def _cause_and_kind(violation: Violation[Quantization]) -> tuple[Cause, str]:
    """A guard against a scale of zero does not mend one that is merely tiny, so they are two kinds."""
    call, wrong = next(violation.call.pieces_with(violation.wrong))
    cause = _cause(violation.law, call, wrong)
    if violation.law == "survival":
        return cause, "survival"
    return cause, "tiny" if cause.fault == "zero-amax" and (call.unit[wrong] > 0).all() else ""


def _cause(law: str, call: Quantization, wrong: np.ndarray) -> Cause:
    if law == "nan-kept":
        return Cause("special-value", "NaN is lost: it comes out as a number, as when a maximum or a clamp ignores it.")
    if not call.finite_input:
        return Cause("special-value", f"A tensor that holds NaN or infinity does not get the bits of {call.recipe}.")
    amax = call.spread(call.block_amax)[wrong].max()
    shown = call.spread(call.block_amax)[wrong]
    block = f"A {call.x.dtype} block with amax {shown[0] or amax:.3g}"
    small = amax < (SMALL_FOR_FLOAT16 if call.x.dtype == np.float16 else LEAST_ORDINARY)
    small |= call.scheme.family == "nvfp4" and amax < 6 * LEAST_SCALE * np.min(call.right_multiplier)
    if law == "no-collapse" or (law == "nearest-codes" and not call.values.any()):
        return Cause("zero-collapse", f"{block} becomes zero, although its scale can be stored.")
    if law == "survival":
        return unclassified(f"{block} has values that are off by more than half of that")
    if law == "nearest-codes":
        return Cause("e8m0-decode", f"{block} gets codes that are not the nearest under its scale, at E8M0's low end.")
    if law == "dialect":
        return Cause("zero-amax" if small else "overflow", f"{block} does not get the bits of {call.recipe}.")
    outcome = "NaN or infinity" if not np.isfinite(call.values[wrong]).all() else _NUMBERS
    if not np.isfinite(call.q.global_scale if call.q.global_scale is not None else 1).all():
        outcome = "a global scale that is not finite"
    if amax == 0:
        what = "block" if call.tensor_amax else "tensor"
        # A cast turns the NaN of 0/0 into NaN or, where it saturates, into the largest code.
        if outcome == _NUMBERS and (np.abs(call.elements[wrong]) < call.recipe.element_max).any():
            return unclassified(f"An all-zero {what} gives {outcome}")
        return Cause("zero-amax", f"An all-zero {what} gives {outcome}, as when its amax is divided by.")
    return _created(call, wrong, f"{block} gives {outcome}", small, amax)


def _created(call: Quantization, wrong: np.ndarray, observation: str, small: bool, amax: float) -> Cause:
    """Finite input, not all zero, gave NaN or turned a zero into a number."""
    scheme, top = call.scheme, call.recipe.element_max
    scaled, finite_units = np.abs(call.wide / call.unit)[wrong], np.isfinite(call.unit[wrong]).all()
    vanishing = finite_units and (scaled < 2.0**scheme.element.min_exponent).all()
    if vanishing and scheme.element.specials == "fnuz" and np.signbit(call.wide[wrong]).all():
        sentence = "NaN is created: a negative value that rounds to zero keeps its sign, which is NaN in fnuz."
        return Cause("special-value", sentence)
    # Scales make size irrelevant to a missing clamp, so it shows on small blocks too.
    limit = np.where(call.domain, LARGEST_SCALE, SCALE_OVERFLOW)
    too_large = np.isnan(call.scales) & (call.ideal_scales > limit) & (call.ideal_scales < np.inf)
    if scheme.family == "nvfp4" and call.spread(too_large)[wrong].all():
        return Cause("overflow", f"{observation}: a scale above {LARGEST_SCALE} becomes NaN, where it should saturate.")
    if ((scaled > top) & ((scaled < 2 * top) | ~call.spread(call.self_scaled)[wrong])).all():
        return Cause("overflow", f"{observation}: scaled elements above {top:g} overflow, where they should saturate.")
    if small:
        return Cause("zero-amax", f"{observation}, as when its scale underflows or a reciprocal overflows.")
    if amax > LARGEST_ORDINARY:
        return Cause("overflow", f"{observation}, as when a step overflows.")
    if finite_units and (call.wide[wrong] == 0).all() and np.isnan(call.values[wrong]).all():
        return ZEROS_BECOME_NAN
    return unclassified(observation)
