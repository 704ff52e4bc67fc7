"""Why a message, its decoding or a collective's result is wrong."""

from typing import Any

import numpy as np

from fpsim.codec import decode, encode
from fpsim.harness.compare import values_of
from fpsim.harness.diagnosis.causes import Cause, constant_ratio, swapped_pairs, unclassified
from fpsim.harness.mismatches import same
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.packing import unpack_nibbles
from fpsim.records.wire import HFP8, Hfp8, WireFormat, wire_format
from fpsim.wire.messages import field, wire_decode, wire_encode


def _other_direction(codec: str) -> str | None:
    return next(name for name in HFP8 if name != codec) if codec in HFP8 else None


def padding_mask(layout: WireFormat) -> np.ndarray:
    """A row's bytes that carry no data, the word that FBGEMM leaves zero among them."""
    mask = np.ones(layout.row_bytes, bool)
    mask[layout.codes] = mask[layout.scales] = mask[layout.global_scale] = False
    return mask


@np.errstate(all="ignore")
def encoding_cause(codec: str, x: np.ndarray, row_dim: int, got: np.ndarray, due: np.ndarray) -> Cause:
    layout = wire_format(codec, row_dim)
    if got.size != due.size:
        fault = "ragged" if x.size % row_dim else "padding" if row_dim % 4 else "unclassified"
        return Cause(fault, f"{x.size} elements in rows of {row_dim} take {got.size} bytes, where {due.size} are due.")
    ours, right = got.reshape(-1, layout.row_bytes), due.reshape(-1, layout.row_bytes)
    if not got.any():
        return Cause("unwritten", "The message is all zeros.")
    if x.size % row_dim and same(ours[:-1], right[:-1]):
        return Cause("ragged", "The short last row is wrong, or does not count the elements that it lacks.")
    if not (ours != right)[:, ~padding_mask(layout)].any():
        return Cause("padding", "The padding bytes are not zero, so equal tensors give unequal messages.")
    if (other := _other_direction(codec)) and same(got, wire_encode(x, other, row_dim=row_dim)):
        return Cause("wrong-format", f"The message is in the other direction's format, {other}.")
    if isinstance(layout.codec, Hfp8):
        return _hfp8_cause(layout, layout.codec, x, ours, right)
    if layout.codec.scheme.element.bits == 4:
        codes, due_codes = (unpack_nibbles(rows[:, layout.codes]) for rows in (ours, right))
        if same(swapped_pairs(codes), due_codes):
            return Cause("nibble-order", "The two codes of each byte are exchanged.")
    return unclassified("The codes or scales are not those of quantize")


def _hfp8_cause(layout: WireFormat, hfp8: Hfp8, x: np.ndarray, ours: np.ndarray, right: np.ndarray) -> Cause:
    m, due_m = field(ours, layout.scales), field(right, layout.scales)
    codes, due_codes = ours[:, layout.codes], right[:, layout.codes]
    rows = np.zeros(codes.shape, np.float32)
    rows.flat[: x.size] = x.ravel()
    if not np.isfinite(rows).all():
        return Cause("special-value", "A row with a non-finite element does not get zero codes and a NaN multiplier.")
    if not rows[(ours != right).any(axis=1)].any():
        return Cause("zero-amax", "A row of zeros gets a multiplier or codes that do not decode to zeros.")
    if not same(m, due_m):
        return _multiplier_cause(m, due_m)
    for narrow in ("bfloat16", "float16"):
        if same(codes, encode((rows * m).astype(WIDE_DTYPES[narrow]), hfp8.element)):
            return Cause("double-rounding", f"Scaled elements pass through {narrow} before they are encoded.")
    wrong = codes != due_codes
    if ((due_codes[wrong] & 0x7F) >> hfp8.element.mantissa_bits <= 1).all() and not (codes[wrong] & 0x7F).any():
        return Cause("subnormal", "Subnormal codes are flushed to zero.")
    if (np.abs(codes.astype(int) - due_codes) <= 1).all():
        return Cause(
            "rounding", "The multipliers are right, but elements are not rounded to nearest with ties to even."
        )
    if constant_ratio(decode(codes, hfp8.element) / decode(due_codes, hfp8.element), 0.25):
        return Cause("wrong-format", "The codes are those of a format with another bias.")
    return unclassified("The multipliers are right but the codes are wrong")


def _multiplier_cause(m: np.ndarray, due: np.ndarray) -> Cause:
    if np.allclose(m * due, 1):
        return Cause("scale-misapplied", "The row stores the reciprocal of its multiplier.")
    if (m == 1).all():
        return Cause("scale-dropped", "No scale is applied: every row's multiplier is 1.")
    if len(m) > 1 and (m == m[0]).all():
        return Cause("scale-shared", "All rows have one multiplier, where each should have its own.")
    if np.allclose(m, due, rtol=2.0**-7, atol=0):
        return Cause("operation-order", "The multiplier is not M / (1e-20 + amax) in float32, though it is near.")
    if np.allclose(m / due, m[0] / due[0]):
        return Cause("wrong-format", f"Rows are scaled to {m[0, 0] / due[0, 0]:.4g} times the format's maximum.")
    return unclassified("The multipliers are wrong")


