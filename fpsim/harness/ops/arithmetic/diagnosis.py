"""Why an arithmetic unit is wrong: which other policy or datapath gives its bits, or else where it goes wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from fpsim.arithmetic import is_subnormal, values_in
from fpsim.codec import unbounded_codes
from fpsim.golden.model import bits_of
from fpsim.golden.rows.layout import Table
from fpsim.golden.rows.ops import Arithmetic
from fpsim.harness.core.bits import differing
from fpsim.harness.core.exhibits import number
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.hypotheses import Hypothesis
from fpsim.harness.hypotheses.formats import narrowings, siblings
from fpsim.harness.ops.casts.judge import unrepresentable
from fpsim.harness.ops.tables import Marked, Pool, trial_rows
from fpsim.records import OVERFLOWS
from fpsim.records.policies import ARITHMETIC_ROUNDINGS, FLUSHES, Flags

FLAGS = "flags"
_FLUSHED = {
    None: "Subnormal results are kept",
    "ftz": "Subnormal results are flushed to zero",
    "ftz-before": "Results that are tiny before rounding are flushed to zero",
    "ftz-after": "Results that are tiny after rounding are flushed to zero",
}
_READ = {True: "subnormal operands are read as zero", False: "subnormal operands keep their values"}


def _unlike(op: Arithmetic, pool: Pool) -> np.ndarray:
    return differing(pool.got["out"], pool.expected["out"], op.outputs[0].format, zeros_intended=True).ravel()


def other_choices(op: Arithmetic, pool: Pool) -> np.ndarray:
    """Results that the format has no code for, and that do not get the simulator's."""
    if not (unlike := _unlike(op, pool)).any():
        return unlike
    exact = op.exact(pool.inputs).values
    if op.operation != "convert":  # x - x is -0 when rounding down, and zero in a format without a sign
        exact = np.where(exact == 0, 0, exact)
    return unlike & unrepresentable(exact, op.out)


def choice_cause(op: Arithmetic, pool: Pool, rows: np.ndarray) -> Cause:
    sentence = f"A result that {op.out} has no code for does not get the simulator's: {_instance(op, pool, rows)}."
    return Cause("special-value", sentence, "unrepresentable")


def wrong_results(op: Arithmetic, pool: Pool) -> np.ndarray:
    return _unlike(op, pool) & ~other_choices(op, pool)


def wrong_rows(op: Arithmetic, pool: Pool) -> np.ndarray:
    wrong = wrong_results(op, pool)
    return wrong | (pool.got[FLAGS] != pool.expected[FLAGS]).ravel() if op.flags else wrong


def codes_apart(op: Arithmetic, pool: Pool) -> np.ndarray:
    """How far each result is from the right one. Infinity comes after the largest value, and NaN is far from all."""

    def position(table: Table) -> np.ndarray:
        values = values_in(table["out"].ravel(), op.out)
        codes = np.where(np.isinf(values), op.out.max_code + 1, unbounded_codes(values, op.out, "toward-zero")[0])
        return np.where(np.isnan(values), 1 << 40, np.copysign(codes, values))

    return np.abs(position(pool.got) - position(pool.expected))


