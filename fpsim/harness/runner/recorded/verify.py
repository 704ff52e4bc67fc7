"""`fpsim verify`: the verdict on the rows that a device wrote."""

import shlex
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fpsim.golden.model import Case
from fpsim.golden.rows.corners import Coverage
from fpsim.golden.rows.ids import is_option, parse_op
from fpsim.golden.rows.layout import ROW_VERSION, limb_count, limbs_of, select
from fpsim.golden.rows.ops import Blockwise, Op, Quantize
from fpsim.golden.rows.reader import RowError, RowReader
from fpsim.golden.rows.stream import FirstReleaseStream, Stream, piece_size
from fpsim.harness.core.calls import BULK, Call
from fpsim.harness.core.findings import Finding
from fpsim.harness.core.judges import Judge
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import EDGE, SEVERITIES
from fpsim.harness.ops.check import matches
from fpsim.harness.ops.rows import calls_of, judge_for
from fpsim.harness.runner.excuses import Excuse
from fpsim.harness.runner.recorded.edges import apart, by_row, unlike_at_the_edges
from fpsim.harness.runner.recorded.outcome import Outcome, counted, mismatch, undefined_finding
from fpsim.harness.sources.rows.exchange import Answer, Exchange, Reordering, chunks_of, own_rows
from fpsim.records.names import choose

SHOWN_MISMATCHES = 5
# So many pieces of a user's own rows are kept even if they are right, since a diagnosis needs those too.
KEPT_OWN_PIECES = 8
_ADVICE = ". If gen was given --count or --seed, give verify the same, or have the device copy the comments"
_OTHER_ORDERS = ". If the device reorders rows, say --any-order; if they are not gen's, say --own-stimulus"


def arriving(descriptor: int, timeout: float) -> Iterator[bytes]:
    """A timeout of 0 waits for ever."""
    if not 0 <= timeout < 1e9:
        raise ValueError(f"--timeout must be a number of seconds, or 0 to wait for ever; got {timeout}")
    complaint = f"timed out: the device hangs, or has written nothing for {timeout:g} s (--timeout sets this)"
    return chunks_of(descriptor, lambda: timeout or None, complaint)


def _check_header(op: Op, fields: dict[str, str], own: bool) -> None:
    """In a log of the user's own, `// op:` may be a comment of theirs."""
    if (version := fields.get("fpsim-rows", str(ROW_VERSION))) != str(ROW_VERSION):
        raise RowError(f"the rows are of format version {version}, and this release reads {ROW_VERSION}")
    try:
        # A format or a unit from a file is stated by its name alone.
        stated = str(op) if fields.get("op", str(op)).lower() == str(op) else str(parse_op(fields["op"]))
    except ValueError as error:
        if own and "fpsim-rows" not in fields:
            return
        raise RowError(f"the header is damaged: {error}") from error
    if stated != str(op):
        raise RowError(f"the header says that these rows are for {stated}, not {op}")


def _stated(fields: dict[str, str], name: str, given: int | None) -> int:
    """The count or the seed: as given, or else as in the header, if the device copied it."""
    try:
        return int(fields.get(name, 0)) if given is None else given
    except ValueError:
        raise RowError(f"the header is damaged: its {name} is {fields[name]!r}; give --{name} as to gen") from None


def _starts_with(stream: Stream, reader: RowReader) -> bool:
    if not stream.directed or (first := reader.peek()) is None:
        return False
    sent = limbs_of(stream.op.inputs, select(next(stream.pieces()).inputs, slice(1)))
    return np.array_equal(first.words[:, : limb_count(stream.op.inputs)], sent)


def _is_from_first_release(stream: Stream, older: Stream, reader: RowReader) -> bool:
    """A header that counts today's rows settles it, so that a file which lost its start does not pass for older."""
    if reader.fields.get("rows") == str(stream.rows) or _starts_with(stream, reader):
        return False
    return _starts_with(older, reader)


def _is_bare(op: Op) -> bool:
    return isinstance(op, Blockwise) and ":" not in op.subject


class _Enough(Exception):
    """As many rows are wrong as the user wants to hear of."""


