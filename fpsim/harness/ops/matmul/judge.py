"""The judge of scaled_mm."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from fpsim.golden.cases.products import with_distinct_scales
from fpsim.golden.problems import FLOAT32_BITS
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.calls import LARGE, Call, Violation
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.exhibits import Example, Exhibit, first_place, shown
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.judges import BFLOAT16_STEP, Explained, Judge, by_class
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import MAJOR, is_ordinary, severity_of
from fpsim.harness.hypotheses.patterns import HISTORY
from fpsim.harness.hypotheses.triggers import size_triggers
from fpsim.harness.ops.matmul.diagnosis import diagnose, stage_of
from fpsim.harness.ops.matmul.diagnosis.experiments import kept_bits, resized
from fpsim.harness.ops.matmul.diagnosis.units import unit_cause
from fpsim.harness.ops.matmul.source import Products, multiples, wrong_outputs
from fpsim.quantizer import dequantize
from fpsim.records import Quantized

# Failing cases whose cause is looked for, before the finding stays unclassified.
MOST_DIAGNOSES = 4
# A fault that shows below this in every size does not go by size.
SMALL_SIZE = 128
# Of the right output: more than any accumulator loses on these cases.
GROSS_ERROR = 0.25
SHOWN_COLUMNS = 1056


class ProductJudge(Judge[Call]):
    def __init__(self, result: Result, accumulator_bits: int) -> None:
        super().__init__(result)
        self.bits = accumulator_bits

    def broken_by(self, call: Call) -> list[Violation[Call]]:
        wrong = wrong_outputs(call.inputs["problem"], call.outputs["out"], self.bits)
        return [Violation("product", call, wrong)] if wrong.any() else []

    def laws_tested_by(self, call: Call) -> Iterable[str]:
        return ["product"]

    def coverage(self, call: Call) -> dict[str, Any]:
        problem = call.inputs["problem"]
        options = [f"{problem.out_dtype} output", *(problem.options.keys() - {"out_dtype", "unit"})]
        return dict(zip("MNK", problem.shape, strict=True)) | {
            "options": [*sorted(options), *super().coverage(call)["options"]]
        }

    def passing_verdict(self) -> str:
        return "exact" if self._on_a_unit else "bounded"

    @property
    def _on_a_unit(self) -> bool:
        return any("unit" in call.inputs["problem"].options for call in self.calls)

    def conclude(self, rerun: Any = None) -> Result:
        if rerun and self.calls and not self.violations and not self._on_a_unit:
            with suppress(*NO_ANSWER):
                first = self.calls[0]
                bits = kept_bits(rerun.multiplier(first).plain, with_distinct_scales(first.inputs["problem"].pair))
                self.result.observed["accumulator_bits"] = bits
                if bits is not None and bits < FLOAT32_BITS:
                    self.result.note(f"sums keep {bits} significant bits")
        return super().conclude(rerun)

    def explain(self, violations: list[Violation[Call]], rerun: Products | None) -> Iterable[Explained]:
        if rerun is None:
            return [(unclassified("The product is wrong"), violations)]
        if rerun.afresh(violations[0].call, lambda fresh: not self.broken_by(fresh)):
            return [(HISTORY, violations)]
        stages = defaultdict(list)
        for violation in violations:
            stages[stage_of(rerun.multiplier(violation.call), violation.call.inputs["problem"])].append(violation)
        return by_class(entry for group in stages.values() for entry in self._causes_in(group, rerun))

    def _causes_in(self, failures: list[Violation[Call]], rerun: Products) -> list[Explained]:
        """An accumulator that costs low bits does not explain what is badly wrong elsewhere."""
        cause, failures = self._first_cause(failures, rerun)
        gross = [failure for failure in failures if self._error(failure).max() > GROSS_ERROR]
        if cause.fault != "accumulator" or not gross or failures[0] in gross:
            return [(cause, failures)]
        other, gross = self._first_cause(gross, rerun, narrow_sums_known=True)
        if other.fault == "overflow":  # the same narrow type, in the partial sums of blocks or in the running sum
            blockwise = failures[0].call.inputs["problem"].a.recipe.scheme.block[1]
            return [(other if blockwise else cause, gross + [failure for failure in failures if failure not in gross])]
        if other.fault == "unclassified":
            return [(cause, failures)]
        return [(other, gross), (cause, [failure for failure in failures if failure not in gross])]

    @staticmethod
    def _first_cause(failures: list[Violation[Call]], rerun: Products, narrow_sums_known: bool = False) -> Explained:
        """From the first failure whose cause can be told. A ragged K shows many faults obliquely, so it comes late."""
        failures = sorted(failures, key=lambda f: (LARGE in f.call.tags, f.call.inputs["problem"].shape[2] % 16 != 0))
        for failure in failures[:MOST_DIAGNOSES]:
            run, problem = rerun.multiplier(failure.call), failure.call.inputs["problem"]
            cause = unit_cause(run, problem) if "unit" in problem.options else diagnose(run, problem, narrow_sums_known)
            if cause:
                return cause, [failure, *(other for other in failures if other is not failure)]
        return unclassified("The product is wrong"), failures

    @staticmethod
    def _error(violation: Violation[Call]) -> np.ndarray:
        """Of the wrong outputs, relatively."""
        got, expected = violation.call.outputs["out"], violation.call.inputs["problem"].expected
        return np.nan_to_num(np.abs(values_of(got) / values_of(expected) - 1)[violation.wrong], nan=np.inf)

    def severity(self, violation: Violation[Call]) -> str:
        if not violation.wrong.ndim:
            return MAJOR
        problem = violation.call.inputs["problem"]
        left, right = (is_ordinary(np.abs(dequantize(q)).max(axis=1)) for q in (problem.a, problem.b))
        step = max(BFLOAT16_STEP, float(ml_dtypes.finfo(problem.out_dtype).eps))
        return severity_of(np.outer(left, right)[violation.wrong], self._error(violation) <= step)

    def trigger(self, violations: list[Violation[Call]], rerun: Products | None) -> Iterator[str]:
        call, problem = violations[0].call, violations[0].call.inputs["problem"]
        if (
            rerun is None
            or not violations[0].wrong.ndim
            or "unit" in problem.options
            or call.inputs.keys() != {"problem"}
        ):
            return
        run = rerun.multiplier(call)
        with suppress(*NO_ANSWER):
            for option in problem.options:
                shared = all(option in violation.call.inputs["problem"].options for violation in violations)
                if shared and run.passes(problem.but(**{option: None})):
                    yield f"{problem.out_dtype} output" if option == "out_dtype" else option
            plain = (
                violation.call.inputs["problem"]
                for violation in violations
                if not violation.call.inputs["problem"].options
            )
            if max(problem.shape) < SMALL_SIZE or any(max(other.shape) < SMALL_SIZE for other in plain):
                return
            # A fault of rounding shows on some values only, which a bisection would take for a size.
            if violations[0].severity == MAJOR and not run.passes(resized(problem, problem.shape)):
                rows, columns = multiples(rerun.declared, problem.pair)
                steps = (rows, rows, int(np.lcm(columns, problem.a.recipe.scheme.block[1] or 16)))
                yield "M = {}, N = {}, K = {}".format(*problem.shape)
                yield from size_triggers(
                    lambda shape: not run.passes(resized(problem, shape)), problem.shape, steps, "MNK"
                )

    def example(self, cause: Cause, violation: Violation[Call], rerun: Any) -> Example:
        problem = violation.call.inputs["problem"]
        given: Exhibit = {"shape": "M = {}, N = {}, K = {}".format(*problem.shape)}
        if not violation.wrong.ndim:
            return Example(given)
        row, column = first_place(violation.wrong)
        given |= _row("a", problem.a, row) | _row("b", problem.b, column)
        for name, value in problem.options.items():
            given[name] = shown(value[column] if name == "bias" else value) if isinstance(value, np.ndarray) else value
        given |= {"unit": str(given["unit"])} if "unit" in given else {}
        got, expected = ({"out": shown(out[row, column])} for out in (violation.call.outputs["out"], problem.expected))
        return Example(given, got, expected)


def _row(name: str, q: Quantized, row: int) -> Exhibit:
    scheme = q.recipe.scheme
    scales = q.scales if scheme.per_tensor else q.scales[row // (scheme.block[0] or 1)]
    exhibit = {
        name: shown(q.codes[row, :SHOWN_COLUMNS], scheme.element),
        f"{name}_scales": shown(scales, scheme.scale_format),
    }
    return exhibit | ({} if q.global_scale is None else {f"{name}_global_scale": shown(q.global_scale)})
