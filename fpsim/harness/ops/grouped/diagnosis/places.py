"""Where each output's weights, row and scales came from, read from calls in which every place holds its own number."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fpsim.codec import encode
from fpsim.golden.cases.grouped import Groups
from fpsim.golden.grouped import GroupedProblem
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.exhibits import extent, first_place
from fpsim.harness.core.findings import Cause
from fpsim.harness.ops.grouped.source import Answer, Grouper
from fpsim.harness.ops.matmul.source import multiples
from fpsim.harness.sources.fitting import POISONS
from fpsim.records import Quantized
from fpsim.records.groups import BY_ENDS
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED, get_layout
from fpsim.records.layouts.grouped import ROW_GROUP_LAYOUTS, GroupLayout

# The digits of a place's number. Every format of elements and scales holds them, and any output their products.
DIGITS = np.array([1, 2, 4, 0.5], np.float32)
TILE_HEIGHTS = (16, 32, 64, 128, 256)
# Each block costs several calls, so a long K is sampled.
MOST_BLOCKS = 6


def experts_of(problem: GroupedProblem, marked: np.ndarray) -> list[int]:
    """Those with a marked output."""
    found = np.flatnonzero(marked.any(axis=tuple(range(1, marked.ndim))))
    return np.unique(found if problem.along_k else np.searchsorted(problem.ends, found, side="right")).tolist()


def _filled(q: Quantized, elements: Any = 0, scales: Any = 0, columns: Any = True) -> Quantized:
    """The same shape, holding these indices of `DIGITS`, with zeros outside `columns`."""
    scheme = q.recipe.scheme
    codes = np.broadcast_to(encode(DIGITS, scheme.element)[elements] * columns, q.shape).copy()
    table = DIGITS if scheme.scale_format is None else encode(DIGITS, scheme.scale_format)
    g = None if q.global_scale is None else np.ones((), np.float32)
    return Quantized(codes, np.broadcast_to(table[scales], np.shape(q.scales)).copy(), g, q.recipe)


class Trace(NamedTuple):
    """For each output, the place that it drew on if that is `known`, and the right one. They differ at `first`."""

    first: tuple[int, ...]
    known: np.ndarray
    used: np.ndarray
    meant: np.ndarray


@dataclass(frozen=True)
class Tracer:
    """The groups of a failing call with one term an output: in the column at `offset`, or along K in each group's."""

    run: Grouper
    failing: Answer
    offset: int = 0

    @cached_property
    def ones(self) -> GroupedProblem:
        problem = self.failing.problem
        k = np.arange(problem.a.shape[1])
        lasts = problem.ends[problem.active] - 1
        kept = np.minimum(problem.starts[problem.active] + self.offset, lasts) if problem.along_k else self.offset
        return replace(problem, a=_filled(problem.a, columns=np.isin(k, kept)), b=_filled(problem.b))

    def numbered(self, side: str, part: str, digits: np.ndarray) -> GroupedProblem:
        q = getattr(self.ones, side)
        q = _filled(q, columns=q.codes != 0, **{part: digits})
        return replace(self.ones, a=q) if side == "a" else replace(self.ones, b=q)

    def trace(self, side: str, part: str, shape: tuple[int, ...]) -> Trace | None:
        """Of the places of `shape` in this part of an operand. None unless a wrong output draws on a wrong one."""
        known = (self.run(self.ones).values == 1) & (self.ones.wide == 1)
        if not (known & self.failing.own_wrong).any():
            return None
        places, used, meant = np.arange(prod(shape)).reshape(shape), np.zeros(known.shape, int), 0
        for shift in range(0, max(places.size - 1, 1).bit_length(), 2):
            numbered = self.numbered(side, part, places >> shift & 3)
            got, right = (values[..., None] == DIGITS for values in (self.run(numbered).values, numbered.wide))
            used, meant = used + (got.argmax(-1) << shift), meant + (right.argmax(-1) << shift)
            known &= got.any(-1)
        # Values that are misread could spell a number too. They would not predict a call with other digits.
        check = np.random.default_rng(0).integers(len(DIGITS), size=shape)
        predicted = DIGITS[check.take(used, mode="clip")]
        known &= (used < places.size) & (self.run(self.numbered(side, part, check)).values == predicted)
        strays = known & (used != meant) & self.failing.own_wrong
        return Trace(first_place(strays), known, used * known, np.asarray(meant)) if strays.any() else None


