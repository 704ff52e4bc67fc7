"""Rows at the edges, where implementations lawfully differ: keeping them apart, and telling which ones do differ."""

import numpy as np

from fpsim.golden.rows.layout import Table, length
from fpsim.golden.rows.ops import Arithmetic, Encode, Op, Quantize
from fpsim.harness.core.bits import differing, values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.ops.dequantize.call import Dequantization
from fpsim.harness.ops.quantize.call import SPAN, Quantization, as_multiplier
from fpsim.harness.ops.quantize.readings import dialects_like

# A block that outgrows its global scale by more than this takes its whole tensor out of the core domain.
MOST_OVERLOAD = 2.0**8


def by_row(mask: np.ndarray, count: int) -> np.ndarray:
    return np.asarray(mask.reshape(count, -1).any(axis=1))


@np.errstate(all="ignore")
def apart(op: Op, inputs: Table) -> list[np.ndarray]:
    """The rows, in groups to be judged alone. Blocks are judged as a tensor, on which one NaN would lift the laws."""
    kinds = np.zeros(length(inputs), int)
    if isinstance(op, Quantize):
        maxima = np.abs(values_of(inputs["x"])).max(axis=1)
        if op.scheme.two_level:
            multipliers = as_multiplier(inputs["global_scale"].ravel(), op.recipe.global_divides, 1)
            kinds[maxima > MOST_OVERLOAD * SPAN * multipliers] = 1
        kinds[~np.isfinite(maxima)] = 2
    return [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]


@np.errstate(all="ignore")
def unlike_at_the_edges(op: Op, call: Call, count: int) -> np.ndarray:
    """Of a judged call's rows, those that lack the simulator's bits. In the core domain a bare recipe asks for none."""
    if isinstance(op, Encode | Arithmetic):
        name = "codes" if isinstance(op, Encode) else "out"
        return by_row(
            differing(call.outputs[name], call.expected[name], op.outputs[0].format, zeros_intended=True), count
        )
    pinned = ":" in op.subject
    if isinstance(call, Dequantization):
        unlike = differing(call.out, call.reference(), zeros_intended=True)
        return by_row(unlike & (pinned | ~call.judged | (call.exact == 0)), count)
    if not isinstance(call, Quantization):
        return np.zeros(count, bool)
    rows = by_row(pinned | ~call.domain, count)
    for dialect in [call.recipe] if pinned else dialects_like(call.recipe):
        if rows.any():
            rows &= by_row(call.departures(dialect, total=True), count)
    return rows