class _Verification:
    def __init__(self, op: Op, name: str, excuses: Sequence[Excuse], max_errors: int, total: bool) -> None:
        self.max_errors, self.total = max_errors, total
        self.op, self.result, self.excuses = op, Result(name, op.name, op.subject), excuses
        self.judge, self.outcome = judge_for(op, self.result, total=total), Outcome(op, self.result)
        self._undefined: dict[Excuse | None, Finding] = {}
        self.coverage: Coverage | None = None
        self.options: list[str] = []
        self.any_order = False
        self._later_judge: Judge | None = None

    def _excuse_for(self, found: Finding) -> Excuse | None:
        return next((excuse for excuse in self.excuses if excuse.covers(self.result.backend, found)), None)

    def of_generated(self, reader: RowReader, count: int, seed: int, any_order: bool) -> None:
        op, stream = self.op, Stream(self.op, count, seed)
        if not any_order and _is_from_first_release(stream, older := FirstReleaseStream(op, count, seed), reader):
            stream, self.coverage = older, Coverage(op)
            self.result.note("these rows are from an earlier fpsim, and reach less far than today's; run gen again")
        self.options, self.any_order = [f"--count={count}", f"--seed={seed}"] if count else [], any_order
        advice = ("" if "count" in reader.fields else _ADVICE) + ("" if any_order else _OTHER_ORDERS)
        exchange = (Reordering if any_order else Exchange)(op, reader, stream.rows, advice)
        for piece in stream.pieces():
            self.add(piece, exchange.receive(piece.inputs))
        exchange.finish()

    def of_own(self, reader: RowReader) -> None:
        self.coverage = Coverage(self.op)
        for number, (inputs, answer) in enumerate(own_rows(self.op, reader, piece_size(self.op))):
            try:
                for rows in apart(self.op, inputs):
                    self.add(
                        Case("own", "own" if number < KEPT_OWN_PIECES else "", "", select(inputs, rows)), answer[rows]
                    )
            except ValueError as error:
                raise RowError(f"in lines {answer.lines[0]} to {answer.lines[-1]}: {error}") from error
        # With no count to go by, a garbled first or last row would otherwise pass for a simulator's message.
        if reader.garbled:
            raise RowError(reader.garbled)
        if strays := "; ".join(filter(None, (reader.banner, reader.trailer))):
            self.result.note(f"left out {counted(reader.strays, 'line')} before or after the rows: {strays}")
        if not self.outcome.wrong and (reason := self._why_none_was_judged()):
            raise RowError(f"no row could be judged: {reason}")

    def _why_none_was_judged(self) -> str | None:
        if self.outcome.rows == sum(self.result.unchecked.values()):
            return f"there are only {', '.join(self.result.unchecked)}"
        if isinstance(self.op, Quantize) and self.outcome.let_pass and "ordinary" not in self.result.tested:
            return f"no block lies in the core domain of {self.op.policy}, and the results are not the simulator's"
        return None

    def add(self, piece: Case, answer: Answer) -> None:
        op, outcome, got, wrong = self.op, self.outcome, answer.outputs, answer.undefined.copy()
        if answer.undefined.any():
            right = op.answer(piece.inputs)
            found = undefined_finding(op, piece, answer, right)
            self._undefined.setdefault(self._excuse_for(found), found)  # an excuse for one case is none for the next
            # The judge is to see only what the device did say.
            got = {name: np.where(answer.undefined[:, None], right[name], got[name]) for name in got}
        for rows, call in calls_of(op, piece, got, f"{op}/{piece.name}"):
            violations = self.judge.add(call)
            count = len(wrong[rows])
            for violation in violations:
                wrong[rows] |= by_row(violation.wrong, count)
            # Seeded blocks lie in the core domain, and are costly to compare again.
            if not self.total and (piece.catches or self.coverage or not isinstance(op, Blockwise)):
                outcome.let_pass += int((unlike_at_the_edges(op, call, count) & ~wrong[rows]).sum())
            if self.excuses and violations and call not in self.judge.calls[-1:]:
                self._judge_later(call)
        if (shown_rows := np.flatnonzero(wrong)[: SHOWN_MISMATCHES - len(outcome.first)]).size:
            right = op.answer(piece.inputs)
            outcome.first += [mismatch(op, piece.inputs, answer, right, row) for row in shown_rows]
        if self.coverage:
            self.coverage.add(piece.inputs)
        outcome.rows += len(answer.lines)
        outcome.wrong += int(wrong.sum())
        self.result.checked += 1
        if 0 < self.max_errors <= outcome.wrong:
            raise _Enough

    def _judge_later(self, call: Call) -> None:
        """A judge keeps only so many failures. Once those may be excused, the rest could be another fault."""
        if self._later_judge is not None:
            self._later_judge.add(call)
            if call in self._later_judge.calls[-1:]:
                return
            self._conclude_later()
        later = Result(self.result.backend, self.op.name, self.op.subject)
        self._later_judge = judge_for(self.op, later, total=self.total)
        for kept in [*(other for other in self.judge.calls if BULK not in other.tags), call]:
            self._later_judge.add(kept)

    def _conclude_later(self) -> None:
        for found in self._later_judge.conclude().findings if self._later_judge else ():
            self.result.add_finding(found)
        distinct = {(found.fault, found.topic, found.severity): found for found in reversed(self.result.findings)}
        self.result.findings = list(distinct.values())[::-1]

    def conclude(self, own: bool) -> Outcome:
        result, words = self.judge.conclude(), shlex.join([str(self.op), *self.options])
        flags = [flag for flag, given in (("--any-order", self.any_order), ("--total", self.total)) if given]
        if self._later_judge:
            self._conclude_later()
        for found in self._undefined.values():
            result.add_finding(found)
        result.settle(result.verdict)
        for found in result.findings:
            found.replay = "" if own else " ".join([f"fpsim gen {words} | DEVICE | fpsim verify {words}", *flags])
            found.excused = excuse.reason if (excuse := self._excuse_for(found)) else None
        if self.outcome.let_pass:
            edge = "at the edges, where implementations lawfully differ, the device does not give the simulator's bits"
            pinned = " with a dialect in the id," if _is_bare(self.op) else ""
            result.note(f"on {counted(self.outcome.let_pass, 'row')} {edge};{pinned} --total fails them")
        if result.errors:
            return self.outcome
        if self.coverage:
            self.outcome.missed = self._missed(self.coverage)
        if not own:  # a user's rows need not reach a failure
            self.outcome.stale = [e.stale for e in self.excuses if self._is_about_this(e) and not e.used_by(result)]
        return self.outcome

    def _missed(self, reached: Coverage) -> dict[str, list[str]]:
        """A corner counts if the directed rows reach it, so none is asked for that the operation lacks."""
        possible = Coverage(self.op)
        for piece in Stream(self.op).directed:
            possible.add(piece.inputs)
        return possible.missed_by(reached)

    def _is_about_this(self, excuse: Excuse) -> bool:
        """One id may be the start of another, which goes on with an option."""
        parts, size = excuse.case.split("/"), str(self.op).count("/") + 1
        is_longer = any(map(is_option, parts[size : size + 1]))
        return excuse.names(self.result.backend) and matches("/".join(parts[:size]), str(self.op)) and not is_longer


