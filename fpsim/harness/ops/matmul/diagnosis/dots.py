"""Why dot products are wrong, from the rows alone: which changed unit or operand gives the very same bits."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.codec import encode
from fpsim.harness.core.bits import differing, values_of
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses import Hypothesis, first_fit
from fpsim.harness.hypotheses.formats import siblings
from fpsim.harness.hypotheses.orders import scale_orders, swapped_pairs
from fpsim.matmul import dot
from fpsim.records import UNITS, Unit, get_format, get_unit
from fpsim.records.units import UNIT_ROUNDINGS

Arguments = dict[str, Any]

# Each hypothesis is tried on a few wrong rows before it faces them all.
TRIAL_ROWS = 16
# Of the terms' total size: what an adder may lose, and a wrong term would exceed.
ACCUMULATOR_ERROR = 2.0**-5


@np.errstate(all="ignore")
def refitted_cause(arguments: Arguments, got: np.ndarray, wrong: np.ndarray) -> Cause | None:
    """`arguments` are those of `dot`, with one row of each array for each element of `got`."""
    arguments = {"unit": "exact", "c": np.zeros_like(got)} | arguments

    def reproduces(predict: Callable[[Arguments, np.ndarray], np.ndarray], rows: np.ndarray) -> bool:
        with suppress(ValueError):  # the changed unit may lack these operands
            return not differing(predict(arguments, rows), got[rows], zeros_intended=True).any()
        return False

    right = values_of(dot(**arguments))
    finite = np.isfinite(right)
    if not finite[wrong].any():
        return Cause("special-value", "NaN or infinity is lost: every sum of finite inputs is right.")
    if (values_of(got) == right)[wrong & finite].all():
        return Cause("special-value", "A zero result has the wrong sign.")
    some = np.flatnonzero(wrong & finite)
    some = some[:: -(-some.size // TRIAL_ROWS)]
    guesses = (*_operand_faults(arguments), *_other_units(arguments))
    if cause := first_fit(
        guesses, lambda predict: all(reproduces(predict, rows) for rows in (some, np.flatnonzero(finite)))
    ):
        return cause
    error = np.nan_to_num(np.abs(values_of(got) - right) / _magnitudes(arguments), nan=np.inf)[wrong & finite].max()
    if error <= ACCUMULATOR_ERROR:
        within = f"2^{int(np.ceil(np.log2(error)))} of the terms' total size"
        return Cause(
            "accumulator",
            f"Sums are off by up to {within}, as when the adder cuts or rounds unlike {arguments['unit']}.",
        )
    return None


def _with(fault: str, sentence: str, changes: Arguments) -> Hypothesis:
    def predict(arguments: Arguments, rows: np.ndarray) -> np.ndarray:
        return dot(**{name: v[rows] if isinstance(v, np.ndarray) else v for name, v in (arguments | changes).items()})

    return Hypothesis(Cause(fault, sentence), predict)


def _magnitudes(arguments: Arguments) -> np.ndarray:
    unsigned = {side: arguments[side] & get_format(arguments[f"{side}_format"]).magnitude_mask for side in "ab"}
    exact = {"c": np.abs(arguments["c"]), "unit": "exact", "accumulator": "float32"}
    return values_of(dot(**arguments | unsigned | exact))


def _operand_faults(arguments: Arguments) -> Iterator[Hypothesis]:
    unit = get_unit(arguments["unit"])
    for side in "ab":
        yield _with(
            "nibble-order", "Adjacent lanes of one operand are exchanged.", {side: swapped_pairs(arguments[side])}
        )
    for sides in ("ab", "a", "b"):
        whose, formats = " and ".join(sides), {side: get_format(arguments[f"{side}_format"]) for side in sides}
        flushed = {
            s: arguments[s] * (np.abs(values_of(arguments[s], f)) >= 2.0**f.min_exponent) for s, f in formats.items()
        }
        yield _with("subnormal", f"Subnormal codes of {whose} are read as zero.", flushed)
        for other in siblings(formats[sides[0]]):
            taking = {"unit": replace(unit, formats=(*unit.formats, other))} if unit and unit.term == 1 else {}
            reading = {f"{side}_format": other for side in sides}
            yield _with("wrong-format", f"The codes of {whose} are read as {other}.", reading | taking)
        if "scale_format" in arguments:
            yield from _scale_faults(arguments, [f"{side}_scales" for side in sides], whose)


def _scale_faults(arguments: Arguments, names: list[str], whose: str) -> Iterator[Hypothesis]:
    fmt = get_format(arguments["scale_format"])
    changes = [
        ("scale-dropped", "are never applied", lambda s: np.full_like(s, encode(1.0, fmt))),
        ("scale-shared", "are all taken from the first block", lambda s: s[:, :1] + 0 * s),
        ("zero-collapse", "are read as zero if subnormal", lambda s: s * (values_of(s, fmt) >= 2.0**fmt.min_exponent)),
    ]
    for fault, how, change in changes:
        yield _with(fault, f"The scales of {whose} {how}.", {name: change(arguments[name]) for name in names})
    for order in scale_orders(f"The scales of {whose} are taken from the wrong places"):
        yield _with("scale-index", order.cause.sentence, {name: order.predict(arguments[name]) for name in names})


def _other_units(arguments: Arguments) -> Iterator[Hypothesis]:
    name = arguments["unit"]

    def like(unit: Unit | str, how: str) -> Hypothesis:
        return _with("accumulator", f"These are not the bits of {name}: {how}.", {"unit": unit})

    for other in ("exact", *UNITS):
        yield like(other, f"they are those of {other}")
    if (unit := get_unit(name)) is None:
        return
    changes: list[Arguments] = [{field: mode} for field in ("truncation", "rounding") for mode in UNIT_ROUNDINGS]
    changes += [{field: 1 << power} for field in ("group", "term") for power in range(8)]
    changes += [{"alignment_bits": bits} for bits in range(35, 0, -1)]
    changes += [{"sum_bits": bits} | also for bits in range(23, 0, -1) for also in ({}, {"alignment_bits": bits})]
    for change in changes:
        with suppress(ValueError):  # not every change makes a unit
            how = " and ".join(f"{field} = {value}, not {getattr(unit, field)}" for field, value in change.items())
            yield like(replace(unit, **change), f"they fit an adder with {how}")
