"""run_collective: what each rank ends with."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.golden.cases.wire import RANKS, by_name, by_rank
from fpsim.golden.store import shipped
from fpsim.harness.core.bits import as_array, same, values_of
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.errors import BackendError
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.judges import ArrayJudge
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.wire.codecs import codecs, dtype_cause
from fpsim.harness.sources.live import LiveSource
from fpsim.records.wire import FORWARD
from fpsim.wire import run_collective

# Of the largest value: a few float32 roundings, and one rounding to FP8.
FLOAT32_ERROR, FP8_ERROR = 2.0**-21, 2.0**-3


def cases(check: Check) -> Iterator[Call]:
    """On the first codec declared, and on the last, which by custom is a block recipe."""
    declared = codecs(check.declared)
    for codec in dict.fromkeys([declared[0], declared[-1]]):
        for case in shipped().cases("run_collective", check.subject):
            for variant in case.variants:
                options: dict[str, Any] = variant.options | {"codec": codec}
                expected = variant.outputs
                if codec != FORWARD:
                    expected = by_name(run_collective(check.subject, by_rank(case.inputs), **options))
                yield check.golden(case, options, expected, f".{codec}.{options['output_dtype']}")


class Ranks(LiveSource[Call]):
    def __call__(self, case: Call) -> Call:
        inputs = case.inputs
        options = {name: inputs[name] for name in ("row_dim", "output_dtype") if inputs[name] != "float32"}
        reply = self.backend.request("run_collective", self.subject, by_rank(inputs), inputs["codec"], **options)
        ranks = reply.value
        if (
            not isinstance(ranks, list | tuple)
            or len(ranks) != RANKS
            or by_name(list(ranks)).keys() != case.expected.keys()
        ):
            raise BackendError(f"returned {type(ranks).__name__}, not a result for each of {RANKS} ranks")
        return Call.answering(case, {name: as_array(x) for name, x in by_name(list(ranks)).items()}, reply.side_effect)


class CollectiveJudge(ArrayJudge):
    def _passed(self, tag: str, like: Call) -> bool:
        """Whether the case that catches this class is right in float32, under the same codec."""
        failing = {violation.call for violation in self.violations}
        return any(
            tag in call.tags and call.inputs["codec"] == like.inputs["codec"] and call not in failing
            for call in self.calls
        )

    def cause(self, violation: Violation[Call], rerun: Any) -> Cause:
        call, name, rank = violation.call, self.result.subject, violation.law
        got, expected = call.outputs[rank], call.expected[rank]
        if got.dtype != expected.dtype:
            return dtype_cause(got, expected)
        if "ragged" in call.tags and self._passed("rank-scale", call):
            return Cause("ragged", f"{name} is wrong for shards that are uneven, empty or not whole rows.")
        if got.shape != expected.shape:
            return unclassified(f"{rank} has shape {list(got.shape)}, not {list(expected.shape)}")
        if name in ("all_gather", "all_reduce") and not all(same(x, got) for x in call.outputs.values()):
            return Cause("rank-scale", f"Ranks end {name} with different bits: not all decode the same messages alike.")
        error = np.abs(values_of(got) - values_of(expected)).max() / np.abs(values_of(expected)).max()
        if error <= FLOAT32_ERROR:
            return Cause(
                "operation-order", "Results are off in their low bits, as when ranks are summed in another order."
            )
        if got.itemsize == 2 and self._passed("rank-scale", call):
            return Cause(
                "double-rounding", f"{name} is right in float32, but in {got.dtype} it is not that result rounded once."
            )
        if self._passed("unclassified", call):  # the case whose ranks have equal maxima
            return Cause(
                "rank-scale", f"{name} is right only while all ranks have one amax, as when a scale is another rank's."
            )
        if error <= FP8_ERROR:
            return Cause(
                "rank-scale", f"{name} is off by a rounding, as when a rank keeps its own shard and does not decode it."
            )
        return unclassified(f"{name} is wrong even for ranks of equal amax")
