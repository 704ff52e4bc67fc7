"""Rows put to the suite's own checks and diagnoses. A judge keeps a bounded amount of evidence."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Protocol

import numpy as np

from fpsim.golden.rows.directed import Piece
from fpsim.golden.rows.layout import Table, join, length
from fpsim.golden.rows.ops import Blockwise, Decode, Dequantize, Dot, Encode, Op, Quantize
from fpsim.harness.backend import Backend
from fpsim.harness.check import Check, Settings
from fpsim.harness.checks import dequantize, quantize
from fpsim.harness.compare import differing, locate, shown, values_of
from fpsim.harness.diagnosis import dequantize as dequantize_diagnosis
from fpsim.harness.diagnosis.casts import Batch, decode_findings, encode_findings
from fpsim.harness.laws import relations
from fpsim.harness.laws.products import Product
from fpsim.harness.laws.sample import Sample, Violation, dialects_of
from fpsim.harness.matmul.unit_faults import dot_cause
from fpsim.harness.probes import Probe
from fpsim.harness.results import Finding
from fpsim.records import Format

# Beyond the directed cases, so many failing pieces are kept for the diagnosis.
KEPT_FAILURES = 3


class Judge(Protocol):
    def add(self, piece: Piece, got: Table) -> np.ndarray:
        """Takes a device's output columns, and marks the rows that are wrong."""

    def conclude(self) -> None:
        """Reports the findings to the check."""


def recorded_check(op: Op, name: str) -> Check:
    """A check on a device that cannot be asked again, so that every further experiment is declined."""
    declared = SimpleNamespace()
    if isinstance(op, Blockwise):
        declared.GLOBAL_SCALE = "divide" if op.recipe.global_divides else "multiply"
    return Check(Backend.of(lambda: declared, name), op.name, op.subject, Settings())


class _Room:
    def __init__(self) -> None:
        self.left = KEPT_FAILURES

    def admits(self, piece: Piece, wrong: np.ndarray) -> bool:
        if piece.name != "seeded":
            return True
        self.left -= bool(wrong.any())
        return bool(wrong.any()) and self.left >= 0


def unrepresentable(x: np.ndarray, fmt: Format) -> np.ndarray:
    """Inputs that the format has no code for, where libraries lawfully differ."""
    wide = values_of(x)
    return (np.isnan(wide) & (fmt.nan_code is None)) | ((wide <= 0) & (not fmt.signed))


class CastJudge:
    def __init__(self, check: Check, op: Encode | Decode) -> None:
        self.check, self.op, self.room = check, op, _Room()
        self.cases: list[str] = []
        self.kept: list[Table] = []

    def add(self, piece: Piece, got: Table) -> np.ndarray:
        source, result = self.op.inputs[0], self.op.outputs[0]
        x, out, due = piece.inputs[source.name], got[result.name], self.op.answer(piece.inputs)[result.name]
        wrong, free = differing(out, due, result.format, zeros_intended=True), np.zeros(x.shape, bool)
        if wrong.any() and isinstance(self.op, Encode) and not self.check.declared.total:
            free = unrepresentable(x, self.op.format)
        wrong &= ~free
        if self.room.admits(piece, wrong):
            self.cases.append(f"{self.op}/{piece.name}")
            self.kept.append(piece.inputs | {"got": out, "due": due, "free": free, "wrong": wrong})
        return wrong.ravel()

    def conclude(self) -> None:
        op, table = self.op, join(self.kept)
        x, due, free, got, wrong = (table[name].ravel() for name in (op.inputs[0].name, "due", "free", "got", "wrong"))
        options, findings = (op.options(table), encode_findings) if isinstance(op, Encode) else ({}, decode_findings)
        batch = Batch(x, options, due, self.cases, list(map(length, self.kept)), free, got, wrong)
        for finding in findings(self.check, op.format, [batch], []):
            self.check.report(finding)


