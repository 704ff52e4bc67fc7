"""The judge of a dequantizer's calls."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from fpsim.blocks import block_amax
from fpsim.golden.cases.sizes import sized_codes
from fpsim.harness.core.bits import differing, same
from fpsim.harness.core.calls import LARGE, Violation
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.exhibits import Example, first_place, number, shown
from fpsim.harness.core.findings import Cause
from fpsim.harness.core.judges import Explained, Judge, by_class
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import MAJOR, is_ordinary, severity_of, worst
from fpsim.harness.hypotheses.patterns import HISTORY, stride_cause
from fpsim.harness.hypotheses.triggers import only_some, size_triggers
from fpsim.harness.ops.dequantize.call import Dequantization
from fpsim.harness.ops.dequantize.diagnosis import Pick, product_cause
from fpsim.harness.ops.quantize.call import block_exhibit
from fpsim.harness.ops.quantize.examples import part_at

Broken = list[Violation[Dequantization]]

# By tag, the laws under which a call must have its twin's very bits.
_REPEATS = {"state": "purity", "stride": "strides", "layout": "layout", "padding": "padding"}
_CAUSES = {
    "layout": Cause("scale-index", "Scales in their layout give other values than the same ones in row-major order."),
    "padding": Cause("padding", "The values change with the bytes in the padding of the scales."),
    "dialect": Cause("operation-order", "The values are lawful, but not the declared dialect's bits.", "dialect"),
}


def _numbers(call: Dequantization) -> np.ndarray:
    return call.judged & np.isfinite(call.exact)


def _specials(call: Dequantization) -> np.ndarray:
    return call.judged & ~np.isfinite(call.exact)


def _accounts_for(group: Broken, other: Violation[Dequantization]) -> bool:
    failures = [failure for failure in group if failure.law == "product" and failure.rank[0] <= other.rank[0]]
    if other.law == "range":  # which any wrong product reaches, if it is far enough off
        return bool(failures)
    return any(other.law == "dialect" or failure.call.is_plain for failure in failures)


def _narrow_output(call: Dequantization) -> str | None:
    return None if call.out.dtype == np.float32 else f"{call.out.dtype} output"


def _own_cause(violation: Violation[Dequantization]) -> Cause:
    if violation.law != "range":
        return _CAUSES[violation.law]
    call, place = violation.call, first_place(violation.wrong)
    seen = f"{number(call.exact[place])} gives {number(call.got[place])}"
    if abs(call.exact[place]) < 1:
        return Cause("subnormal", f"A value below {call.out.dtype}'s normal range is not rounded or flushed: {seen}.")
    return Cause("overflow", f"A value beyond {call.out.dtype}'s range is not infinite or saturated: {seen}.")


class DequantizeJudge(Judge[Dequantization]):
    def __init__(self, result: Result, *, total: bool = False) -> None:
        super().__init__(result, total=total)
        self._exact = True

    def add(self, call: Dequantization) -> Broken:
        found = super().add(call)
        self._exact = self._exact and (bool(call.twin) or not self._departures(call).any())
        return found

    @np.errstate(all="ignore")
    def _departures(self, call: Dequantization) -> np.ndarray:
        """From the simulator's bits, which its own tests hold to the law."""
        if "departures" not in call.outputs:
            unlike = differing(call.out, call.reference(), zeros_intended=True)
            for piece, rows in call.pieces() if unlike.any() and not self.total else ():
                unlike[rows] &= (piece.judged & ((piece.got != 0) | (piece.exact != 0))) | piece.strays
            call.outputs["departures"] = unlike if unlike.any() else np.False_
        return call.outputs["departures"]

    def broken_by(self, call: Dequantization) -> Broken:
        for tag, law in _REPEATS.items():
            if call.twin and tag in call.tags:
                wrong = differing(call.out, call.twin.outputs["values"], zeros_intended=True)
                detail = "The same input gives another result the second time"
                return [Violation(law, call, wrong, detail)] if wrong.any() else []
        if not (departures := self._departures(call)).any():
            return []
        if (wrong := np.concatenate([piece.wrong for piece, _ in call.pieces()])).any():
            return [Violation("product", call, wrong)]
        if (strays := np.concatenate([piece.strays for piece, _ in call.pieces()])).any():
            return [Violation("range", call, strays)]
        return [Violation("dialect", call, departures)] if ":" in self.result.subject else []

    def laws_tested_by(self, call: Dequantization) -> Iterable[str]:
        return ["product", "dialect"]

    def passing_verdict(self) -> str:
        return "exact" if self._exact else "lawful"

    def explain(self, violations: Broken, rerun: Any) -> Iterable[Explained]:
        failures = [violation for violation in violations if violation.law == "product"]
        if failures and rerun and rerun.afresh(failures[0].call.but(), lambda fresh: self._mends(failures[0], fresh)):
            return [(HISTORY, violations)]
        explained = list(self._product_causes(failures, rerun))
        for violation in violations:
            if violation.law == "strides":
                explained.append((stride_cause(violation.call.inputs["view"]), [violation]))
            elif violation.law != "product":
                # Wrong values upset the other trials too, but only an equal or worse fault stands for theirs.
                suspects = [entry for entry in explained if _accounts_for(entry[1], violation)]
                explained.append((suspects[0][0] if suspects else _own_cause(violation), [violation]))
        return by_class(explained)

    def _mends(self, failure: Violation[Dequantization], fresh: Dequantization) -> bool:
        return not same(fresh.out, failure.call.out) and not self.broken_by(fresh)

    def _product_causes(self, failures: Broken, rerun: Any) -> Iterator[Explained]:
        """Calls that are slightly wrong are told apart from those that are badly wrong, if the plain ones are such."""
        calls = [call for call in self.calls if not call.tags & _REPEATS.keys()]
        specials, numbers = (self._part_of(failures, among) for among in (_specials, _numbers))
        if specials and numbers and all(self._measured(failure)[1] for failure in numbers):
            yield product_cause(calls, numbers, rerun, _numbers), numbers
            yield product_cause(calls, specials, rerun, _specials), specials
            return
        gross = [failure for failure in failures if not self._measured(failure)[1]]
        slight = [failure for failure in failures if failure not in gross]
        if gross and slight and not any(failure.call.is_plain and failure.severity == MAJOR for failure in gross):
            others = [call for call in calls if call not in {failure.call for failure in gross}]
            lesser, other = product_cause(others, slight, rerun), product_cause([f.call for f in gross], gross, rerun)
            if (
                other.fault in ("special-value", "zero-collapse", "overflow")
                or worst(failure.severity for failure in gross) == MAJOR
            ):
                yield from ((other, gross), (lesser, slight))
                return
        if failures:
            yield product_cause(calls, failures, rerun), failures

    def _part_of(self, failures: Broken, among: Pick) -> Broken:
        masks = (np.concatenate([among(piece) for piece, _ in failure.call.pieces()]) for failure in failures)
        parts = [Violation(f.law, f.call, f.wrong & mask) for f, mask in zip(failures, masks, strict=True)]
        return self._grade([part for part in parts if part.wrong.any()])

    def severity(self, violation: Violation[Dequantization]) -> str:
        return self._measured(violation)[0] if violation.wrong.ndim else MAJOR

    @staticmethod
    def _measured(violation: Violation[Dequantization]) -> tuple[str, bool]:
        """The severity, and whether every error is less than the smallest step between two codes."""
        severities, all_slight = [], True
        for piece, rows in violation.call.pieces():
            if (wrong := violation.wrong[rows]).any():
                finite = np.nan_to_num(piece.exact, nan=0, posinf=0, neginf=0).astype(np.float32)
                ordinary = piece.spread(is_ordinary(block_amax(finite, piece.scheme))) & np.isfinite(piece.exact)
                step = 2.0 ** -(piece.scheme.element.mantissa_bits + 1)
                slight = (np.abs(piece.got - piece.exact) <= step * np.abs(piece.exact))[wrong]
                severities.append(severity_of(ordinary[wrong], slight))
                all_slight &= bool(slight.all())
                if severities[-1] == MAJOR:
                    break
        return worst(severities), all_slight

    def trigger(self, violations: Broken, rerun: Any) -> Iterator[str]:
        failing, first = [violation.call for violation in violations], violations[0].call
        if violations[0].law != "product":
            return
        with suppress(*NO_ANSWER):
            for words in only_some(failing, self.calls, _narrow_output):
                if not (rerun and self.broken_by(rerun(first.but(dtype="float32")))):
                    yield words
        if rerun and all(LARGE in call.tags for call in failing):
            yield f"shape {list(first.q.shape)}"

            def fails_at(shape: tuple[int, ...]) -> bool:
                return bool(self.broken_by(rerun(first.but(q=sized_codes(first.q.recipe, shape)))))

            steps = (first.scheme.block[0] or 1, first.scheme.block[1] or 1)
            yield from size_triggers(fails_at, first.q.shape, steps, ("rows", "columns"))

    def example(self, cause: Cause, violation: Violation[Dequantization], rerun: Any) -> Example:
        call = violation.call
        if not violation.wrong.ndim:
            return Example({"codes": f"{call.scheme.element}{list(call.q.shape)}"})
        elements, scale = part_at(call.scheme, violation.wrong)
        expected = call.twin.outputs["values"] if call.twin and violation.law in _REPEATS.values() else call.reference()
        got, right = ({"values": shown(values[elements])} for values in (call.out, expected))
        return Example(block_exhibit(call.q, elements, scale), got, right)
