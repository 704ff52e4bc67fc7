"""The rows of each operation as calls, and the judge that takes them."""

from collections.abc import Callable, Iterator

from fpsim.golden.model import Case
from fpsim.golden.rows.layout import Table
from fpsim.golden.rows.ops import Decode, Dequantize, Encode, Op, Quantize
from fpsim.harness.core.calls import BULK, Call, tags
from fpsim.harness.core.judges import Judge
from fpsim.harness.core.results import Result
from fpsim.harness.ops.casts.judge import DecodeJudge, EncodeJudge
from fpsim.harness.ops.dequantize.call import Dequantization
from fpsim.harness.ops.dequantize.judge import DequantizeJudge
from fpsim.harness.ops.matmul.judge import DotJudge
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.harness.ops.quantize.cases import tags_of
from fpsim.harness.ops.quantize.judge import QuantizeJudge
from fpsim.harness.ops.quantize.readings import dialects_like


def judge_for(op: Op, result: Result) -> Judge:
    if isinstance(op, Quantize):
        return QuantizeJudge(result, op.recipe, dialects_like(op.recipe))
    judges: dict[str, Callable[[Result], Judge]] = {
        "encode": EncodeJudge,
        "decode": DecodeJudge,
        "dequantize": DequantizeJudge,
        "dot": DotJudge,
    }
    return judges[op.name](result)


def calls_of(op: Op, piece: Case, got: Table) -> Iterator[tuple[slice, Call]]:
    """Each with the rows that it was read from."""
    given, case, every = piece.inputs, f"{op}/{piece.name}", slice(None)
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
    else:
        expected = {"out": op.answer(given)["out"].ravel()}
        yield every, Call(case, op.arguments(given), facts, expected, outputs={"out": got["out"].ravel()})
