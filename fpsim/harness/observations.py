"""What a backend does where libraries may lawfully differ. Nothing here is judged; the report shows it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from fpsim.golden.tensors import block_width
from fpsim.golden.values import bell
from fpsim.harness.backend import BackendError, Unsupported
from fpsim.harness.compare import values_of
from fpsim.harness.diagnosis.casts import Batch
from fpsim.harness.laws.sample import Sample
from fpsim.harness.quantizing import Quantizer
from fpsim.records import Format
from fpsim.records.arguments import WIDE_DTYPES

OCTAVES = (*range(-140, 127, 4), 127)
# Past the rounding threshold of the MX rules that have one, where libraries overflow at the top of the range.
SIGNIFICAND = 1.8
ROWS, COLUMNS = 2, 128


def observe_cast(fmt: Format, batches: Sequence[Batch]) -> dict[str, Any]:
    """For each overflow policy, what a finite value beyond the format's range becomes, and what infinity becomes."""
    seen: dict[str, dict[str, set[str]]] = {}
    for batch in batches:
        if batch.options["rounding"] == batches[0].options["rounding"]:
            x, got = values_of(batch.x), values_of(batch.got, fmt)
            for name, where in (("large", (x >= 2 * fmt.max) & (x < np.inf)), ("infinity", x == np.inf)):
                words = {_special(value, fmt) for value in np.unique(got[where])}
                seen.setdefault(batch.options["overflow"], {}).setdefault(name, set()).update(words)
    return {"beyond_range": {policy: {k: sorted(v) for k, v in kinds.items()} for policy, kinds in seen.items()}}


def _special(value: float, fmt: Format) -> str:
    if np.isnan(value):
        return "NaN"
    return {np.inf: "inf", fmt.max: "max"}.get(value, "another number")


def observe_quantizer(quantize: Quantizer, dtypes: Sequence[str]) -> dict[str, Any]:
    """What NaN and infinity become, and [octave, relative error, share flushed to zero] at each magnitude."""
    observed: dict[str, Any] = {}
    for dtype in [WIDE_DTYPES[name] for name in dtypes[:1]]:
        for name, value in (("nan", np.nan), ("infinity", np.inf)):
            with suppress(Unsupported, BackendError):
                observed[name] = [_fate(quantize, dtype, value)]
        with suppress(Unsupported, BackendError):
            observed["error_by_magnitude"] = list(_sweep(quantize, dtype))
    return observed


def _pattern(rows: int, columns: int) -> np.ndarray:
    data = bell("observations", (rows, columns))
    return data * (SIGNIFICAND / np.abs(data).max())


def _fate(quantize: Quantizer, dtype: np.dtype, special: float) -> str:
    """Of one special value in a tensor of several blocks."""
    scheme = quantize.scheme
    x = _pattern(2 * (scheme.block[0] or 1), max(COLUMNS, 2 * block_width(scheme))).astype(dtype)
    x[0, 1] = special
    sample = quantize(x)
    specials = ~np.isfinite(sample.wide)
    blocks, lost = sample.spread(sample.any_in_block(specials)), np.isnan(sample.y)
    if lost.all():
        return "the tensor is NaN"
    if lost[blocks].all():
        return "its block is NaN"
    y = sample.y[0, 1]
    itself = "NaN" if np.isnan(y) else "inf" if np.isinf(y) else "0" if y == 0 else "a finite number"
    for what, others in (("the tensor", ~specials), ("its block", blocks & ~specials)):
        if not sample.y[others].any():
            return f"{itself}, and the rest of {what} is 0"
    return itself


def _sweep(quantize: Quantizer, dtype: np.dtype) -> Iterator[list]:
    limits, scheme = ml_dtypes.finfo(dtype), quantize.scheme
    octaves = [octave for octave in OCTAVES if limits.minexp - limits.nmant + 4 < octave < limits.maxexp]
    tensors = [np.ldexp(_pattern(ROWS, COLUMNS), octave).astype(dtype) for octave in octaves]
    if scheme.block[0] == 1 and not scheme.two_level:  # rows share no scale, so one call does for all
        sample = quantize(np.concatenate(tensors))
        for step, octave in enumerate(octaves):
            yield [octave, *_loss(sample, slice(step * ROWS, (step + 1) * ROWS))]
    else:
        for octave, x in zip(octaves, tensors, strict=True):
            yield [octave, *_loss(quantize(x), slice(ROWS))]


def _loss(sample: Sample, rows: slice) -> tuple[float | None, float]:
    """The error is None where the result is not finite."""
    x, y = sample.wide[rows, :COLUMNS], sample.y[rows, :COLUMNS]
    error = float(f"{np.linalg.norm(y - x) / np.linalg.norm(x):.3g}") if np.isfinite(y).all() else None
    return error, round(float(np.mean(y[x != 0] == 0)), 3)
