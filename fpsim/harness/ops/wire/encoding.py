"""wire_encode: the bytes of a message."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.codec import decode, encode
from fpsim.harness.core.bits import as_array, same
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.errors import BackendError
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.judges import BFLOAT16_STEP, ArrayJudge
from fpsim.harness.hypotheses.orders import swapped_pairs
from fpsim.harness.hypotheses.patterns import LOW_BITS, constant_ratio
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.wire.codecs import golden_cases, is_bias_factor, other_direction
from fpsim.harness.sources.fitting import require_dtype
from fpsim.harness.sources.live import LiveSource
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.packing import unpack_nibbles
from fpsim.records.wire import HFP8, Hfp8, WireFormat, wire_format
from fpsim.wire.messages import field, wire_encode


def cases(check: Check) -> Iterator[Call]:
    return (check.golden(case, {}, case.variants[0].outputs) for case in golden_cases(check))


class Sender(LiveSource[Call]):
    def __call__(self, case: Call) -> Call:
        x, row_dim, expected = case.inputs["x"], case.inputs["row_dim"], case.expected["wire"]
        require_dtype(self.declared, x.dtype)
        reply = self.backend.request("wire_encode", x, self.subject, row_dim=row_dim)
        if (wire := as_array(reply.value).ravel()).dtype != np.uint8:
            raise BackendError(f"returned the wrong dtype: {wire.dtype}, not uint8")
        if self.subject in HFP8 and wire.size == expected.size and not self.declared.total:
            wire = _with_our_zero_rows(wire, expected, wire_format(self.subject, row_dim))
        return Call.answering(case, {"wire": wire}, reply.side_effect)


def _with_our_zero_rows(wire: np.ndarray, expected: np.ndarray, layout: WireFormat) -> np.ndarray:
    """Any positive multiplier will do for a row of zeros. FBGEMM's own depends on the number of rows."""
    rows, right = wire.reshape(-1, layout.row_bytes).copy(), expected.reshape(-1, layout.row_bytes)
    multipliers = field(rows, layout.scales)[:, 0]
    free = ~(right[:, layout.codes] & 0x7F).any(axis=1) & (multipliers > 0) & np.isfinite(multipliers)
    rows[free, layout.scales] = right[free, layout.scales]
    return rows.ravel()


class MessageJudge(ArrayJudge):
    def is_near(self, call: Call, name: str) -> bool:
        """The bytes of a float32 scale are no codes: one step in its top byte is a factor of 4."""
        got, expected = call.outputs[name], call.expected[name]
        if got.size != expected.size:
            return False
        layout = wire_format(self.result.subject, call.inputs["row_dim"])
        ours, right = (message.reshape(-1, layout.row_bytes).copy() for message in (got, expected))
        in_floats = isinstance(layout.codec, Hfp8) or layout.codec.scheme.scale_format is None
        for part in (layout.global_scale, layout.scales)[: 1 + in_floats]:
            if not np.allclose(field(ours, part), field(right, part), rtol=BFLOAT16_STEP, atol=0, equal_nan=True):
                return False
            ours[:, part] = right[:, part]
        return bool((np.abs(ours.astype(int) - right) <= 1).all())

    def cause(self, violation: Violation[Call], rerun: Any) -> Cause:
        call = violation.call
        return _cause(
            self.result.subject, call.inputs["x"], call.inputs["row_dim"], call.outputs["wire"], call.expected["wire"]
        )


def _padding_mask(layout: WireFormat) -> np.ndarray:
    """A row's bytes that carry no data, the word that FBGEMM leaves zero among them."""
    mask = np.ones(layout.row_bytes, bool)
    mask[layout.codes] = mask[layout.scales] = mask[layout.global_scale] = False
    return mask


