"""What a cast does where libraries lawfully differ. Nothing here is judged; the report shows it."""

from collections.abc import Callable

import numpy as np

from fpsim.codec import decode
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.core.exhibits import number
from fpsim.harness.ops.casts.judge import EncodeJudge, unrepresentable
from fpsim.records import OVERFLOWS, Format

SHOWN_CODES = 4


def observe(judge: EncodeJudge) -> None:
    calls, observed = [call for call in judge.calls if call.twin is None], judge.result.observed
    if not calls:
        return
    observed["beyond_range"] = _beyond_range(judge.format, calls)
    observed["overflow"] = [name for name in OVERFLOWS if any(call.inputs["overflow"] == name for call in calls)]
    observed["rounding"] = list(dict.fromkeys(call.inputs["rounding"] for call in calls))
    x = np.concatenate([values_of(call.inputs["x"]).ravel() for call in calls])
    got = np.concatenate([call.outputs["codes"].ravel() for call in calls])
    chosen = unrepresentable(x, judge.format) & (got != np.concatenate([judge.expected(c).ravel() for c in calls]))
    kinds: dict[str, Callable[[np.ndarray], np.ndarray]] = {"nan": np.isnan}
    if not judge.format.signed:
        kinds |= {"zero": lambda x: x == 0, "negative": lambda x: x < 0}
    for name, select in kinds.items():
        codes = np.unique(got[select(x)])[:SHOWN_CODES]
        observed[name] = [f"0x{code:02x} ({number(float(decode(code, judge.format)))})" for code in codes]
        if (chosen & select(x)).any() and not judge.total:
            judge.result.note(f"{name} input gives {', '.join(observed[name])}, a lawful choice")


def _beyond_range(fmt: Format, calls: list[Call]) -> dict[str, dict[str, list[str]]]:
    """For each overflow policy, what a finite value beyond the format's range becomes, and what infinity becomes."""
    seen: dict[str, dict[str, set[str]]] = {}
    for call in calls:
        if call.inputs["rounding"] == calls[0].inputs["rounding"]:
            x, got = values_of(call.inputs["x"]), values_of(call.outputs["codes"], fmt)
            for name, where in (("large", (x >= 2 * fmt.max) & (x < np.inf)), ("infinity", x == np.inf)):
                words = {_in_words(value, fmt) for value in np.unique(got[where])}
                seen.setdefault(call.inputs["overflow"], {}).setdefault(name, set()).update(words)
    return {policy: {name: sorted(words) for name, words in kinds.items()} for policy, kinds in seen.items()}


def _in_words(value: float, fmt: Format) -> str:
    if np.isnan(value):
        return "NaN"
    return {np.inf: "inf", fmt.max: "max"}.get(value, "another number")
