"""What the surveys of one part's weights show, with no reference. docs/checkpoints.md gives the healthy ranges."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isfinite, sqrt

import numpy as np

from fpsim.checkpoints.exporters.base import Exporter
from fpsim.checkpoints.flaws import Flaw
from fpsim.checkpoints.layers import Layer
from fpsim.checkpoints.names import fused_groups, is_embedding, leaf
from fpsim.harness.audit.evidence import Evidence
from fpsim.harness.audit.survey import Survey
from fpsim.records.formats import E4M3FN, E8M0

# Linear layers were measured at an RMS of 0.009 to 2.3, and T5's embedding at 23.
LEAST_RMS, LARGEST_RMS, LARGEST_EMBEDDING_RMS, LARGEST_WEIGHT = 1e-4, 20.0, 1000.0, 1e4
LEAST_NORMAL_SCALE, LEAST_SCALE, LEAST_E8M0 = 2.0**-6, 2.0**-9, 2.0**-127
NEARLY_ALL = 0.9
CLIPPED = 0.45  # the share of codes at the largest; uniform weights under the floor rule reach 0.37
# What quantizers store for a block of zeros, besides something vanishing. The last three are epsilons.
_STAND_INS = (1.0, 0.125, LEAST_NORMAL_SCALE, LEAST_SCALE, 2.0**-7, 2.0**-10, 2.0**-23)
_VANISHING = 1e-5
_TOP_BITS = 0x44  # of the magnitudes in a byte of FP4 codes, which too large a scale leaves unused


@dataclass(frozen=True)
class Weight:
    """A matrix once it has been read. `multiplier` is the global scale as a factor."""

    name: str
    layer: Layer
    global_scale: float | None
    multiplier: float
    survey: Survey

    @property
    def is_dead(self) -> bool:
        return not self.survey.live.any()


def judge(weights: list[Weight], exporter: Exporter, evidence: Evidence) -> dict[str, Flaw]:
    """The first flaw of each weight that has one, since a later one is most often its effect."""
    shared = {weight.global_scale for weight in weights if not weight.is_dead}
    plainly_misordered = {order.words for w in weights if (order := w.survey.order) and _is_misordered(w, 0.15, 4)}
    vanishing = [weight for weight in weights if weight.survey.rms < LEAST_RMS]
    # A dead expert or a projection that starts at zero is lawful; most of a block of them is not.
    mostly_vanishing = len(vanishing) > max(1, NEARLY_ALL * len(weights))
    flaws = {}
    for weight in weights:
        checks = (
            _special_values(weight),
            _collapse(weight, shared, mostly_vanishing),
            _size(weight, mostly_vanishing),
            _order(weight, plainly_misordered),
            _powers_of_two(weight, exporter),
            _use_of_codes(weight),
        )
        if found := next((flaw for check in checks for flaw in check), None):
            flaws[weight.name] = Flaw(found[0], weight.name, found[1])
        elif weight.is_dead:
            evidence.remark("all zero, as a dead expert or an untrained layer may be", weight.name)
        elif weight.survey.rms < LEAST_RMS:
            evidence.remark(f"an RMS below {LEAST_RMS:g}, which is rare in a trained layer", weight.name)
        elif _share_emptied(weight) > 0.25:
            evidence.remark("many blocks of zeros under ordinary scales, so pruned late or never written", weight.name)
        elif _share_under(weight, LEAST_NORMAL_SCALE) > 0.01:
            evidence.remark("subnormal block scales, which lose bits and which some kernels flush", weight.name)
    return flaws


Seen = Iterator[tuple[str, str]]  # a cause, and the detail


def _of_blocks(count: int, weight: Weight) -> str:
    return f"{count:,} of {weight.survey.blocks:,} scales"


def _special_values(weight: Weight) -> Seen:
    survey, scheme, g = weight.survey, weight.layer.recipe.scheme, weight.global_scale
    if g is not None and not (isfinite(weight.multiplier) and (weight.multiplier > 0 or weight.is_dead)):
        yield "global-invalid", f"it is {g:g}"
    if count := (survey.dead + survey.live)[~np.isfinite(survey.scales)].sum():
        under_zeros = not survey.live[~np.isfinite(survey.scales)].any()
        yield "nan-scales", _of_blocks(count, weight) + (", all of blocks of zeros" if under_zeros else "")
    if survey.nan_codes and scheme.element.nan_code == 0x80 and not survey.top_code > scheme.element.max_code - 1:
        yield "fn-as-fnuz", f"{survey.nan_codes:,} bytes are 0x80, and none is above 0x{survey.top_code:X}"
    if survey.nan_codes:
        yield "nan-codes", f"{survey.nan_codes:,} codes"
    if count := survey.live[survey.scales < 0].sum():
        yield "negative-scales", _of_blocks(count, weight)
    are_exponents = scheme.scale_format == E8M0 or not (scheme.scale_format or weight.layer.scales.is_float)
    zero = survey.scales <= (LEAST_E8M0 if are_exponents else 0)
    # Where scales run smoothly down to the least one, some round to zero, and those blocks held next to nothing.
    tapers = scheme.scale_format is not None and survey.live[1] > 0
    if (count := survey.live[zero].sum()) and (not tapers or count > survey.live[1:8].sum()):
        yield "zero-scales", _of_blocks(count, weight)


def _share_emptied(weight: Weight) -> float:
    """Of the blocks, those that are zero under a scale that no quantizer gives to zeros."""
    survey = weight.survey
    if not survey.dead.any():
        return 0.0
    return float(survey.dead[(survey.scales > _VANISHING) & ~np.isin(survey.scales, _STAND_INS)].sum() / survey.blocks)


def _collapse(weight: Weight, shared: set[float | None], mostly_vanishing: bool) -> Seen:
    survey = weight.survey
    if (share := survey.dead.sum() / survey.blocks) < NEARLY_ALL:
        return
    scales = survey.scales[survey.dead > 0]
    if _share_emptied(weight):
        yield "zero-collapse", f"{share:.0%} of its blocks are zero, under scales that are not"
    if not weight.is_dead:
        if share > 0.99 or survey.thin.sum() > survey.filled.sum() or _share_under(weight, LEAST_NORMAL_SCALE) > 0.5:
            yield "zero-collapse", f"only {survey.live.sum():,} of its {survey.blocks:,} blocks are not zero"
    elif mostly_vanishing:
        yield "zero-collapse", "every code is zero, as in the layers around it"
    elif weight.global_scale not in (*shared, None, 1) and weight.multiplier > _VANISHING**2 and scales.max() > 0:
        yield "zero-collapse", f"every code is zero, and its global scale of {weight.global_scale:g} says otherwise"


def _size(weight: Weight, mostly_vanishing: bool) -> Seen:
    survey, recipe, rms = weight.survey, weight.layer.recipe, weight.survey.rms
    if not (scales := survey.live_scales).size:
        return
    limit = LARGEST_EMBEDDING_RMS if is_embedding(weight.layer.name) else LARGEST_RMS
    seen = f"its RMS is {rms:.3g}"
    if recipe.scheme.family == "nvfp4" and weight.multiplier == 1 and (scales.max() >= 256 or rms > limit / 4):
        stored = "there is none" if weight.global_scale is None else "it is exactly 1"
        yield "global-dropped", f"{stored}, block scales reach {scales.max():g}, and {seen}"
    if rms > limit:
        if LEAST_RMS < (other_way := rms / weight.multiplier**2) < limit:
            yield "global-inverted", f"it is {weight.global_scale:g}; {seen}, and {other_way:.3g} the other way"
        if recipe.scheme.scale_format is None:
            if (scales == 1).all():
                yield "missing-scales", f"every scale is exactly 1, and {seen}"
            # In 16 bits, one number near 100 is whole by chance.
            if are_exponent_bytes(scales) and (weight.layer.scales.dtype == "F32" or scales.size > 4):
                yield "exponents-as-numbers", f"they are whole numbers from {scales.min():g} to {scales.max():g}"
            if LEAST_RMS < survey.rms_if_inverted < limit:
                yield "scales-inverted", f"{seen}, and {survey.rms_if_inverted:.3g} under their reciprocals"
        yield "magnitude", seen
    filled = survey.scales[survey.filled > 0].astype(np.float64)
    top = recipe.element_max / 2 if survey.top_code == 0 or survey.top_code > 0x70 else 2
    if (largest := filled.max(initial=0) * top * weight.multiplier) > LARGEST_WEIGHT:
        yield "magnitude", f"a scale of {filled.max():.3g} makes weights of {largest:.0e} and more"
    if mostly_vanishing and rms < LEAST_RMS and _share_under(weight, LEAST_NORMAL_SCALE) < 0.5:
        yield "magnitude", f"{seen}, like that of the layers around it"


def are_exponent_bytes(scales: np.ndarray) -> bool:
    """Those of 2^-31 to 2^4."""
    return bool(((scales == np.round(scales)) & (scales >= 96) & (scales <= 131)).all())


def _is_misordered(weight: Weight, fall: float, deviations: float) -> bool:
    if (order := weight.survey.order) is None:
        return False
    return order.best < min(order.stored, 0) - max(fall, deviations / sqrt(order.blocks))


def _order(weight: Weight, plainly_misordered: set[str]) -> Seen:
    """Where its neighbours are plainly in some order, less evidence will do for a weight."""
    order = weight.survey.order
    if order and order.words in plainly_misordered and _is_misordered(weight, 0.05, 1.5):
        yield order.cause, f"scales and codes correlate by {order.stored:.2f}, and by {order.best:.2f} if {order.words}"


def _share_under(weight: Weight, limit: float) -> float:
    """Of the blocks that are not zero, those whose E4M3 scale is less."""
    if weight.layer.recipe.scheme.scale_format != E4M3FN or weight.is_dead:
        return 0.0
    return float(weight.survey.live[weight.survey.scales < limit].sum() / weight.survey.live.sum())


def _use_of_codes(weight: Weight) -> Seen:
    survey = weight.survey
    unused = "unused-bits", f"those of the mask 0x{survey.unused_bits:02X}, in a sample of its bytes"
    if survey.unused_bits not in (0, _TOP_BITS):
        yield unused
    if (share := _share_under(weight, 2 * LEAST_SCALE)) > 0.25:
        yield "scales-underflow", f"{share:.0%} of them are 2^-9 or zero"
    if survey.thin.sum() > survey.filled.sum():
        yield "underfilled", f"{survey.thin.sum() / survey.live.sum():.0%} of its blocks"
    if survey.unused_bits:
        yield unused
    if survey.saturated > CLIPPED and survey.between > 0.05:  # ternary weights have no code between
        yield "saturated", f"{survey.saturated:.0%} of its codes are the largest"


def _powers_of_two(weight: Weight, exporter: Exporter) -> Seen:
    promised = [one.power_of_two for one in exporter.declared(weight.layer.name)]
    if promised and all(promised) and (np.frexp(weight.survey.live_scales)[0] != 0.5).any():
        yield "config", "its scales are not powers of two, and the config says ue8m0"


def unequal_global_scales(weights: list[Weight], flaws: dict[str, Flaw]) -> Iterator[Flaw]:
    """The same flaw for each member of a group. One whose global scale is wrong in itself has its own."""
    excused = {flaw.name for flaw in flaws.values() if flaw.cause.startswith("global-")}
    by_name = {w.name: w for w in weights if w.global_scale is not None and w.name not in excused}
    for names in fused_groups(by_name):
        members = [by_name[name] for name in names]
        scales = [abs(member.multiplier) for member in members]
        if len(set(scales)) > 1 and len({member.layer.shape[-1] for member in members}) == 1:
            each = ", ".join(f"{leaf(member.name)} {member.global_scale:.6g}" for member in members)
            ratio = max(scales) / np.float64(min(scales))
            yield from (Flaw("fused-scales", name, f"{each}: a ratio of {ratio:.4g}") for name in names)