def _datapaths(op: Arithmetic) -> Iterator[Hypothesis]:
    """Each predicts a table of answers from a table of inputs."""
    rules = op.rules

    def under(fault: str, sentence: str, **changes: Any) -> Hypothesis:
        return Hypothesis(Cause(fault, sentence), replace(op, rules=replace(rules, **changes)).answer)

    for rounding in ARITHMETIC_ROUNDINGS:
        yield under("rounding", f"The rounding is {rounding}, not {rules.rounding}.", rounding=rounding)
    for overflow in OVERFLOWS:
        yield under("overflow", f"The overflow policy is {overflow}, not {rules.overflow}.", overflow=overflow)
    for daz, flush in product((rules.daz, not rules.daz), dict.fromkeys((rules.flush, None, *FLUSHES))):
        changed = [_FLUSHED[flush]] * (flush != rules.flush) + [_READ[daz]] * (daz != rules.daz)
        words = "/".join(filter(None, (flush, "daz" if daz else None)))
        advice = f"If that is meant, say /{words} in the id." if words else "The id says otherwise."
        yield under("subnormal", f"{', and '.join(changed).capitalize()}. {advice}", flush=flush, daz=daz)
    for fmt in dict.fromkeys([op.out, *op.formats]):
        for other in siblings(fmt):
            *formats, out = (other if one == fmt else one for one in (*op.formats, op.out))
            sentence = f"The codes are those of {other}, not {fmt}."
            yield Hypothesis(Cause("wrong-format", sentence), replace(op, formats=tuple(formats), out=out).answer)
    if op.operation == "fma":
        for fmt in dict.fromkeys([op.out, op.formats[0]]):
            sentence = f"The product is rounded to {fmt} before the addend joins it: the operation is not fused."
            yield Hypothesis(Cause("double-rounding", sentence), partial(_unfused, op, fmt))
    for step in narrowings("The result is {} before it is rounded."):
        yield Hypothesis(step.cause, partial(_narrowed, op, step.predict))
    if op.operation in ("sub", "div") and op.formats[0] == op.formats[1]:
        exchanged = Cause("operation-order", "The operands are exchanged.")
        yield Hypothesis(exchanged, lambda table: op.answer({"a": table["b"], "b": table["a"]}))


def _unfused(op: Arithmetic, fmt: Any, table: Table) -> Table:
    first = replace(op, operation="mul", formats=op.formats[:2], out=fmt).answer(table)
    second = replace(op, operation="add", formats=(fmt, op.formats[2])).answer({"a": first["out"], "b": table["c"]})
    return second | ({FLAGS: first[FLAGS] | second[FLAGS]} if op.flags else {})


def _narrowed(op: Arithmetic, narrow: Callable[[np.ndarray], np.ndarray], table: Table) -> Table:
    exact = op.exact(table)
    return op.rounded(replace(exact, values=narrow(exact.values)))


def _refitted(op: Arithmetic, pool: Pool, wrong: np.ndarray) -> Hypothesis | None:
    """The first datapath that gives every result of the pool."""
    parts = pool[trial_rows(wrong)], pool
    for guess in _datapaths(op):
        if not any(wrong_results(op, replace(part, expected=guess.predict(part.inputs))).any() for part in parts):
            return guess
    return None


def _regions(op: Arithmetic, pool: Pool) -> dict[str, np.ndarray]:
    """By the class of a fault that shows only there. A row is in the first that holds it."""
    operands = [values_in(pool.inputs[c.name].ravel(), fmt) for c, fmt in zip(op.inputs, op.formats, strict=True)]
    exact = op.exact(pool.inputs).values
    return {
        "special-value": ~np.isfinite([*operands, exact]).all(axis=0) | (exact == 0),
        "subnormal": np.any([*map(is_subnormal, [*operands, exact], [*op.formats, op.out])], axis=0),
        "overflow": np.abs(exact) > op.out.max,
    }


def _instance(op: Arithmetic, pool: Pool, rows: np.ndarray) -> str:
    row = rows.argmax()

    def value(table: Table, name: str, fmt: Any) -> str:
        return number(float(values_in(table[name][row], fmt)[0]))

    operands = ", ".join(value(pool.inputs, c.name, fmt) for c, fmt in zip(op.inputs, op.formats, strict=True))
    got, expected = (value(table, "out", op.out) for table in (pool.got, pool.expected))
    return f"{op.operation}({operands}) gives {got}, not {expected}"


