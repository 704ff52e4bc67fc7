"""One shard of a sweep: 2^24 consecutive float32 bit patterns. Its subject is format/rounding/overflow/shard."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fpsim.golden.digests import SHARD_SIZE, expected_codes, floats
from fpsim.golden.rows.directed import Piece, encode_pieces
from fpsim.golden.rows.ops import F32, Encode
from fpsim.harness.backend import BackendError, Unsupported
from fpsim.harness.backend.protocol import Deferred
from fpsim.harness.check import Check, Operation, Settings
from fpsim.harness.checks.casts import DEFAULTS, encode_with
from fpsim.harness.compare import as_result, differing, number, values_of
from fpsim.harness.fitting import require_dtype
from fpsim.harness.rows.judges import CastJudge, unrepresentable
from fpsim.records import get_format
from fpsim.records.arguments import as_codes

# Inputs in one call, as a matrix whose sides suit any alignment that is a power of two.
CALL_SHAPE = (2048, 2048)
CALL_SIZE = CALL_SHAPE[0] * CALL_SHAPE[1]
SHOWN_MISMATCHES = 5
EVIDENCE_ROWS = 2048


@dataclass(frozen=True)
class _Consecutive(Deferred):
    start: int

    def build(self) -> np.ndarray:
        return floats(self.start, CALL_SIZE).reshape(CALL_SHAPE)


def _codes(cast: Check, op: Encode, start: int) -> np.ndarray:
    options = {"rounding": op.rounding, "overflow": op.overflow}
    if any(side % multiple for side, multiple in zip(CALL_SHAPE, cast.declared.multiple_of, strict=True)):
        return encode_with(cast, floats(start, CALL_SIZE), options)
    require_dtype(cast.declared, F32)
    chosen = {name: value for name, value in options.items() if value != DEFAULTS[name]}
    got = cast.backend.call("encode", _Consecutive(start), op.subject, **chosen)
    try:
        got = as_codes(got, op.format)
    except (TypeError, ValueError) as error:
        raise BackendError(f"returned a malformed result: {error}") from error
    return as_result(got, CALL_SHAPE, np.dtype(np.uint8)).ravel()


def _mismatches(cast: Check, op: Encode, start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inputs that go wrong, with the backend's codes and the simulator's."""
    got, due = _codes(cast, op, start), expected_codes(start, CALL_SIZE, op.format, op.rounding, op.overflow)
    at = np.flatnonzero(got != due).astype(np.uint32)
    # Most shards lie wholly under or over the format's range, where zeros and NaNs are the right answer.
    at = at[differing(got[at], due[at], op.format, zeros_intended=True)]
    if not cast.declared.total:
        at = at[~unrepresentable((at + np.uint32(start)).view(F32), op.format)]
    return (at + np.uint32(start)).view(F32), got[at], due[at]


def _described(op: Encode, x: np.ndarray, got: np.ndarray, due: np.ndarray) -> str:
    codes = (f"0x{int(code):02x} ({number(float(values_of(code, op.format)))})" for code in (got, due))
    return f"0x{int(x.view(np.uint32)):08x} ({number(float(values_of(x)))}) gives {', not '.join(codes)}"


def _diagnose(check: Check, cast: Check, op: Encode, x: np.ndarray, got: np.ndarray) -> None:
    """A shard spans two binades, too few to tell one fault from another, so the directed cases join it."""
    judge = CastJudge(cast, op)
    judge.add(Piece("shard", {"x": x[:, None]}), {"code": got[:, None]})
    with suppress(Unsupported, BackendError):
        for piece in encode_pieces(op):
            codes = encode_with(cast, piece.inputs["x"].ravel(), op.options(piece.inputs))
            judge.add(piece, {"code": codes[:, None]})
    judge.conclude()
    for finding in cast.result.findings:
        if f"{op}/shard" in finding.cases:
            finding.case, finding.cases = f"sweep/{check.subject}", []
            check.report(finding)


def check_shard(check: Check) -> None:
    fmt, rounding, overflow, shard = check.subject.split("/")
    op, first = Encode(F32, get_format(fmt), rounding, overflow), int(shard, 16) * SHARD_SIZE
    cast = Check(check.backend, "encode", fmt, Settings())
    count, offset, earliest, evidence = 0, 0, [], []
    with check.attempt(f"sweep/{check.subject}"):
        for start in range(first, first + SHARD_SIZE, CALL_SIZE):
            x, got, due = _mismatches(cast, op, start)
            if x.size and not count:
                offset = int(x.view(np.uint32)[0]) - first
            count += x.size
            earliest += [_described(op, x[i], got[i], due[i]) for i in range(min(x.size, SHOWN_MISMATCHES))]
            step = -(-x.size // EVIDENCE_ROWS) | 1  # odd, so as not to keep meeting the same low bits
            evidence.append((x[::step].copy(), got[::step].copy()))
    check.result.observed |= {"mismatches": count, "offset": offset, "first": earliest[:SHOWN_MISMATCHES]}
    if count:
        _diagnose(check, cast, op, *map(np.concatenate, zip(*evidence, strict=True)))


# No backend has subjects here in an ordinary run: conformance/sweep supplies them.
OPERATIONS = [Operation("sweep", lambda declared: (), check_shard)]
