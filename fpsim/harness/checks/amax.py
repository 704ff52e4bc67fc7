"""amax: the largest finite magnitude, wherever it lies."""

from collections.abc import Iterator

import numpy as np

from fpsim.golden.model import SHORT_NAMES
from fpsim.golden.values import bell
from fpsim.harness.check import Check, Operation
from fpsim.harness.compare import as_result, differing, shown
from fpsim.harness.fitting import fit
from fpsim.harness.results import Finding
from fpsim.quantizer import amax
from fpsim.records import SCHEMES
from fpsim.records.arguments import WIDE_DTYPES


def _inputs() -> Iterator[tuple[str, str, str, np.ndarray]]:
    """Each with the class and the sentence for a backend that passes the ones before it and fails this one."""
    data = bell("amax", (131, 517))

    def with_values(x: np.ndarray, **places: float) -> np.ndarray:
        x = x.copy()
        for place, value in places.items():
            x.flat[{"first": 0, "middle": x.size // 2, "last": -1}[place]] = value
        return x

    small = data[:2, :128]
    yield "plain", "unclassified", "The result is not the largest magnitude.", with_values(small, first=7.3)
    yield (
        "negative",
        "unclassified",
        "The maximum is signed: negative values are missed.",
        with_values(small, first=-7.3),
    )
    yield "tail", "ragged", "The last elements of an odd size are missed.", with_values(data[:3, :37], last=7.3)
    yield "long", "ragged", "The end of a long tensor is missed.", with_values(data, last=7.3)
    sentence = "NaN or infinity takes part in the maximum, which should ignore them."
    yield "nonfinite", "special-value", sentence, with_values(small, first=np.nan, middle=-np.inf, last=7.3)


def check_amax(check: Check) -> None:
    for dtype in WIDE_DTYPES.values():
        for name, fault, sentence, data in _inputs():
            if not check.wants(case := check.case_id(f"{name}.{SHORT_NAMES[dtype.name]}")):
                continue
            with check.attempt(case):
                x = fit(data.astype(dtype), SCHEMES["fp8-e4m3fn-tensor"], check.declared, keep_shape=fault == "ragged")
                got, expected = as_result(check.backend.call("amax", x), (), np.dtype(np.float32)), amax(x)
                if differing(got, expected).any():
                    ends = {"shape": str(x.shape), "first": shown(x.flat[:2]), "last": shown(x.flat[-2:])}
                    check.report(Finding(fault, sentence, case, ends, {"amax": shown(got)}, {"amax": shown(expected)}))
                    break


OPERATIONS = [Operation("amax", lambda declared: ["tensor"] * ("amax" in declared.functions), check_amax)]
