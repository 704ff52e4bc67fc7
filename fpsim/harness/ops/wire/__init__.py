"""Quantized messages, and collectives over ranks of unequal amax."""

from fpsim.harness.ops.check import Operation, examination
from fpsim.harness.ops.wire import collectives, decoding, encoding
from fpsim.harness.ops.wire.codecs import codecs
from fpsim.records.wire import COLLECTIVES

OPERATIONS = [
    Operation("wire_encode", codecs, examination(encoding.cases, encoding.Sender, encoding.MessageJudge), ("CODECS",)),
    Operation("wire_decode", codecs, examination(decoding.cases, decoding.Receiver, decoding.ValuesJudge)),
    Operation(
        "run_collective",
        lambda declared: COLLECTIVES,
        examination(collectives.cases, collectives.Ranks, collectives.CollectiveJudge),
    ),
]
