"""One shard of a sweep: 2^24 consecutive float32 bit patterns. Its subject is format/rounding/overflow/shard."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fpsim.golden.digests import SHARD_SIZE, expected_codes, floats
from fpsim.golden.rows.directed import encode_pieces
from fpsim.golden.rows.ops import F32, Encode
from fpsim.harness.core.bits import differing, values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.exhibits import number
from fpsim.harness.core.results import Result
from fpsim.harness.ops.casts.judge import EncodeJudge, unrepresentable
from fpsim.harness.ops.casts.source import Encoder
from fpsim.harness.ops.check import Check
from fpsim.harness.sources.arguments import Deferred

# Inputs in one call, as a matrix whose sides suit any alignment that is a power of two.
CALL_SHAPE = (2048, 2048)
CALL_SIZE = CALL_SHAPE[0] * CALL_SHAPE[1]
SHOWN_MISMATCHES = 5
EVIDENCE_ROWS = 2048


@dataclass(frozen=True)
class _Consecutive(Deferred):
    start: int
    shape, dtype, ndim = CALL_SHAPE, F32, 2

    def build(self) -> np.ndarray:
        return floats(self.start, CALL_SIZE).reshape(CALL_SHAPE)


def _mismatches(source: Encoder, op: Encode, start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inputs that go wrong, with the backend's codes and the simulator's."""
    aligned = not np.remainder(CALL_SHAPE, source.declared.multiple_of).any()
    x = _Consecutive(start) if aligned else floats(start, CALL_SIZE)
    got = source(Call("shard", {"x": x} | op.options({}))).outputs["codes"].ravel()
    expected = expected_codes(start, CALL_SIZE, op.format, op.rounding, op.overflow)
    at = np.flatnonzero(got != expected).astype(np.uint32)
    # Most shards lie wholly under or over the format's range, where zeros and NaNs are the right answer.
    at = at[differing(got[at], expected[at], op.format, zeros_intended=True)]
    if not source.declared.total:
        at = at[~unrepresentable((at + np.uint32(start)).view(F32), op.format)]
    return (at + np.uint32(start)).view(F32), got[at], expected[at]


def _described(op: Encode, x: np.ndarray, got: np.ndarray, expected: np.ndarray) -> str:
    codes = (f"0x{int(code):02x} ({number(float(values_of(code, op.format)))})" for code in (got, expected))
    return f"0x{int(x.view(np.uint32)):08x} ({number(float(values_of(x)))}) gives {', not '.join(codes)}"


def _diagnose(result: Result, source: Encoder, op: Encode, shard: Call) -> None:
    """A shard spans two binades, too few to tell one fault from another, so the directed cases join it."""
    judge = EncodeJudge(Result(result.backend, "encode", op.subject), op.format, total=source.declared.total)
    judge.add(shard)
    with suppress(*NO_ANSWER):
        for piece in encode_pieces(op):
            judge.add(source(Call(piece.name, {"x": piece.inputs["x"].ravel()} | op.options({}))))
    for finding in judge.conclude().findings:
        if shard.case in finding.cases:
            result.add_finding(replace(finding, case=shard.case, cases=[shard.case]))


def examine_shard(check: Check) -> None:
    fmt, rounding, overflow, shard = check.subject.split("/")
    op, first = Encode(F32, check.declared.format_named(fmt), rounding, overflow), int(shard, 16) * SHARD_SIZE
    source, case = Encoder(check.backend, fmt), Call(f"sweep/{check.subject}", op.options({}))
    count, offset, earliest, evidence = 0, 0, [], []
    with check.attempt(case):
        for start in range(first, first + SHARD_SIZE, CALL_SIZE):
            x, got, expected = _mismatches(source, op, start)
            if x.size and not count:
                offset = int(x.view(np.uint32)[0]) - first
            count += x.size
            earliest += [_described(op, x[i], got[i], expected[i]) for i in range(min(x.size, SHOWN_MISMATCHES))]
            step = -(-x.size // EVIDENCE_ROWS) | 1  # odd, so as not to keep meeting the same low bits
            evidence.append((x[::step].copy(), got[::step].copy()))
    check.result.observed |= {"mismatches": count, "offset": offset, "first": earliest[:SHOWN_MISMATCHES]}
    if count:
        x, got = map(np.concatenate, zip(*evidence, strict=True))
        _diagnose(check.result, source, op, Call(case.case, {"x": x} | case.inputs, outputs={"codes": got}))
    check.result.settle("exact")
