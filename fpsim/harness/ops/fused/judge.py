"""The judge of a fused kernel's calls."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.harness.core.bits import values_of
from fpsim.harness.core.calls import LARGE, Violation
from fpsim.harness.core.exhibits import Example, first_place, shown
from fpsim.harness.core.findings import Cause
from fpsim.harness.core.judges import BFLOAT16_STEP, SHOWN_ELEMENTS, Explained, Judge
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import EDGE, MAJOR, MINOR
from fpsim.harness.hypotheses.triggers import only_some
from fpsim.harness.ops.fused import laws
from fpsim.harness.ops.fused.call import FusedCall
from fpsim.harness.ops.fused.diagnosis import causes
from fpsim.harness.ops.fused.diagnosis.chains import CloserLook, is_telling, look_closer
from fpsim.harness.ops.fused.intervals import Chain, lawful
from fpsim.harness.ops.quantize import harm
from fpsim.harness.ops.quantize.call import PIECE_ELEMENTS
from fpsim.harness.ops.quantize.laws import padding_of
from fpsim.records import Packed

Broken = list[Violation[FusedCall]]
_LIMITS = "codes are judged on intervals, so a tie rule or an order of operations in the quantizer does not show"


class FusedJudge(Judge[FusedCall]):
    """`chain` is the chain of roundings that the backend declares, if it does."""

    def __init__(self, result: Result, chain: Chain | None = None) -> None:
        super().__init__(result)
        self.chain = chain
        self._closer = CloserLook()

    def add(self, call: FusedCall) -> Broken:
        if "period" in call.inputs:
            self.result.cover(self.coverage(call))
            return next(filter(None, map(self.add, call.distinct_parts())), [])
        found = super().add(call)
        if call.size > PIECE_ELEMENTS:
            call.forget()
        return found

    def broken_by(self, call: FusedCall) -> Broken:
        broken = laws.broken_laws(call, lawful(call.formula, call))
        if "residual" in call.outputs:
            broken["residual"] = laws.wrong_residual(call)
        found = [Violation(law, call, wrong) for law, wrong in broken.items() if wrong.any()]
        stored = call.outputs["stored"]
        for part, (padding, filler) in (padding_of(stored) if isinstance(stored, Packed) else {}).items():
            if (stray := padding[padding != filler]).size:
                detail = f"The padding of the {part} is not {filler or 'zero'}: it holds 0x{stray[0]:02x}"
                found.append(Violation("padding", call, detail=detail))
        return found

    def laws_tested_by(self, call: FusedCall) -> Iterator[str]:
        yield from laws.LAWS
        yield call.producer.kind
        if "residual" in call.outputs:
            yield "residual"
        if self.chain and is_telling(call):
            yield "chain"

    def is_ordinary(self, call: FusedCall) -> bool:
        return "edge" not in call.tags and call.answer.tensor_amax > 0

    def coverage(self, call: FusedCall) -> dict[str, Any]:
        return super().coverage(call) | {"columns": call.q.shape[-1]}

    def passing_verdict(self) -> str:
        return "bounded"

    @np.errstate(all="ignore")
    def conclude(self, rerun: Any = None) -> Result:
        """Answers that keep the laws are held against tighter intervals, which name their chain or a slight fault."""
        spoiled = {violation.call for violation in self.violations if violation.law in laws.LAWS}
        if not any(call.is_plain for call in spoiled):
            self._closer = look_closer([call for call in self.calls if call not in spoiled], self.chain)
            self.violations += self._grade(self._closer.violations)
            self.result.observed |= self._closer.observed
            self.result.notes += [*self._closer.notes, _LIMITS] if self.calls else []
        return super().conclude(rerun)

    def explain(self, violations: Broken, rerun: Any) -> Iterable[Explained]:
        if self._closer.cause:
            yield self._closer.cause, self._closer.violations
        yield from causes([v for v in violations if v not in self._closer.violations], self.calls, rerun)

    def severity(self, violation: Violation[FusedCall]) -> str:
        call, wrong = violation.call, violation.wrong
        if "edge" in call.tags:
            return EDGE
        if violation.law == "residual":
            exact = call.operands["x"] + call.operands["residual"]
            slight = np.abs(values_of(call.outputs["residual"]) - exact) <= BFLOAT16_STEP * np.abs(exact)
            return MINOR if slight[wrong].all() else MAJOR
        return harm.severity(replace(violation, call=call.answer), call.dialects[0])  # type: ignore[arg-type]

    def trigger(self, violations: Broken, rerun: Any) -> Iterator[str]:
        failing = list(dict.fromkeys(violation.call for violation in violations))
        if all(LARGE in call.tags for call in failing):
            yield failing[0].part or f"shape {list(failing[0].inputs['x'].shape)}"
        yield from only_some(
            failing, self.calls, lambda call: "a caller's global scale" if "given" in call.tags else None
        )
        yield from only_some(
            failing, self.calls, lambda call: "NaN or infinity in a row" if "edge" in call.tags else None
        )
        # Other dtypes have one case each, so passing those says little of the usual one.
        usual = self.calls[0].dtype
        yield from only_some(failing, self.calls, lambda call: None if call.dtype == usual else call.dtype.name)

    def example(self, cause: Cause, violation: Violation[FusedCall], rerun: Any) -> Example:
        """A run of a row, from its first wrong element."""
        call, answer = violation.call, violation.call.answer
        if not violation.wrong.ndim:
            return Example({"shape": str(list(call.inputs["x"].shape))})
        *row, column = first_place(violation.wrong)
        run: tuple = (*row, slice(column, column + SHOWN_ELEMENTS // 2))
        given = {"at": f"{[*row, column]} of {list(violation.wrong.shape)}", **_inputs_shown(call, run)}
        if violation.law == "residual":
            got, exact = call.outputs["residual"], call.operands["x"] + call.operands["residual"]
            return Example(given, {"residual": shown(got[run])}, {"residual": shown(exact[run].astype(got.dtype))})
        height, width = answer.scheme.block
        block = (*row[:-1], row[-1] // height if height else 0, column // width if width else 0)
        block = () if answer.scheme.per_tensor else block
        reference = answer.under(answer.reference())
        got, expected = (
            {"values": shown(side.values[run].astype(np.float32))} | side.exhibit(run, block)
            for side in (answer, reference)
        )
        return Example(given | {"y": shown(answer.x[run])}, got, expected)


def _inputs_shown(call: FusedCall, run: tuple) -> dict[str, Any]:
    x, inputs, formula = call.inputs["x"], call.inputs, call.formula
    if call.producer.kind == "gate":
        return {name: shown(half[run]) for name, half in zip(("gate", "up"), formula.split(x), strict=True)}  # type: ignore[attr-defined]
    exhibit: dict[str, Any] = {name: shown(inputs[name][run]) for name in ("x", "residual") if name in inputs}
    exhibit |= {name: shown(inputs[name][run[-1]]) for name in ("weight", "bias") if name in inputs}
    if "eps" in inputs:
        row = call.operands["x"][run[:-1]] + (call.operands["residual"][run[:-1]] if "residual" in inputs else 0)
        exhibit |= {"eps": f"{inputs['eps']:g}", "row RMS": f"{np.sqrt(np.square(row).mean()):.4g}"}
    return exhibit