def verify(
    op: Op,
    chunks: Iterable[bytes],
    name: str = "device",
    *,
    count: int | None = None,
    seed: int | None = None,
    any_order: bool = False,
    own_stimulus: bool = False,
    excuses: Sequence[Excuse] = (),
    fail_on: str = EDGE,
    max_errors: int = 0,
    total: bool = False,
) -> Outcome:
    """Checks that the text holds the rows of `Stream(op, count, seed)`, or else a user's own, each with its result."""
    if own_stimulus and (count, seed) != (None, None):
        raise ValueError("--count and --seed describe the rows of gen, so they do not go with --own-stimulus")
    if total and isinstance(op, Blockwise) and _is_bare(op):
        raise ValueError(f"--total asks for the bits of one dialect, so name it, as in {op.recipe}")
    reader = RowReader(chunks, [*op.inputs, *op.outputs])
    verification = _Verification(op, name, excuses, max_errors, total)
    verification.outcome.fail_on = choose("severity", fail_on, SEVERITIES)
    if max_errors and (excuses or verification.outcome.fail_on != EDGE):
        raise ValueError("--max-errors could stop on failures that --expected-failures or --fail-on lets pass")
    try:
        reader.wait()
        _check_header(op, reader.fields, own_stimulus)
        if own_stimulus:
            verification.of_own(reader)
        else:
            sizes = _stated(reader.fields, "count", count), _stated(reader.fields, "seed", seed)
            verification.of_generated(reader, *sizes, any_order)
    except _Enough:
        verification.coverage = None
        verification.result.note("--max-errors left the later rows unread, so the diagnosis rests on these alone")
    except RowError as error:
        verification.result.add_error(str(error), [str(op)])
    return verification.conclude(own_stimulus)