def _cause(codec: str, x: np.ndarray, row_dim: int, got: np.ndarray, expected: np.ndarray) -> Cause:
    layout = wire_format(codec, row_dim)
    if got.size != expected.size:
        fault = "ragged" if x.size % row_dim else "padding" if row_dim % 4 else "unclassified"
        return Cause(fault, f"{x.size} elements in rows of {row_dim} take {got.size} bytes, not {expected.size}.")
    ours, right = got.reshape(-1, layout.row_bytes), expected.reshape(-1, layout.row_bytes)
    if not got.any():
        return Cause("unwritten", "The message is all zeros.")
    if x.size % row_dim and same(ours[:-1], right[:-1]):
        return Cause("ragged", "The short last row is wrong, or does not count the elements that it lacks.")
    if not (ours != right)[:, ~_padding_mask(layout)].any():
        return Cause("padding", "The padding bytes are not zero, so equal tensors give unequal messages.")
    if (other := other_direction(codec)) and same(got, wire_encode(x, other, row_dim=row_dim)):
        return Cause("wrong-format", f"The message is in the other direction's format, {other}.")
    if isinstance(layout.codec, Hfp8):
        return _hfp8_cause(layout, layout.codec, x, ours, right)
    if layout.codec.scheme.element.bits == 4:
        codes, right_codes = (unpack_nibbles(rows[:, layout.codes]) for rows in (ours, right))
        if same(swapped_pairs(codes), right_codes):
            return Cause("nibble-order", "The two codes of each byte are exchanged.")
    return unclassified("The codes or scales are not those of quantize")


def _hfp8_cause(layout: WireFormat, hfp8: Hfp8, x: np.ndarray, ours: np.ndarray, right: np.ndarray) -> Cause:
    multipliers, right_multipliers = field(ours, layout.scales), field(right, layout.scales)
    codes, right_codes = ours[:, layout.codes], right[:, layout.codes]
    rows = np.zeros(codes.shape, np.float32)
    rows.flat[: x.size] = x.ravel()
    if not np.isfinite(rows).all():
        return Cause("special-value", "A row with a non-finite element does not get zero codes and a NaN multiplier.")
    if not rows[(ours != right).any(axis=1)].any():
        return Cause("zero-amax", "A row of zeros gets a multiplier or codes that do not decode to zeros.")
    if not same(multipliers, right_multipliers):
        return _multiplier_cause(multipliers, right_multipliers)
    for narrow in ("bfloat16", "float16"):
        if same(codes, encode((rows * multipliers).astype(WIDE_DTYPES[narrow]), hfp8.element)):
            return Cause("double-rounding", f"Scaled elements pass through {narrow} before they are encoded.")
    wrong = codes != right_codes
    if ((right_codes[wrong] & 0x7F) >> hfp8.element.mantissa_bits <= 1).all() and not (codes[wrong] & 0x7F).any():
        return Cause("subnormal", "Subnormal codes are flushed to zero.")
    if (np.abs(codes.astype(int) - right_codes) <= 1).all():
        return Cause(
            "rounding", "The multipliers are right, but elements are not rounded to nearest with ties to even."
        )
    ratio = constant_ratio(decode(codes, hfp8.element) / decode(right_codes, hfp8.element), 0.25)
    if ratio and is_bias_factor(ratio):
        return Cause("wrong-format", "The codes are those of a format with another bias.")
    return unclassified("The multipliers are right but the codes are wrong")


def _multiplier_cause(multipliers: np.ndarray, expected: np.ndarray) -> Cause:
    if np.allclose(multipliers * expected, 1):
        return Cause("scale-misapplied", "The row stores the reciprocal of its multiplier.")
    if (multipliers == 1).all():
        return Cause("scale-dropped", "No scale is applied: every row's multiplier is 1.")
    if len(multipliers) > 1 and (multipliers == multipliers[0]).all():
        return Cause("scale-shared", "All rows have one multiplier, where each should have its own.")
    if np.allclose(multipliers, expected, rtol=LOW_BITS, atol=0):
        return Cause("operation-order", "The multiplier is not M / (1e-20 + amax) in float32, though it is near.")
    if np.allclose(multipliers / expected, multipliers[0] / expected[0]):
        return Cause(
            "wrong-format", f"Rows are scaled to {multipliers[0, 0] / expected[0, 0]:.4g} times the format's maximum."
        )
    return unclassified("The multipliers are wrong")
