"""What the checks of messages share."""

import numpy as np

from fpsim.golden.cases.wire import codec_cases
from fpsim.golden.model import Case
from fpsim.golden.store import shipped
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses.patterns import LOW_BITS
from fpsim.harness.ops.check import Check
from fpsim.harness.sources.declarations import Declarations
from fpsim.records.wire import HFP8


def codecs(declared: Declarations) -> list[str]:
    return declared.names("CODECS") or list(HFP8)


def golden_cases(check: Check) -> list[Case]:
    """Released ones where there are any, and otherwise the same inputs through the simulator."""
    operation, codec = check.operation.name, check.subject
    stored = codec in shipped().subjects(operation)
    cases = shipped().cases(operation, codec) if stored else [c for c in codec_cases(codec) if c.operation == operation]
    return [case for case in cases if case.domain == "core" or check.declared.total]


def other_direction(codec: str) -> str | None:
    return next(name for name in HFP8 if name != codec) if codec in HFP8 else None


def is_bias_factor(ratio: float) -> bool:
    """Whether codes that are read with another bias are so many times their values."""
    return ratio > 0 and bool(np.isclose(ratio, np.exp2(np.round(np.log2(ratio))), rtol=LOW_BITS, atol=0))


def dtype_cause(got: np.ndarray, expected: np.ndarray) -> Cause:
    return Cause("wrong-format", f"The output dtype is ignored: asked for {expected.dtype}, the result is {got.dtype}.")
