"""What a quantizer does where libraries may lawfully differ: with NaN and infinity, and at the ends of its range."""

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter

import ml_dtypes
import numpy as np

from fpsim.golden.model import SHORT_NAMES
from fpsim.golden.tensors import block_width
from fpsim.golden.values import bell
from fpsim.harness.core.calls import Call
from fpsim.harness.core.judges import Judge
from fpsim.harness.core.severity import is_ordinary
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.harness.ops.quantize.laws import BINDS
from fpsim.records import Scheme
from fpsim.records.arguments import WIDE_DTYPES

OCTAVES = (*range(-140, 127, 4), 127)
# Past the rounding threshold of the MX rules that have one, where libraries overflow at the top of the range.
SIGNIFICAND = 1.8
ROWS, COLUMNS = 2, 128
# A relative error of twice what FP4 gives on bell-shaped data.
LOST = 0.3
SPECIALS = {"nan": np.nan, "infinity": np.inf}


def _pattern(rows: int, columns: int) -> np.ndarray:
    data = bell("observations", (rows, columns))
    return data * (SIGNIFICAND / np.abs(data).max())


def observed_cases(check: Check, scheme: Scheme) -> Iterator[Call]:
    for name, special in SPECIALS.items():
        x = _pattern(2 * (scheme.block[0] or 1), max(COLUMNS, 2 * block_width(scheme)))
        x[0, 1] = special
        yield check.case(f"one-{name}", {"x": x.astype(check.declared.plainest_dtype)}, "edge", f"observed-{name}")
    for dtype in (WIDE_DTYPES[name] for name in check.declared.wide_dtypes):
        limits = ml_dtypes.finfo(dtype)
        octaves = [octave for octave in OCTAVES if limits.minexp - limits.nmant + 4 < octave < limits.maxexp]
        if dtype != check.declared.plainest_dtype:  # only the first is drawn
            octaves = [octave for octave in octaves if abs(octave) < 24 or octave % 24 == 0]
        groups = [[octave] for octave in octaves]
        if scheme.block[0] == 1 and not scheme.two_level:  # rows share no scale, so they can share a call
            groups = [[octave for octave in octaves if is_ordinary(np.exp2(octave)) == kind] for kind in (True, False)]
        for group in groups:
            x = np.concatenate([np.ldexp(_pattern(ROWS, COLUMNS), octave) for octave in group]).astype(dtype)
            domain = BINDS + "no-collapse" if is_ordinary(np.exp2(group[0])) else "edge"
            yield check.case(f"range.{SHORT_NAMES[dtype.name]}", {"x": x, "octaves": group}, "observed-range", domain)


def observe(judge: Judge[Quantization]) -> None:
    """Adds what NaN and infinity become, and [octave, relative error, share flushed to zero] at each magnitude."""
    observed, curves = judge.result.observed, defaultdict(list)
    for call in judge.calls:
        observed |= {name: [_fate(call)] for name in SPECIALS if f"observed-{name}" in call.tags}
        if "observed-range" in call.tags:
            for step, octave in enumerate(call.inputs["octaves"]):
                curves[call.x.dtype.name].append([octave, *_loss(call, slice(step * ROWS, (step + 1) * ROWS))])
    for dtype, curve in curves.items():
        observed.setdefault("error_by_magnitude", sorted(curve, key=itemgetter(0)))
        if ends := _range_ends(curve):
            judge.result.note(f"its range ends: {dtype} tensors lose their values {ends}")


def _fate(call: Quantization) -> str:
    """Of one special value in a tensor of several blocks."""
    specials = ~np.isfinite(call.wide)
    blocks, lost = call.spread(call.any_in_block(specials)), np.isnan(call.values)
    if lost.all():
        return "the tensor is NaN"
    if lost[blocks].all():
        return "its block is NaN"
    itself = {"nan": "NaN", "inf": "inf", "0.0": "0"}.get(str(abs(call.values[0, 1])), "a finite number")
    for what, others in (("the tensor", ~specials), ("its block", blocks & ~specials)):
        if not call.values[others].any():
            return f"{itself}, and the rest of {what} is 0"
    return itself


def _loss(call: Quantization, rows: slice) -> tuple[float | None, float]:
    """The error is None where the result is not finite."""
    x, values = call.wide[rows, :COLUMNS], call.values[rows, :COLUMNS]
    error = float(f"{np.linalg.norm(values - x) / np.linalg.norm(x):.3g}") if np.isfinite(values).all() else None
    return error, round(float(np.mean(values[x != 0] == 0)), 3)


def _range_ends(curve: list[list]) -> str:
    """Only a loss that lasts to the end of the dtype's range is an end."""
    kept = [octave for octave, error, _ in curve if error is not None and error <= LOST]
    if not kept:
        return ""
    below, above = [point[0] for point in curve if point[0] < min(kept)], [p[0] for p in curve if p[0] > max(kept)]
    ends = [f"from 2^{max(below)} down"] if below else []
    return " and ".join(ends + ([f"from 2^{min(above)} up"] if above else []))
