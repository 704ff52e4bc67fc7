"""Rows as calls, the judge that takes them, and the part of a check that runs a device's rows."""

from collections.abc import Iterator

from fpsim.golden.model import Case
from fpsim.golden.rows.layout import Table, length
from fpsim.golden.rows.ops import Blockwise, Decode, Dequantize, Dot, Encode, FixedDot, Op, Quantize
from fpsim.golden.rows.stream import Stream
from fpsim.harness.core.calls import BULK, Call, tags
from fpsim.harness.core.judges import Judge
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import SEVERITIES
from fpsim.harness.ops.arithmetic.judge import ArithmeticJudge
from fpsim.harness.ops.casts.judge import DecodeJudge, EncodeJudge
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.dequantize.call import Dequantization
from fpsim.harness.ops.dequantize.judge import DequantizeJudge
from fpsim.harness.ops.matmul.dot_judge import DotJudge
from fpsim.harness.ops.matmul.fixed_judge import FixedDotJudge
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.harness.ops.quantize.cases import tags_of
from fpsim.harness.ops.quantize.judge import QuantizeJudge
from fpsim.harness.ops.quantize.readings import dialects_like
from fpsim.harness.sources.declarations import Declarations, subject_name
from fpsim.harness.sources.fitting import require_dtype


def judge_for(op: Op, result: Result, *, total: bool = False) -> Judge:
    if isinstance(op, Encode | Decode):
        return (EncodeJudge if isinstance(op, Encode) else DecodeJudge)(result, op.format, total=total)
    if isinstance(op, Quantize):
        return QuantizeJudge(result, op.recipe, dialects_like(op.recipe), total=total)
    if isinstance(op, Dequantize):
        return DequantizeJudge(result, total=total)
    if isinstance(op, Dot):
        return DotJudge(result, op)
    return FixedDotJudge(result, op) if isinstance(op, FixedDot) else ArithmeticJudge(result, op, total=total)


def calls_of(op: Op, piece: Case, got: Table, case: str) -> Iterator[tuple[slice, Call]]:
    """Each with the rows that it was read from."""
    given, every = piece.inputs, slice(None)
    facts = tags_of(piece) | tags(**{BULK: not piece.catches})
    if isinstance(op, Encode):
        yield (
            every,
            Call(case, {"x": given["x"].ravel()} | op.options(given), facts, outputs={"codes": got["code"].ravel()}),
        )
    elif isinstance(op, Decode):
        yield every, Call(case, {"codes": given["code"].ravel()}, facts, outputs={"values": got["value"].ravel()})
    elif isinstance(op, Quantize):
        for rows, scale in op.runs(given):
            inputs = {"x": op.tensor(given["x"][rows]), "global_scale": scale}
            yield rows, Quantization(case, inputs, facts, outputs={"q": op.quantized(got, rows, scale)})
    elif isinstance(op, Dequantize):
        for rows, scale in op.runs(given):
            outputs = {"values": op.tensor(got["values"][rows])}
            yield rows, Dequantization(case, {"q": op.quantized(given, rows, scale)}, facts, outputs=outputs)
    elif isinstance(op, Dot):
        expected = {"out": op.answer(given)["out"].ravel()}
        yield every, Call(case, op.arguments(given), facts, expected, outputs={"out": got["out"].ravel()})
    else:
        yield every, Call(case, given, facts, op.answer(given), outputs=got)


def further_checks(declared: Declarations) -> list[tuple[str, str]]:
    """Those that a device's formats and recipes do not already lead to."""
    return [(op.name, op.subject) for op in declared.row_ops if op.name in ("dot", "arithmetic")]


def is_rows_alone(check: Check) -> bool:
    """Whether no function of the backend stands behind this check."""
    further = (check.operation.name, check.subject) in further_checks(check.declared)
    return further and check.subject not in check.operation.subjects_of(check.declared)


def _listed_for(check: Check) -> list[Op]:
    """If the user names a dialect that the program does not, the others of its scheme stand in."""
    listed = check.declared.row_ops
    ops = [
        op for op in listed if (subject_name(op.subject) if isinstance(op, Blockwise) else op.subject) == check.subject
    ]
    if not ops:
        ops = [op for op in listed if isinstance(op, Blockwise) and str(op.scheme) == check.subject.partition(":")[0]]
    return [op for op in ops if op.name == check.operation.name]


def examine(check: Check) -> None:
    """Gives a device every row that `fpsim gen` would, so that a check never sees less than `fpsim verify`."""
    for op in _listed_for(check):
        _merge(_verified(check, op), check.result)


def _verified(check: Check, op: Op) -> Result:
    judge, before = judge_for(op, Result(check.backend.name, op.name, check.subject)), check.result.checked
    for piece in Stream(op).pieces():
        case = check.case(f"rows/{str(op).partition('/')[2]}/{piece.name}", {})
        if check.wants(case.case) and length(piece.inputs):
            with check.attempt(case):
                if isinstance(op, Encode | Quantize):
                    require_dtype(check.declared, op.dtype)
                got = check.backend.request("answer_rows", op, piece.inputs).value
                for _, call in calls_of(op, piece, got, case.case):
                    judge.add(call)
    judge.result.checked = check.result.checked - before
    return judge.conclude()


def _merge(rows: Result, result: Result) -> None:
    """A class that both have shown is one fault, reported where it is worst. Each flag is a fault of its own."""
    earlier = list(result.findings)
    for finding in rows.findings:
        if same := next((found for found in earlier if found.fault == finding.fault != "flags"), None):
            earlier.remove(same)
            result.findings.remove(same)
            finding, other = sorted((same, finding), key=lambda found: SEVERITIES.index(found.severity))
            finding.cases += other.cases
            finding.lesser_cases += other.lesser_cases if other.severity == finding.severity else other.cases
        result.add_finding(finding)
    for name, count in rows.tested.items():
        result.tested[name] = result.tested.get(name, 0) + count
    for reason, count in rows.unchecked.items():
        result.decline(reason, count)
    result.cover(rows.covered)
    result.dialect = result.dialect or (rows.dialect if result.verdict == "unsupported" else None)
    result.settle(rows.verdict if result.verdict in ("unsupported", "exact") and rows.checked else result.verdict)
