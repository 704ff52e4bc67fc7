"""Measures an accumulator from the outside, and finds the unit that gives the same bits."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import product

import numpy as np

from fpsim.harness.core.errors import NO_ANSWER, BackendError
from fpsim.harness.ops.matmul.probe.channels import Channel, channels
from fpsim.harness.sources.backend import Backend
from fpsim.records import UNITS, Unit, UnitLike
from fpsim.records.units import FAMILIES, UNIT_ROUNDINGS

LARGEST_GROUP = 256
# What becomes of 1.5 steps of the alignment grid, and of -1.5. An IEEE adder's grid is finer below a power of two.
TRUNCATIONS = {(1, -1): "toward-zero", (1, -2): "down", (2, -2): "nearest-even", (2, -1.5): "nearest-even"}
SAMPLES, LONG_K = 64, 1024


@dataclass(frozen=True)
class Measurement:
    """`alignment_bits` is None if no term was ever lost. `unit` is "exact", a built-in, a fitted record or None."""

    channel: str
    reach: int
    alignment_bits: int | None = None
    group: int | None = None
    truncation: str | None = None
    unit: UnitLike | None = None
    promote_every: int | None = None
    compared: int = 0

    def summary(self) -> str:
        if self.alignment_bits is None:
            return f"loses no term down to 2^-{self.reach} of the largest"
        groups = f"groups of {self.group}" if self.group else "in no groups that show"
        cut = self.truncation or "by no known rule"
        return f"sums {groups} and keeps {self.alignment_bits} bits below the largest exponent, cutting {cut}"

    def report(self) -> str:
        lines = [f"{self.channel}: {self.summary()}"]
        if self.promote_every:
            lines.append(f"  adds the sum of every {self.promote_every} products in float32")
        if self.unit is None:
            return "\n".join([*lines, "  no unit fits, built in or defined by a Unit record"])
        fit = str(self.unit)
        if isinstance(self.unit, Unit) and self.unit.name not in UNITS:
            fit = _source(replace(self.unit, promote_every=self.promote_every))
        return "\n".join([*lines, f"  fits {fit}, bit for bit on {self.compared} sums"])


def _source(unit: Unit) -> str:
    """The call that makes a record, without the fields that have their defaults."""
    values = {f.name: getattr(unit, f.name) for f in fields(unit)[1:] if getattr(unit, f.name) != f.default}
    values["formats"] = [fmt.name for fmt in unit.formats]
    if unit.block_scales:
        values["block_scales"] = [(fmt.name, width) for fmt, width in unit.block_scales]
    return f"fpsim.Unit({unit.name!r}, {', '.join(f'{name}={value!r}' for name, value in values.items())})"


def probe(backend: Backend, unit: str | None = None) -> list[Measurement]:
    """One measurement for each function and kind of operands that the backend takes. `unit` is passed on to it."""
    measurements, refusals = [], []
    for choices in channels(backend, {} if unit is None else {"unit": unit}):
        for channel in choices:
            try:
                measurements.append(measure(channel))
                break
            except NO_ANSWER as refusal:
                refusals.append(f"{channel}: {refusal}")
    if not measurements:
        raise BackendError(refusals[0] if refusals else "it needs a dot function, or scaled_mm and RECIPES")
    return measurements


def measure(channel: Channel) -> Measurement:
    # Where the large pair can sit so that it meets the small term, whichever way a group is divided inside.
    pairs = [(channel.width, channel.width + 1)] if channel.by_scales else [(2, 3), (4, 5), (4, 8)]
    depths = range(channel.reach + 1)
    buried = channel.planted([[(0, 1, d), (p, 1, 0), (q, -1, 0)] for p, q in pairs for d in depths], 64)
    observed = [(operands, channel.sums(operands)) for operands in (buried, channel.random(SAMPLES, LONG_K))]
    kept = np.cumprod(
        observed[0][1].reshape(len(pairs), -1) == np.ldexp(channel.largest, -np.array(depths)), axis=1
    ).sum(axis=1)
    if not kept.max():
        raise BackendError("gets 1 + 1 - 1 wrong, so there is no accumulator to measure; run `fpsim check`")

    found = Measurement(str(channel), channel.reach, compared=sum(len(sums) for _, sums in observed))
    lossy = np.where(kept <= channel.reach, kept, 0)
    if lossy.any():
        bits, (p, q) = int(lossy.max()) - 1, pairs[lossy.argmax()]
        halves = channel.planted([[(0, x, bits), (p, 1, 0), (q, -1, 0)] for x in (1.5, -1.5)], 64)
        cut = tuple((channel.sums(halves) / np.ldexp(channel.largest, -bits)).tolist())
        found = replace(found, alignment_bits=bits, group=_group(channel, bits), truncation=TRUNCATIONS.get(cut))
    for unit in _candidates(channel, found):
        for length in _promotions(channel, unit):
            if all(np.array_equal(channel.modelled(operands, unit, length), sums) for operands, sums in observed):
                if isinstance(unit, Unit):
                    found = replace(
                        found, group=unit.group, alignment_bits=unit.alignment_bits, truncation=unit.truncation
                    )
                return replace(found, unit=unit, promote_every=length)
    return found


def _group(channel: Channel, bits: int) -> int | None:
    """A small term is lost while it shares a group with a large pair that cancels."""
    step = channel.width if channel.by_scales else 1
    places = range(max(step, 2), LARGEST_GROUP + step, step)
    rows = [[(0, 1, 0), (1, -1, 0), (place, 1, min(bits + 2, channel.reach))] for place in places]
    lost = np.array(places)[channel.sums(channel.planted(rows, LARGEST_GROUP + 128)) == 0]
    return None if LARGEST_GROUP in lost else int(lost.max(initial=0)) + step


def _promotions(channel: Channel, unit: UnitLike) -> list[int | None]:
    if channel.function == "dot" or not isinstance(unit, Unit):
        return [None]
    lengths = (unit.group << doublings for doublings in range(10))
    return [None, *(length for length in lengths if 16 <= length < LONG_K and length % channel.width == 0)]


def _candidates(channel: Channel, found: Measurement) -> Iterator[UnitLike]:
    scheme = channel.recipe.scheme
    yield "exact"
    able = (unit for unit in UNITS.values() if not unit.lacks((scheme.element,), scheme.scale_format, channel.width))
    yield from (unit for unit in able if unit.alignment_bits == found.alignment_bits)
    if found.alignment_bits is None or found.group is None:
        return
    # The scan sees only so much: a group may be a part of a block, or end in places that are summed apart.
    for group in filter(
        None, dict.fromkeys((found.group, -(-found.group // 4) * 4, found.group // 2, found.group + 1))
    ):
        sample = channel.random(2 * SAMPLES, -(-max(group, 8) // channel.width) * channel.width)
        sums = channel.sums(sample)
        records = _records(channel, group, found.alignment_bits, found.truncation or "toward-zero")
        yield from (unit for unit in records if np.array_equal(channel.modelled(sample, unit), sums))


def _records(channel: Channel, group: int, bits: int, truncation: str) -> Iterator[Unit]:
    """Every unit with these measures, the widest sum first."""
    scheme = channel.recipe.scheme
    block_scales = ((scheme.scale_format, channel.width),) if scheme.scale_format else ()
    terms = dict.fromkeys((1, 16, channel.width) if channel.by_scales else (1,))
    adders = [(bits, sum_bits, truncation) for sum_bits in range(23, 0, -1)]
    if group == 1:  # every term goes through a sum, whose width may be what was measured
        adders += [(wider, bits, cut) for wider in range(35, bits, -1) for cut in UNIT_ROUNDINGS]
    for family, term, rounding, (alignment_bits, sum_bits, cut) in product(FAMILIES, terms, UNIT_ROUNDINGS, adders):
        with suppress(ValueError):  # not every combination makes a unit
            yield Unit(
                "measured",
                group=group,
                alignment_bits=alignment_bits,
                sum_bits=sum_bits,
                truncation=cut,
                rounding=rounding,
                family=family,
                term=term,
                formats=(scheme.element,),
                block_scales=block_scales,
            )