class QuantizeJudge(quantize.Examination):
    def __init__(self, check: Check, op: Quantize) -> None:
        super().__init__(check)
        self.op, self.seeded = op, _Room()
        alike = dialects_of(op.scheme, op.recipe.global_divides)
        self.misses = dict.fromkeys((r for r in alike if r.element_max == op.recipe.element_max), 0)
        self.ties: dict[str, Sample] = {}
        self.latest: list[Violation] = []

    def _broken_by(self, sample: Sample) -> list[Violation]:
        self.latest = super()._broken_by(sample) + list(self._broken_ties(sample))
        return self.latest

    def _broken_ties(self, sample: Sample) -> Iterator[Violation]:
        """The law reads three samples, of which the one on the midpoints comes last."""
        side = sample.case.partition("/exact-ties-")[2]
        if side and sample.x.dtype == np.float32:
            self.ties[side] = sample
            if side == "at":
                recorded = (self.ties[name] for name in ("under", "at", "over"))
                yield from (v for v in relations.ties(lambda *_, **__: next(recorded), self.scheme) if v.law == "ties")

    def add(self, piece: Piece, got: Table) -> np.ndarray:
        op, wrong = self.op, np.zeros(length(got), bool)
        before = len(self.samples), len(self.violations)
        for rows, g in op.runs(piece.inputs):
            x = op.tensor(piece.inputs["x"][rows])
            sample = Sample(x, g, op.quantized(got, rows, g), case=f"{op}/{piece.name}")
            sample.extended = Probe(piece.name, x).extended
            self._judge(sample)
            for violation in self.latest:
                wrong[rows] |= violation.wrong.reshape(-1, op.lanes).any(axis=1)
        if not self.seeded.admits(piece, wrong):
            del self.samples[before[0] :], self.violations[before[1] :]
        return wrong

    def conclude(self) -> None:
        self._conclude()


class DequantizeJudge(dequantize.Examination):
    def __init__(self, check: Check, op: Dequantize) -> None:
        super().__init__(check)
        self.op, self.seeded = op, _Room()

    def add(self, piece: Piece, got: Table) -> np.ndarray:
        op, wrong = self.op, np.zeros(length(got), bool)
        before = len(self.products), len(self.mishaps)
        self.case = f"{op}/{piece.name}"
        for rows, g in op.runs(piece.inputs):
            product = Product(op.quantized(piece.inputs, rows, g), op.tensor(got["values"][rows]), case=self.case)
            if not (product.judged & (product.y != 0)).any():
                continue  # wholly outside the range of a narrow output type
            known = len(self.mishaps)
            self._judge(product)
            for mask in (product.wrong, *(mishap.wrong for mishap in self.mishaps[known:])):
                wrong[rows] |= np.reshape(mask, (-1, op.lanes)).any(axis=1)  # type: ignore[arg-type]
        if not self.seeded.admits(piece, wrong):
            del self.products[before[0] :], self.mishaps[before[1] :]
        return wrong

    def conclude(self) -> None:
        self.check.verdict = "exact" if self.exact else "lawful"
        for finding in dequantize_diagnosis.findings(self.check, self.product, self.products, self.mishaps):
            self.check.report(finding)


class DotJudge:
    def __init__(self, check: Check, op: Dot) -> None:
        self.check, self.op, self.room = check, op, _Room()
        self.kept: list[tuple[str, Table]] = []

    def add(self, piece: Piece, got: Table) -> np.ndarray:
        due = self.op.answer(piece.inputs)["out"]
        wrong = differing(got["out"], due, zeros_intended=True)
        if self.room.admits(piece, wrong):
            self.kept.append((f"{self.op}/{piece.name}", piece.inputs | got | {"due": due, "wrong": wrong}))
        return wrong.ravel()

    def conclude(self) -> None:
        if not (failing := [(case, table) for case, table in self.kept if table["wrong"].any()]):
            return
        table = join([table for _, table in self.kept])
        cause = dot_cause(self.check.backend, self.op.arguments(table), table["out"].ravel(), table["wrong"].ravel())
        case, first = failing[0]
        (row,) = (where := locate(first["wrong"].ravel()))["place"]
        given = {column.name: shown(first[column.name][row], column.format) for column in self.op.inputs}
        got, due = ({"out": shown(first[name][row, 0])} for name in ("out", "due"))
        self.check.report(
            Finding(cause.fault, cause.sentence, case, given, got, due, cases=[c for c, _ in failing], **where)
        )


JUDGES: dict[str, Callable[..., Judge]] = {
    "encode": CastJudge,
    "decode": CastJudge,
    "quantize": QuantizeJudge,
    "dequantize": DequantizeJudge,
    "dot": DotJudge,
}
