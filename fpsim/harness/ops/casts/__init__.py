"""encode and decode: every bit, against the vectors and against the simulator on larger inputs."""

from fpsim.harness.ops.casts import cases
from fpsim.harness.ops.casts.judge import DecodeJudge, EncodeJudge
from fpsim.harness.ops.casts.observations import observe
from fpsim.harness.ops.casts.source import Decoder, Encoder
from fpsim.harness.ops.casts.sweep import examine_shard
from fpsim.harness.ops.check import Check, Operation
from fpsim.harness.sources.declarations import Declarations


def _examine_encode(check: Check) -> None:
    source = Encoder(check.backend, check.subject)
    judge = EncodeJudge(check.result, source.format, total=check.declared.total)
    for group in cases.golden_groups(check):
        with check.attempt(*group):
            for call in source.together(group):
                judge.add(call)
    check.run(cases.larger_encodings(check, source.first_policy()), source, judge)
    observe(judge)
    judge.conclude(source)


def _examine_decode(check: Check) -> None:
    source = Decoder(check.backend, check.subject)
    judge = DecodeJudge(check.result, source.format, total=check.declared.total)
    check.run(cases.decodings(check), source, judge)
    judge.conclude(source)


def _formats(declared: Declarations) -> list[str]:
    return [fmt.name for fmt in declared.formats]


OPERATIONS = [
    Operation("encode", _formats, _examine_encode),
    Operation("decode", _formats, _examine_decode),
    # No backend has subjects here in an ordinary run: conformance/sweep supplies them.
    Operation("sweep", lambda declared: (), examine_shard),
]
