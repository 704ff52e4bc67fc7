"""Findings for encode and decode."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from fpsim.harness.check import Check
from fpsim.harness.compare import differing, locate, shown, values_of
from fpsim.harness.diagnosis.causes import Cause, corroborated, quietly, wrapped_offset
from fpsim.harness.diagnosis.encoding import decoding_causes, encoding_causes
from fpsim.harness.faults import Fault
from fpsim.harness.results import Finding
from fpsim.records import Format


@dataclass(eq=False)
class Batch:
    """One call of a cast, on `cases` laid end to end. Where `free` is set, any answer is lawful."""

    x: np.ndarray
    options: dict[str, Any]
    expected: np.ndarray
    cases: list[str]
    sizes: list[int]
    free: np.ndarray
    got: np.ndarray = field(default_factory=lambda: np.empty(0))
    wrong: np.ndarray = field(default_factory=lambda: np.empty(0, bool))


def _finding(cause: Cause, fmt: Format, parts: list[tuple[Batch, np.ndarray]]) -> Finding:
    """The example is one element of the first batch that shows the cause: the one nearest to 1."""
    parts = [(batch, mask.ravel()) for batch, mask in parts if mask.any()]
    owners = [np.repeat(np.arange(len(batch.cases)), batch.sizes) for batch, _ in parts]
    cases = [batch.cases[i] for (batch, mask), owner in zip(parts, owners, strict=True) for i in np.unique(owner[mask])]
    (batch, mask), owner = parts[0], owners[0]
    decoding = batch.x.dtype == np.uint8
    with np.errstate(all="ignore"):
        wide = values_of(batch.x, fmt if decoding else None).ravel()
        plainness = np.nan_to_num(np.abs(np.log2(np.abs(wide))), nan=2e3, posinf=1e3) + 0.01 * np.signbit(wide)
    at = np.flatnonzero(mask)[plainness[mask].argmin()]
    options = {k: shown(v.flat[at]) if isinstance(v, np.ndarray) else v for k, v in batch.options.items()}
    got, expected = (
        {"values": shown(a.flat[at])} if decoding else {"codes": shown(a.flat[at], fmt)}
        for a in (batch.got, batch.expected)
    )
    given = {"codes": shown(batch.x.flat[at], fmt)} if decoding else {"x": shown(batch.x.flat[at])}
    within = mask.reshape(batch.x.shape) if len(batch.cases) == 1 else mask[owner == owner[at]]
    return Finding(
        cause.fault,
        cause.sentence,
        batch.cases[owner[at]],
        given | options,
        got,
        expected,
        cases=cases,
        **locate(within),
    )


def _layout_findings(fmt: Format, batches: list[Batch], views: list[Batch]) -> Iterator[Finding]:
    """Faults that go by where an element is, not by its value."""
    failing = [batch for batch in batches if batch.wrong.any()]
    if views:
        sentence = f"A {views[0].options['view']} view gives other results than its copy: its strides are ignored."
        yield _finding(Cause("stride", sentence), fmt, [(view, view.wrong) for view in views])
    if not failing:
        return
    cause = wrapped_offset([batch.wrong for batch in failing])
    tails = [batch.wrong.size - int(batch.wrong.argmax()) for batch in failing]
    if len(failing) > 1 and all(t < 128 and not b.got.ravel()[-t:].any() for t, b in zip(tails, failing, strict=True)):
        cause = Cause(
            "ragged", "The last elements are left as zeros unless the length is a multiple of the kernel's step."
        )
    if not any(batch.got.any() for batch in batches):
        cause = Cause("unwritten", "Every result is zero: the output is never written.")
    if cause:
        yield _finding(cause, fmt, [(batch, batch.wrong) for batch in failing])
        batches.clear()


def _split(mask: np.ndarray, batches: list[Batch]) -> list[tuple[Batch, np.ndarray]]:
    return list(zip(batches, np.split(mask, np.cumsum([batch.x.size for batch in batches])[:-1]), strict=True))


def _joined(batches: list[Batch], name: str) -> np.ndarray:
    return np.concatenate([getattr(batch, name).ravel() for batch in batches])


def _reproduces(fault: Fault, function: str, fmt: Format, batches: list[Batch]) -> bool:
    def alike(batch: Batch) -> bool:
        theirs = getattr(fault.make(fmt.name), function)(batch.x, fmt.name, **batch.options)
        unlike = differing(theirs, batch.got, fmt if function == "encode" else None, zeros_intended=True)
        return not (unlike & ~batch.free).any()

    return quietly(lambda: all(map(alike, sorted(batches, key=lambda batch: not batch.wrong.any())[:12])))


def encode_findings(check: Check, fmt: Format, batches: list[Batch], views: list[Batch]) -> Iterator[Finding]:
    yield from _layout_findings(fmt, batches, views)
    modes = list(dict.fromkeys(batch.options["rounding"] for batch in batches))
    by_mode = sorted(batches, key=lambda batch: modes.index(batch.options["rounding"]))
    explained: list[tuple[Cause, list]] = []
    for rounding, same in groupby(by_mode, lambda batch: batch.options["rounding"]):
        group = list(same)
        if not (wrong := _joined(group, "wrong")).any():
            continue
        x = np.concatenate([values_of(batch.x).ravel() for batch in group])
        causes = encoding_causes(fmt, x, _joined(group, "got"), _joined(group, "expected"), wrong, rounding)
        earlier = {cause.fault: parts for cause, parts in explained}
        for cause, mask in causes:
            if earlier:  # a fault in the first mode that fails looks different in the others
                earlier.get(cause.fault, explained[0][1]).extend(_split(mask, group))
            else:
                explained.append((cause, _split(mask, group)))
    for cause, parts in explained:
        if len(explained) == 1:
            cause = corroborated(check, cause, lambda fault: _reproduces(fault, "encode", fmt, batches))
        yield _finding(cause, fmt, parts)


def decode_findings(check: Check, fmt: Format, batches: list[Batch], views: list[Batch]) -> Iterator[Finding]:
    yield from _layout_findings(fmt, batches, views)
    if batches and (wrong := _joined(batches, "wrong")).any():
        causes = decoding_causes(fmt, _joined(batches, "x"), values_of(_joined(batches, "got")), wrong)
        for cause, mask in causes:
            if len(causes) == 1:
                cause = corroborated(check, cause, lambda fault: _reproduces(fault, "decode", fmt, batches))
            yield _finding(cause, fmt, _split(mask, batches))
