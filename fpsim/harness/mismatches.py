"""A wrong result as a finding, for operations whose results are plain arrays."""

from typing import Any

import numpy as np

from fpsim.harness.check import Check
from fpsim.harness.compare import differing, locate, shown
from fpsim.harness.diagnosis.causes import Cause
from fpsim.harness.results import Finding

SHOWN = 16  # elements of each array


def same(got: Any, due: np.ndarray) -> bool:
    """Whether a result has the dtype, shape and values of another, which may be a hypothesis that is all zeros."""
    if not isinstance(got, np.ndarray) or (got.dtype, got.shape) != (due.dtype, due.shape):
        return False
    return not differing(got, due, zeros_intended=True).any()


def agrees(got: Any, due: np.ndarray) -> bool:
    """Bit for bit, but for the sign of a zero sum, which depends on the order."""
    if got is None or (got.dtype, got.shape) != (due.dtype, due.shape):
        return False
    return not (differing(got, due) & (got != due)).any()


def mismatch(
    cause: Cause, case: str, inputs: dict[str, Any], name: str, got: Any, due: np.ndarray, wrong: Any = None
) -> Finding:
    """Shows the start of each input, and the result from its first wrong element on."""
    given = {key: shown(x.ravel()[:SHOWN]) if isinstance(x, np.ndarray) else x for key, x in inputs.items()}
    if not isinstance(got, np.ndarray) or (got.dtype, got.shape) != (due.dtype, due.shape):
        ours, right = (f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else str(x) for x in (got, due))
        return Finding(cause.fault, cause.sentence, case, given, {name: ours}, {name: right})
    wrong = differing(got, due, zeros_intended=True) if wrong is None else wrong
    got_part, due_part = ({name: shown(x.ravel()[wrong.argmax() :][:SHOWN])} for x in (got, due))
    return Finding(cause.fault, cause.sentence, case, given, got_part, due_part, **locate(wrong))


def report_once(check: Check, finding: Finding) -> None:
    """The plainest cases come first, so the first finding names the cause and later ones join it."""
    if check.result.findings:
        finding.fault = check.result.findings[0].fault
    check.report(finding)