def _output(problem: GroupedProblem, place: tuple[int, ...]) -> str:
    if problem.along_k:
        return f"output {list(place[1:])} of expert {place[0]}"
    return _row(problem, place[0])


def _row(problem: GroupedProblem, row: int) -> str:
    expert = problem.owner(row)
    return f"row {row - problem.starts[expert]} of expert {expert}'s group"


def wrong_weights(run: Grouper, answer: Answer) -> Cause | None:
    problem = answer.problem
    if not (trace := Tracer(run, answer).trace("b", "elements", (len(problem.sizes), 1, 1))):
        return None
    (place, known, used, meant), rows = trace, answer.rows
    rules = {
        "Empty groups are not counted": np.searchsorted(problem.active, meant),
        "The groups' ends are taken for their starts": meant - 1,
        "One expert serves all groups": np.full_like(meant, used[place]),
    }
    for height in TILE_HEIGHTS:
        firsts = np.searchsorted(rows, rows // height * height)
        rules[f"A tile of {height} rows takes the expert of its first row"] = meant[firsts]
    fitting = [words for words, predicted in rules.items() if (predicted == used)[known].all()]
    seen = f"{_output(problem, place)} is multiplied by expert {used[place]}'s weights"
    return Cause("wrong-group", f"{fitting[0]}: {seen}." if len(fitting) == 1 else f"R{seen[1:]}.")


def wrong_columns(run: Grouper, answer: Answer) -> Cause | None:
    """Along K. With ones for elements and scales, an output counts the columns that take part."""
    problem, place = answer.problem, first_place(answer.own_wrong)
    expert, k = place[0], np.arange(problem.a.shape[1])
    span = problem.span(expert)

    def count(columns: np.ndarray) -> float:
        return float(run(replace(problem, a=_filled(problem.a, columns=columns), b=_filled(problem.b))).values[place])

    before, after = count(k < span.start), count(k >= span.stop)
    if not (before or after) or count(k < 0) or not all(0 <= each <= k.size for each in (before, after)):
        return None
    if before % 1 or after % 1:
        return None
    sides = ((before, "before"), (after, "after"))
    taken = " and ".join(f"{number:g} {side} them" for number, side in sides if number)
    return Cause("wrong-group", f"Expert {expert} has columns {span.start}:{span.stop} of K, and sums {taken}.")


def misplacements(run: Grouper, answer: Answer) -> Iterator[Cause | None]:
    """For a group that is right when it is the only one."""
    problem = answer.problem
    yield _other_layout(run, answer)
    if not problem.along_k and (trace := Tracer(run, answer).trace("a", "elements", (problem.a.shape[0], 1))):
        source = _row(problem, trace.used[trace.first])
        yield Cause("wrong-group", f"The output for {_output(problem, trace.first)} is computed from {source}.")
    last = max(problem.sizes) - 1 if problem.along_k else problem.a.shape[1] - 1
    width = min(recipe.scheme.block[1] or last + 1 for recipe in problem.pair)
    offsets = np.unique(np.linspace(0, last // width, MOST_BLOCKS).astype(int)) * width
    for offset in offsets.tolist():
        tracer = Tracer(run, answer, offset)
        yield from (_wrong_scales(tracer, side) for side in "ab")
        yield _from_outside(tracer)
    yield _unwritten(run, answer)
    yield _miscounted(run, answer)


def _other_layout(run: Grouper, answer: Answer) -> Cause | None:
    """Under small groups most wrong offsets land in the padding, so the guess must also hold over several tiles."""
    problem = answer.problem
    if problem.grouping != BY_ENDS or not (layout := run.layout_of(problem, 0)):
        return None
    groups = Groups(problem.pair, BY_ENDS, *multiples(run.backend.declared, problem.pair), problem.multiple)
    try:
        answers = answer, run(groups.over_tiles().but(out_dtype=problem.options.get("out_dtype")))
    except NO_ANSWER:  # a wrong offset may lie past the end
        return None
    for name in (*ROW_GROUP_LAYOUTS, SWIZZLED.name, ROW_MAJOR.name):
        if all(_is_read_as(name, layout.name, each) for each in answers):
            expert = experts_of(problem, answer.own_wrong)[0]
            confused = f"a's scales are in {layout.name}, and are read as {name}"
            return Cause("scale-index", f"Expert {expert}'s scales are read from the wrong place: {confused}.")
    return None


def _is_read_as(name: str, declared: str, answer: Answer) -> bool:
    problem, scales = answer.problem, answer.problem.arranged().a.scales
    other = GroupLayout(name, problem.ends) if name in ROW_GROUP_LAYOUTS else get_layout(name)
    stored, shape = GroupLayout(declared, problem.ends).store(scales), other.shape(scales.shape)
    read = other.load(np.pad(stored, (0, prod(shape)))[: prod(shape)].reshape(shape), scales.shape)[answer.rows]
    predicted = replace(problem, a=replace(problem.a, scales=read)).expected
    return np.array_equal(values_of(predicted), answer.values, equal_nan=True)


def _wrong_scales(tracer: Tracer, side: str) -> Cause | None:
    problem = tracer.failing.problem
    q: Quantized = getattr(problem, side)
    if q.recipe.scheme.per_tensor:
        return None
    if not (trace := tracer.trace(side, "scales", q.scales.shape)):
        return None
    place, known, used, meant = trace
    got, right = (np.unravel_index(each, q.scales.shape) for each in (used, meant))
    source, own = ([int(axis[place]) for axis in each] for each in (got, right))
    expert = place[0] if problem.along_k else problem.owner(place[0])
    if side == "b" and not problem.along_k and source[1:] == own[1:]:
        if (got[0] == source[0])[known].all() and experts_of(problem, known) == problem.active:
            return Cause(
                "scale-shared", f"Expert {source[0]}'s scales of b are used for all experts, as for expert {expert}."
            )
        return Cause("scale-index", f"Expert {expert}'s weights get the scales of expert {source[0]}'s.")
    start = f"Expert {expert} reads {side}'s scales from the wrong place"
    axis, unit = (1, q.recipe.scheme.block[1] or 1) if problem.along_k else (0, 1)
    if (side == "a" or problem.along_k) and source[1 - axis] == own[1 - axis]:
        origin = problem.starts[expert] + (source[axis] - own[axis]) * unit
        if origin in problem.starts[problem.active]:
            start = f"Expert {expert} reads {side}'s scales from the start of expert {problem.owner(origin)}'s group"
    return Cause("scale-index", f"{start}: {_output(problem, place)} gets scale {source}, not {own}.")


def _from_outside(tracer: Tracer) -> Cause | None:
    """Outputs that are wrong on ones, and follow what lies outside the groups."""
    run, answer = tracer.run, tracer.failing
    plain = run(tracer.ones)
    trials: dict[tuple[str, str], Callable[[], Answer]] = {
        ("scale-index", "gets a scale from the padding"): lambda: replace(run, padding=POISONS[0] - 1)(tracer.ones),
        ("wrong-group", "is computed from a row in no group"): lambda: replace(run, poisoned=True)(tracer.ones),
    }
    for (fault, words), trial in trials.items() if (wrong := plain.own_wrong & answer.own_wrong).any() else ():
        if (moved := wrong & ~np.isclose(trial().values, plain.values, atol=0, equal_nan=True)).any():
            output = _output(answer.problem, first_place(moved))
            return Cause(fault, f"{output[0].upper()}{output[1:]} {words}.")
    return None


def _unwritten(run: Grouper, answer: Answer) -> Cause | None:
    """The wrong outputs hold the same under other operands."""
    problem, wrong = answer.problem, answer.own_wrong
    for digit in (0, 1):
        other = run(replace(problem, a=_filled(problem.a, digit), b=_filled(problem.b)))
        if not np.array_equal(other.values[wrong], answer.values[wrong], equal_nan=True):
            return None
    expert = experts_of(problem, wrong)[0]
    own, held = wrong[problem.place(expert)], np.unique(answer.values[wrong])
    where = f"Expert {expert}'s outputs" + ("" if own.all() else f" in {extent(own)}")
    what = f"hold {held[0]:g}" if held.size == 1 else "keep their values"
    return Cause("unwritten", f"{where} {what} under other operands too, as if they were never written.")


def _miscounted(run: Grouper, answer: Answer) -> Cause | None:
    """Along K, a group that takes no column of another's, and not each of its own once."""
    problem = answer.problem
    ones = run(replace(problem, a=_filled(problem.a), b=_filled(problem.b)))
    if not problem.along_k or not (wrong := ones.own_wrong & answer.own_wrong).any():
        return None
    place = first_place(wrong)
    size, total = problem.sizes[place[0]], ones.values[place]
    if total % 1 or not 0 < total < size:
        return None
    return Cause("wrong-group", f"Expert {place[0]} has {size} columns of K, and sums only {total:g} of them.")