def dtype_cause(got: np.ndarray, due: np.ndarray) -> Cause:
    return Cause("wrong-format", f"The output dtype is ignored: asked for {due.dtype}, the result is {got.dtype}.")


def _narrowed_cause(got: np.ndarray, wide: np.ndarray) -> Cause | None:
    for name, narrow in WIDE_DTYPES.items():
        if narrow not in (wide.dtype, got.dtype) and same(got, wide.astype(narrow).astype(got.dtype)):
            return Cause("double-rounding", f"Values pass through {name} on their way to {got.dtype}.")
    return None


@np.errstate(all="ignore")
def decoding_cause(codec: str, wire: np.ndarray, row_dim: int, got: np.ndarray, due: np.ndarray) -> Cause:
    layout, wide = wire_format(codec, row_dim), wire_decode(wire, codec, row_dim=row_dim)
    if got.dtype != due.dtype:
        return dtype_cause(got, due)
    if got.shape != due.shape:
        fault = "ragged" if due.size % row_dim else "padding" if row_dim % 4 else "unclassified"
        return Cause(
            fault, f"{due.size} elements were sent in rows of {row_dim}, and shape {list(got.shape)} comes back."
        )
    if not got.any():
        return Cause("unwritten", "The result is all zeros.")
    other = _other_direction(codec)
    if other and same(got, wire_decode(wire, other, row_dim=row_dim, output_dtype=due.dtype)):
        return Cause("wrong-format", f"The codes are read in the other direction's format, {other}.")
    ours, right = values_of(got), values_of(due)
    if cause := _narrowed_cause(got, wide):
        return cause
    if not np.isfinite(ours + right)[(ours != right) & ~(np.isnan(ours) & np.isnan(right))].any():
        return Cause("special-value", "Only NaN and infinity are wrong: they are lost, or made from ordinary codes.")
    if isinstance(layout.codec, Hfp8):
        m = field(wire.reshape(-1, layout.row_bytes), layout.scales).repeat(row_dim)[: due.size]
        for ratio, fault, sentence in (
            (m, "scale-dropped", "The row's multiplier is not divided out."),
            (m * m, "scale-misapplied", "Values are multiplied by the row's multiplier, which should divide them."),
            (m / m[0], "scale-shared", "Every row is decoded with the first row's multiplier."),
        ):
            if np.ptp(ratio) > 0 and np.allclose(ours, right * ratio, rtol=2.0**-6, atol=0):
                return Cause(fault, sentence)
    if np.allclose(ours, right, rtol=2.0**-22, atol=0):
        return Cause("operation-order", "Values are an ulp off: they are multiplied by a reciprocal, not divided.")
    if ratio_found := constant_ratio(ours / right, 2.0**-7):
        return Cause("wrong-format", f"Values are {ratio_found:.4g} times the right ones: the codes' bias is another.")
    return unclassified("The decoded values are wrong")


@np.errstate(all="ignore")
def collective_cause(name: str, got: dict[str, Any], due: dict[str, np.ndarray], passed: set[str], stem: str) -> Cause:
    """`passed` names the cases that were right, of which "equal" differs from "unequal" only in the ranks' amax."""
    key = next(key for key in due if not same(got[key], due[key]))
    if got[key].dtype != due[key].dtype:
        return dtype_cause(got[key], due[key])
    if stem == "ragged" and "unequal" in passed:
        return Cause("ragged", f"{name} is wrong for shards that are uneven, empty or not whole rows.")
    if got[key].shape != due[key].shape:
        return unclassified(f"{key} has shape {list(got[key].shape)}, where {list(due[key].shape)} is due")
    if name in ("all_gather", "all_reduce") and not all(same(x, got["rank0"]) for x in got.values()):
        return Cause("rank-scale", f"Ranks end {name} with different bits: not all decode the same messages alike.")
    ours, right = values_of(got[key]), values_of(due[key])
    if np.allclose(ours, right, rtol=0, atol=2.0**-21 * np.abs(right).max()):
        return Cause("operation-order", "The sum is not taken in float32 in the order of the ranks.")
    if got[key].itemsize == 2 and stem in passed:
        return Cause("double-rounding", f"{name} rounds to {got[key].dtype} more than once.")
    if "equal" in passed:
        return Cause("rank-scale", f"{name} is right only while all ranks have one amax: a scale is another rank's.")
    if np.allclose(ours, right, rtol=0, atol=2.0**-3 * np.abs(right).max()):
        return Cause(
            "rank-scale", f"{name} skips a rounding, as when a rank keeps its own shard and does not decode it."
        )
    return unclassified(f"{name} is wrong even for ranks of equal amax")
