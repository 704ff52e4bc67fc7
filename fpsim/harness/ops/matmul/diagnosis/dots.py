"""Why dot products are wrong, from the rows alone: which changed unit or operand gives the very same bits."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fpsim.codec import encode
from fpsim.golden.rows.dots.facts import DotFacts
from fpsim.golden.rows.dots.op import without_subnormal_codes, without_subnormals
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.exhibits import number
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.hypotheses import Hypothesis
from fpsim.harness.hypotheses.formats import siblings
from fpsim.harness.hypotheses.orders import scale_orders, swapped_pairs
from fpsim.harness.ops.matmul.diagnosis.widths import width_causes
from fpsim.harness.ops.tables import Marked, trial_rows
from fpsim.records import UNITS, Format, Unit, get_format, get_unit
from fpsim.records.formats import E8M0
from fpsim.records.units import UNIT_ROUNDINGS

Arguments = dict[str, Any]

# Of the terms' total size: what an adder may lose, and a wrong term would exceed.
ACCUMULATOR_ERROR = 2.0**-5
# Not an argument of `dot`: what a hypothesis does to the result.
_THEN = "then"


@dataclass(frozen=True)
class Sums:
    """`arguments` are those of `model`, which is like `dot`, with one row of each array for each element of `got`."""

    arguments: Arguments
    got: np.ndarray
    wrong: np.ndarray
    model: Callable[..., np.ndarray]

    @cached_property
    def facts(self) -> DotFacts:
        return DotFacts(self.arguments)

    @cached_property
    def right(self) -> np.ndarray:
        return values_of(self.model(**self.arguments))

    def matched_by(self, guess: Hypothesis, rows: Any = slice(None)) -> np.ndarray:
        """Which of these rows have the value that a hypothesis predicts. Its `predict` gives changed arguments."""
        given = {name: v[rows] if isinstance(v, np.ndarray) else v for name, v in self.arguments.items()}
        changed = given | guess.predict(given)
        if (unit := get_unit(changed.get("unit", "exact"))) and unit.term == 1:
            changed["unit"] = replace(unit, formats=(changed["a_format"], changed["b_format"]))
        then = changed.pop(_THEN, np.asarray)
        predicted, got = then(self.model(**changed)), self.got[rows]
        return (predicted == got) | (np.isnan(predicted) & np.isnan(got))

    def refitted(self, among: np.ndarray, guesses: Iterator[Hypothesis]) -> Marked | None:
        """The first hypothesis that gives every result `among` these, with all the wrong rows that it gives."""
        if not (unlike := self.wrong & among & (values_of(self.got) != self.right)).any():
            return None
        for guess in guesses:
            with suppress(ValueError):  # a changed unit may lack these operands
                if (
                    self.matched_by(guess, trial_rows(unlike)).all()
                    and (matched := self.matched_by(guess))[among].all()
                ):
                    return guess.cause, self.wrong & matched
        return None

    def instance(self, rows: np.ndarray) -> str:
        row = rows.argmax()
        return f"{number(float(self.got[row]))} comes in place of {number(self.right[row])}"


@np.errstate(all="ignore")
def refitted_causes(sums: Sums) -> Iterator[Marked]:
    """The middle of the range is explained first, and then whatever is left at each end."""
    facts, left = sums.facts, sums.wrong.copy()
    signs = left & (values_of(sums.got) == sums.right)
    inner = ~(facts.special | facts.huge | facts.tiny)
    for cause, rows in _inner_causes(sums, inner, left & ~signs):
        yield cause, rows
        left &= ~rows
    regions = {
        ("special-value", "NaN or infinity is mishandled"): facts.special,
        ("overflow", "Sums at the top of the accumulator's range are wrong"): facts.huge & ~signs,
        ("subnormal", "Sums with a subnormal addend or result are wrong"): facts.tiny & ~signs,
        ("special-value", "A zero result has the wrong sign"): signs,
    }
    for (fault, opening), region in regions.items():
        if (rows := left & region).any():
            yield Cause(fault, f"{opening}: {sums.instance(rows)}."), rows
            left &= ~rows
    how = "wrong" if sums.got[left].any() else "wrongly zero"
    yield unclassified(f"{left.sum()} of {left.size} results are {how}"), left


def _inner_causes(sums: Sums, inner: np.ndarray, wrong: np.ndarray) -> Iterator[Marked]:
    facts, arguments = sums.facts, sums.arguments
    for among in (~facts.special, inner):
        if found := sums.refitted(among, _hypotheses(arguments)):
            yield found
            return
    if not (wrong & inner).any():
        return
    errors = np.nan_to_num(np.abs(values_of(sums.got) - sums.right) / facts.size, nan=np.inf)
    if (error := errors[wrong & inner].max()) <= ACCUMULATOR_ERROR:
        within = f"2^{int(np.ceil(np.log2(error)))} of the terms' total size"
        unlike = f"as when the adder cuts or rounds unlike {arguments.get('unit', 'exact')}"
        yield Cause("accumulator", f"Sums are off by up to {within}, {unlike}."), sums.wrong & ~facts.special
        return
    for cause, rows in width_causes(facts, wrong | sums.wrong & ~inner, inner):
        yield cause, rows
        wrong = wrong & ~rows
    if (wrong & inner).any():  # then nothing can be said of the ends either
        yield unclassified(f"{wrong.sum()} of {wrong.size} results are wrong"), wrong


def _changing(fault: str, sentence: str, change: Callable[[Any], Any], *names: str) -> Hypothesis:
    return Hypothesis(Cause(fault, sentence), lambda arguments: {name: change(arguments[name]) for name in names})


def _setting(fault: str, sentence: str, changes: Arguments) -> Hypothesis:
    return Hypothesis(Cause(fault, sentence), lambda _: changes)


def _hypotheses(arguments: Arguments) -> Iterator[Hypothesis]:
    yield from operand_faults(arguments)
    yield from _flushes(arguments)
    yield from _other_units(arguments.get("unit", "exact"))


def operand_faults(arguments: Arguments) -> Iterator[Hypothesis]:
    for side in "ab":
        yield _changing("nibble-order", "Adjacent lanes of one operand are exchanged.", swapped_pairs, side)
    for sides in ("ab", "a", "b"):
        whose, first = " and ".join(sides), get_format(arguments[f"{sides[0]}_format"])
        yield Hypothesis(Cause("subnormal", f"Subnormal codes of {whose} are read as zero."), partial(_flushed, sides))
        for other in siblings(first):
            reading = {f"{side}_format": other for side in sides}
            yield _setting("wrong-format", f"The codes of {whose} are read as {other}.", reading)
        if "scale_format" in arguments:
            yield from _scale_faults(get_format(arguments["scale_format"]), [f"{s}_scales" for s in sides], whose)
    if "scale_format" in arguments and get_format(arguments["scale_format"]) == E8M0:
        for bits in range(E8M0.bits, 2, -1):
            sentence = f"The sum of a block's two scale exponents wraps at {bits} bits; it needs {E8M0.bits + 1}."
            yield Hypothesis(Cause("scale-misapplied", sentence), partial(_wrapped_scales, bits))


def _flushed(sides: str, arguments: Arguments) -> Arguments:
    return {side: without_subnormal_codes(arguments[side], get_format(arguments[f"{side}_format"])) for side in sides}


def _wrapped_scales(bits: int, arguments: Arguments) -> Arguments:
    half, total = 1 << (bits - 1), arguments["a_scales"].astype(int) + arguments["b_scales"] - 2 * E8M0.bias
    total = (total + half) % (2 * half) - half + 2 * E8M0.bias
    return {"a_scales": (total // 2).astype(np.uint8), "b_scales": (total - total // 2).astype(np.uint8)}


def _scale_faults(fmt: Format, names: list[str], whose: str) -> Iterator[Hypothesis]:
    changes: list[tuple[str, str, Callable[[Any], Any]]] = [
        ("scale-dropped", "are never applied", lambda s: np.full_like(s, encode(1.0, fmt))),
        ("scale-shared", "are all taken from the first block", lambda s: s[:, :1] + 0 * s),
        ("zero-collapse", "are read as zero if subnormal", partial(without_subnormal_codes, fmt=fmt)),
    ]
    for fault, how, change in changes:
        yield _changing(fault, f"The scales of {whose} {how}.", change, *names)
    for order in scale_orders(f"The scales of {whose} are taken from the wrong places"):
        yield _changing("scale-index", order.cause.sentence, order.predict, *names)


def _flushes(arguments: Arguments) -> Iterator[Hypothesis]:
    advice = " If that is meant, say /ftz in the id of the rows."
    yield _setting(
        "subnormal", "Subnormal results become zero." + advice * ("c" not in arguments), {_THEN: without_subnormals}
    )
    if "c" in arguments:
        both = Cause("subnormal", f"Subnormal addends and results become zero.{advice}")
        yield Hypothesis(both, lambda given: {"c": without_subnormals(given["c"]), _THEN: without_subnormals})
        yield _changing("subnormal", "A subnormal addend is read as zero.", without_subnormals, "c")


def _other_units(claimed: Unit | str) -> Iterator[Hypothesis]:
    def like(unit: Unit | str, how: str) -> Hypothesis:
        return _setting("accumulator", f"These are not the bits of {claimed}: {how}.", {"unit": unit})

    for other in ("exact", *UNITS):
        yield like(other, f"they are those of {other}")
    if (unit := get_unit(claimed)) is None:
        return
    changes: list[Arguments] = [{field: mode} for field in ("truncation", "rounding") for mode in UNIT_ROUNDINGS]
    changes += [{field: 1 << power} for field in ("group", "term") for power in range(8)]
    changes += [{"alignment_bits": bits} for bits in range(35, 0, -1)]
    changes += [{"sum_bits": bits} | also for bits in range(23, 0, -1) for also in ({}, {"alignment_bits": bits})]
    for change in changes:
        with suppress(ValueError):  # not every change makes a unit
            how = " and ".join(f"{field} = {value}, not {getattr(unit, field)}" for field, value in change.items())
            yield like(replace(unit, **change), f"they fit an adder with {how}")
