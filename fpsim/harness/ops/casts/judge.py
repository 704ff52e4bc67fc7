"""The judges of encode and decode. A cast is elementwise, so the elements of all its calls are pooled."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fpsim.codec import decode, encode
from fpsim.harness.core.bits import differing, values_of
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.exhibits import Example, shown
from fpsim.harness.core.findings import Cause
from fpsim.harness.core.judges import Explained, Judge
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import is_ordinary, severity_of, within_one_code
from fpsim.harness.hypotheses.decoding import decoding_causes
from fpsim.harness.hypotheses.encoding import Encodings, encoding_causes
from fpsim.harness.hypotheses.formats import siblings
from fpsim.harness.hypotheses.patterns import stride_cause, wrapped_offset
from fpsim.harness.hypotheses.triggers import only_some
from fpsim.harness.ops.casts.source import options_of
from fpsim.records import Format

# No kernel takes more elements than this in one step.
LONGEST_TAIL = 128


def unrepresentable(x: np.ndarray, fmt: Format) -> np.ndarray:
    """NaN in a format without one, zero in a format without one, and a sign in a format without one.

    Libraries lawfully differ there.
    """
    wide = values_of(x)
    lacking = np.signbit(wide) & ~np.isnan(wide) | (wide == 0) & (not fmt.subnormals)
    return (np.isnan(wide) & (fmt.nan_code is None)) | (lacking & (not fmt.signed))


class _CastJudge(Judge[Call]):
    """`given` and `answer` name the input and the output; the one called "codes" is in the subject's format."""

    given: str
    answer: str

    def __init__(self, result: Result, fmt: Format, *, total: bool = False) -> None:
        super().__init__(result, total=total)
        self.format = fmt

    def _format_of(self, name: str) -> Format | None:
        return self.format if name == "codes" else None

    @abstractmethod
    def _simulated(self, call: Call) -> np.ndarray: ...

    @abstractmethod
    def _by_value(self, calls: list[Call]) -> Iterator[Explained]: ...

    def expected(self, call: Call) -> np.ndarray:
        if call.twin is not None:
            return call.twin.outputs[self.answer]
        if not call.expected:
            call.expected = {self.answer: self._simulated(call)}
        return call.expected[self.answer]

    def wrong(self, call: Call) -> np.ndarray:
        # One case may hold only values that round to zero; the others do not.
        got = call.outputs[self.answer]
        return differing(got, self.expected(call), self._format_of(self.answer), zeros_intended=True)

    def laws_tested_by(self, call: Call) -> Iterable[str]:
        return ["strides" if call.twin else "bits"]

    def broken_by(self, call: Call) -> list[Violation[Call]]:
        wrong = self.wrong(call)
        return [Violation("strides" if call.twin else "bits", call, wrong)] if wrong.any() else []

    def explain(self, violations: list[Violation[Call]], rerun: Any) -> Iterator[Explained]:
        if views := [violation for violation in violations if violation.law == "strides"]:
            yield stride_cause(views[0].call.inputs["view"]), views
        failures = [violation for violation in violations if violation.law == "bits"]
        if failures and (cause := self._by_place(failures)):
            yield cause, failures
        elif failures:
            for cause, group in self._by_value([call for call in self.calls if call.twin is None]):
                yield cause, self._plainest_first(group)

    def _by_place(self, failures: list[Violation[Call]]) -> Cause | None:
        """Faults that go by where an element is, not by its value."""
        if not any(call.outputs[self.answer].any() for call in self.calls):
            return Cause("unwritten", "Every result is zero: the output is never written.")
        if len(failures) > 1 and all(map(self._is_blank_tail, failures)) and any(map(self._on_numbers, failures)):
            sentence = "The last elements are left as zeros unless the length is a multiple of the kernel's step."
            return Cause("ragged", sentence)
        return wrapped_offset([failure.wrong for failure in failures])

    def _on_numbers(self, failure: Violation[Call]) -> bool:
        """NaN and infinity come last in their cases, so losing them looks like a blank tail."""
        given = values_of(failure.call.inputs[self.given][failure.wrong], self._format_of(self.given))
        return bool(np.isfinite(given).any())

    def _is_blank_tail(self, failure: Violation[Call]) -> bool:
        tail = failure.call.outputs[self.answer].ravel()[failure.wrong.argmax() :]
        return tail.size + failure.call.outputs.get("elements_after", 0) < LONGEST_TAIL and not tail.any()

    def severity(self, violation: Violation[Call]) -> str:
        call, wrong = violation.call, violation.wrong
        if not wrong.ndim:
            return super().severity(violation)
        given = values_of(call.inputs[self.given][wrong], self._format_of(self.given))
        answers = (call.outputs[self.answer], self.expected(call))
        got, expected = (values_of(array[wrong], self._format_of(self.answer)) for array in answers)
        stays_finite = ~np.isfinite(expected) & (np.abs(got) == self.format.max)  # the code before the overflow
        # Where overflow is meant to give NaN or infinity, that is the code after the largest.
        overflows = ~np.isfinite(got) & (np.abs(given) > self.format.max) & (call.inputs.get("overflow") == "nonfinite")
        slight = within_one_code(got, expected, self.format) | stays_finite | overflows
        return severity_of(is_ordinary(np.abs(given)), slight)

    def trigger(self, violations: list[Violation[Call]], rerun: Any) -> Iterator[str]:
        failing = [violation.call for violation in violations]
        yield from only_some(failing, self.calls, lambda call: call.inputs[self.given].dtype.name)
        for option in ("rounding", "overflow"):
            yield from only_some(failing, self.calls, lambda call: call.inputs.get(option))  # noqa: B023

    def _oddness(self, violation: Violation[Call]) -> np.ndarray:
        """For each element, how far it is from 1, the easiest value to read; infinite where it is right."""
        values = values_of(violation.call.inputs[self.given], self._format_of(self.given))
        octaves = np.nan_to_num(np.abs(np.log2(np.abs(values))), nan=2e3, posinf=1e3)
        return np.where(violation.wrong, octaves + 0.01 * np.signbit(values), np.inf)

    def _plainest_first(self, violations: list[Violation[Call]]) -> list[Violation[Call]]:
        """Among the calls with the first one's dtype and policy."""

        def kind(violation: Violation[Call]) -> tuple:
            inputs = violation.call.inputs
            return inputs[self.given].dtype, inputs[self.given].ndim, inputs.get("rounding"), inputs.get("overflow")

        first = min((v for v in violations if kind(v) == kind(violations[0])), key=lambda v: self._oddness(v).min())
        return [first, *(violation for violation in violations if violation is not first)]

    def example(self, cause: Cause, violation: Violation[Call], rerun: Any) -> Example:
        call, place = violation.call, self._oddness(violation).argmin()

        def element(name: str, value: Any) -> Any:
            return shown(value.flat[place], self._format_of(name)) if isinstance(value, np.ndarray) else value

        got, expected = (element(self.answer, array) for array in (call.outputs[self.answer], self.expected(call)))
        given = {name: element(name, value) for name, value in call.inputs.items()}
        return Example(given, {self.answer: got}, {self.answer: expected})


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def _shared_out(mask: np.ndarray, calls: list[Call], given: str) -> list[Violation[Call]]:
    """A mask over the pooled elements, as a violation for each call that it marks."""
    arrays = [call.inputs[given] for call in calls]
    parts = np.split(mask, np.cumsum([array.size for array in arrays])[:-1])
    marked = zip(calls, arrays, parts, strict=True)
    return [Violation("bits", call, part.reshape(array.shape)) for call, array, part in marked if part.any()]


