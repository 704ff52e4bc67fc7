"""Where a quantizer's range ends. Outside the laws' domain that is something to report, not to fail."""

import numpy as np

from fpsim.golden.tensors import block_width, filled
from fpsim.harness.quantizing import Quantizer
from fpsim.harness.results import Result

OCTAVES = (-125, -120, -115, -110, -105, -100, -80, -60, -50, -40, -20, -12, -8, -4, 0, 8, 12, 15, 40, 80, 120, 127)
# No element format errs by more than this share of a block's amax while its scales are in range.
WORST_LAWFUL_ERROR = 0.25


@np.errstate(all="ignore")
def observe_range(quantize: Quantizer, dtype: np.dtype, result: Result) -> None:
    """Quantizes the same block at each magnitude. A non-finite result counts as wholly wrong."""
    block = filled("range", [1.25], block_width(quantize.scheme))
    curve, lost = [], []
    for octave in OCTAVES:
        if dtype == np.float16 and not -12 <= octave <= 15:
            continue
        sample = quantize(np.ldexp(block, octave).astype(dtype))
        error = np.nan_to_num((sample.y - sample.wide) / sample.A, nan=1, posinf=1, neginf=1)
        relative = np.linalg.norm(error) / np.linalg.norm(sample.wide / sample.A)
        curve.append([octave, round(min(float(relative), 1), 5), round(float(np.mean(sample.y == 0)), 3)])
        lost += [octave] * bool(np.abs(error).max() > WORST_LAWFUL_ERROR)
    result.observed["error_by_magnitude"] = curve
    below, above = max((k for k in lost if k < 0), default=None), min((k for k in lost if k > 0), default=None)
    result.observed["range_ends"] = {"below": below, "above": above}
    if ends := [f"2^{octave}" for octave in (below, above) if octave is not None and 0 not in lost]:
        result.notes.append(f"its range ends: tensors near {' and '.join(ends)} lose their values")
