"""wire_decode: the values of a message."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.codec import decode
from fpsim.harness.core.bits import as_array, same, values_of
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.errors import Raised
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.judges import ArrayJudge
from fpsim.harness.hypotheses.patterns import LOW_BITS, constant_ratio
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.wire.codecs import dtype_cause, golden_cases, is_bias_factor, other_direction
from fpsim.harness.sources.live import LiveSource
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.wire import Hfp8, wire_format
from fpsim.wire.messages import field, wire_decode


def cases(check: Check) -> Iterator[Call]:
    golden = golden_cases(check)
    for case in golden:
        for variant in case.variants:
            yield check.golden(case, variant.options, variant.outputs, f".{variant.options['output_dtype']}")
    if not check.result.errors:
        yield check.case("truncated", golden[0].inputs | {"wire": golden[0].inputs["wire"][:-3]}, "truncated", "edge")


class Receiver(LiveSource[Call]):
    def __call__(self, case: Call) -> Call:
        options = {name: value for name, value in case.inputs.items() if name != "wire" and value != "float32"}
        try:
            reply = self.backend.request("wire_decode", case.inputs["wire"], self.subject, **options)
        except Raised:
            if "truncated" in case.tags:
                return Call.answering(case, {})
            raise
        return Call.answering(case, {"values": as_array(reply.value)}, reply.side_effect)


class ValuesJudge(ArrayJudge):
    def broken_by(self, call: Call) -> list[Violation[Call]]:
        return [Violation("refusal", call)] if "truncated" in call.tags and call.outputs else super().broken_by(call)

    def cause(self, violation: Violation[Call], rerun: Any) -> Cause:
        call = violation.call
        if violation.law == "refusal":
            return Cause("ragged", "A truncated buffer is decoded without an error.", "truncated")
        got, expected = call.outputs["values"], call.expected["values"]
        return _cause(self.result.subject, call.inputs["wire"], call.inputs["row_dim"], got, expected)


def _narrowed_cause(got: np.ndarray, wide: np.ndarray) -> Cause | None:
    for name, narrow in WIDE_DTYPES.items():
        if narrow not in (wide.dtype, got.dtype) and same(got, wide.astype(narrow).astype(got.dtype)):
            return Cause("double-rounding", f"Values pass through {name} on their way to {got.dtype}.")
    return None


def _cause(codec: str, wire: np.ndarray, row_dim: int, got: np.ndarray, expected: np.ndarray) -> Cause:
    layout, wide = wire_format(codec, row_dim), wire_decode(wire, codec, row_dim=row_dim)
    if got.dtype != expected.dtype:
        return dtype_cause(got, expected)
    if got.shape != expected.shape:
        fault = "ragged" if expected.size % row_dim else "padding" if row_dim % 4 else "unclassified"
        return Cause(
            fault, f"{expected.size} elements were sent in rows of {row_dim}, and shape {list(got.shape)} comes back."
        )
    if not got.any():
        return Cause("unwritten", "The result is all zeros.")
    other = other_direction(codec)
    if other and same(got, wire_decode(wire, other, row_dim=row_dim, output_dtype=expected.dtype)):
        return Cause("wrong-format", f"The codes are read in the other direction's format, {other}.")
    ours, right = values_of(got), values_of(expected)
    if cause := _narrowed_cause(got, wide):
        return cause
    if not np.isfinite(ours + right)[(ours != right) & ~(np.isnan(ours) & np.isnan(right))].any():
        return Cause("special-value", "Only NaN and infinity are wrong: they are lost, or made from ordinary codes.")
    if isinstance(layout.codec, Hfp8):
        multipliers = field(wire.reshape(-1, layout.row_bytes), layout.scales).repeat(row_dim)[: expected.size]
        for ratio, fault, sentence in (
            (multipliers, "scale-dropped", "The row's multiplier is not divided out."),
            (
                multipliers * multipliers,
                "scale-misapplied",
                "Values are multiplied by the row's multiplier, which should divide them.",
            ),
            (multipliers / multipliers[0], "scale-shared", "Every row is decoded with the first row's multiplier."),
        ):
            if np.ptp(ratio) > 0 and np.allclose(ours, right * ratio, rtol=2 * LOW_BITS, atol=0):
                return Cause(fault, sentence)
        codes = wire.reshape(-1, layout.row_bytes)[:, layout.codes].ravel()[: expected.size]
        if same(got, (decode(codes, layout.codec.element) * (1 / multipliers)).astype(got.dtype)):
            return Cause("operation-order", "Values are an ulp off: they are multiplied by a reciprocal, not divided.")
    if np.allclose(ours, right, rtol=2.0**-22, atol=0):
        return Cause("operation-order", "Values are off in their last bits, as when operations come in another order.")
    if ratio_found := constant_ratio(ours / right, LOW_BITS):
        words = f"Values are {ratio_found:.4g} times the right ones"
        if is_bias_factor(ratio_found):
            return Cause("wrong-format", f"{words}, as when the codes are read with another bias.")
        return unclassified(words)
    return unclassified("The decoded values are wrong")