class EncodeJudge(_CastJudge):
    given, answer = "x", "codes"

    def _simulated(self, call: Call) -> np.ndarray:
        return encode(call.inputs["x"], self.format, **options_of(call))

    def wrong(self, call: Call) -> np.ndarray:
        wrong = super().wrong(call)
        if self.total or call.twin or not wrong.any():
            return wrong
        return wrong & ~unrepresentable(call.inputs["x"], self.format)

    def _is_of(self, other: Format, calls: list[Call]) -> bool:
        """Its own infinity or NaN must show, or a cast that only clamps too low would pass for another format."""
        telling = False
        for call in calls:
            got, theirs = call.outputs["codes"], encode(call.inputs["x"], other, **options_of(call))
            if differing(got, theirs, other, zeros_intended=True).any():
                return False
            telling |= (~np.isfinite(values_of(got, other)) & np.isfinite(values_of(got, self.format))).any()
        return bool(telling)

    def _by_value(self, calls: list[Call]) -> Iterator[Explained]:
        if other := next((fmt for fmt in siblings(self.format) if self._is_of(fmt, calls)), None):
            cause = Cause("wrong-format", f"The codes are those of {other}, not {self.format}.")
            yield cause, [violation for call in calls for violation in self.broken_by(call)]
            return
        explained: dict[str, Explained] = {}
        for rounding in dict.fromkeys(call.inputs["rounding"] for call in calls):
            alike = [call for call in calls if call.inputs["rounding"] == rounding]
            x, got = _joined(values_of(c.inputs["x"]) for c in alike), _joined(c.outputs["codes"] for c in alike)
            expected, wrong = _joined(map(self.expected, alike)), _joined(map(self.wrong, alike))
            earlier = list(explained)
            for cause, mask in encoding_causes(Encodings(self.format, x, got, expected, wrong, rounding)):
                group = self._grade(_shared_out(mask, alike, "x"))
                # A fault in the first mode that fails looks different in the others, but a lesser one hides no worse.
                rank = min((violation.rank[0] for violation in group), default=0)
                as_bad = (fault for fault in earlier if any(v.rank[0] <= rank for v in explained[fault][1]))
                fault = cause.fault if cause.fault in earlier else next(as_bad, cause.fault)
                explained.setdefault(fault, (cause, []))[1].extend(group)
        yield from explained.values()


class DecodeJudge(_CastJudge):
    given, answer = "codes", "values"

    def _simulated(self, call: Call) -> np.ndarray:
        return decode(call.inputs["codes"], self.format)

    def _by_value(self, calls: list[Call]) -> Iterator[Explained]:
        codes, got = _joined(c.inputs["codes"] for c in calls), _joined(values_of(c.outputs["values"]) for c in calls)
        for cause, mask in decoding_causes(self.format, codes, got, _joined(map(self.wrong, calls))):
            yield cause, _shared_out(mask, calls, "codes")