def _misrounding(op: Arithmetic, pool: Pool, rows: np.ndarray) -> Marked:
    """What the wrong, ordinary `rows` have in common, and all the rows that have it too."""
    ways = (replace(op, rules=replace(op.rules, rounding=way)) for way in ("down", "up"))
    down, up = (way.answer(pool.inputs)["out"].ravel() for way in ways)
    got, instance = bits_of(pool.got["out"].ravel()), _instance(op, pool, rows)
    neighbours = (got == bits_of(down)) | (got == bits_of(up))
    if not neighbours[rows].all():
        return unclassified(f"Ordinary results are wrong ({instance})"), np.ones_like(rows)
    low, high = values_in(down, op.out), values_in(up, op.out)
    # The tie above the largest value lies half of the last step past it.
    last_tie = op.out.max + 2.0 ** (op.out.max_exponent - op.out.mantissa_bits - 1)
    exact = op.exact(pool.inputs).values
    ties = (exact == (low + high) / 2) | (np.abs(exact) == last_tie)
    if ties[rows].all():
        return Cause(
            "rounding", f"Ties go the wrong way under {op.rules.rounding}: {instance}.", "ties"
        ), ties & neighbours
    return Cause("rounding", f"Some results go to the wrong one of their two neighbours: {instance}."), neighbours


def causes(op: Arithmetic, pool: Pool) -> Iterator[Marked]:
    wrong, regions = wrong_results(op, pool), _regions(op, pool)
    ordinary, left = ~np.any(list(regions.values()), axis=0), wrong_rows(op, pool)
    guess = _refitted(op, pool, wrong) if wrong.any() else None
    if not guess and (wrong & ordinary).any():
        guess = _refitted(op, pool[ordinary], wrong[ordinary])
    if guess:
        predicted = replace(pool, expected=guess.predict(pool.inputs))
        explained = wrong & ~wrong_results(op, predicted) | left & ~wrong_rows(op, predicted)
        yield guess.cause, explained
        left &= ~explained
    elif (wrong & ordinary).any():
        cause, alike = _misrounding(op, pool, wrong & ordinary)
        yield cause, (explained := wrong & alike & ~regions["special-value"])
        left &= ~explained
    openings = {
        "special-value": "A zero, an infinity or a NaN is mishandled",
        "subnormal": "Subnormal operands or results are mishandled",
        "overflow": "Results past the largest value are mishandled",
    }
    for fault, region in regions.items():
        if (rows := left & wrong & region).any():
            yield Cause(fault, f"{openings[fault]}: {_instance(op, pool, rows)}."), rows
            left &= ~rows
    untouched = left | ~wrong_rows(op, pool)
    for flag in Flags if op.flags else ():
        if (rows := left & ((pool.got[FLAGS] ^ pool.expected[FLAGS]).ravel() & flag.value > 0)).any():
            yield Cause(FLAGS, _flag_sentence(op, pool, flag, rows, untouched), f"{flag.words}-flag"), rows


def _flag_sentence(op: Arithmetic, pool: Pool, flag: Flags, rows: np.ndarray, judged: np.ndarray) -> str:
    """`rows` have the right result, and this flag wrong. `judged` are those that no other fault touches."""

    def raised(table: Table, one: Flags = flag) -> np.ndarray:
        return table[FLAGS].ravel() & one.value > 0

    got, guesses = raised(pool.got), {}
    if flag == Flags.UNDERFLOW:
        other, word = ("after", "flags") if op.rules.tininess == "before" else ("before", "flags-before")
        under_other = replace(op, rules=replace(op.rules, tininess=other)).answer(pool.inputs)
        small = np.abs(values_in(pool.expected["out"].ravel(), op.out)) < 2.0**op.out.min_exponent
        guesses = {
            f"Tininess is detected {other} rounding. If that is meant, say /{word} in the id.": raised(under_other),
            "Underflow is raised only if the delivered result is under the least normal, so it is missed on tiny "
            "values that round up to it.": small & raised(pool.expected, Flags.INEXACT),
            "Underflow is raised on exact subnormal results too.": raised(pool.expected)
            | is_subnormal(op.exact(pool.inputs).values, op.out),
        }
    guesses[f"The {flag.words} flag is never raised."] = np.zeros_like(got)
    missing, spurious = (rows & ~got).sum(), (rows & got).sum()
    counts = [f"missing on {missing}"] * bool(missing) + [f"wrongly raised on {spurious}"] * bool(spurious)
    observed = f"The {flag.words} flag is {' and '.join(counts)} of the rows whose result is right."
    return next((sentence for sentence, guess in guesses.items() if (guess == got)[judged].all()), observed)
