"""The check of blockwise_linear: the layer stores and multiplies in the FP8 type that it is given."""

from typing import Any

import numpy as np

from fpsim.golden.store import shipped
from fpsim.golden.summable import linear_inputs
from fpsim.golden.tensors import BF16, F32
from fpsim.gradients import blockwise_linear
from fpsim.harness.backend import BackendError
from fpsim.harness.check import Check, Operation
from fpsim.harness.compare import as_result, values_of
from fpsim.harness.diagnosis.causes import Cause, constant_ratio, unclassified
from fpsim.harness.fitting import fit, require_dtype
from fpsim.harness.mismatches import agrees, mismatch, report_once, same
from fpsim.harness.results import Finding
from fpsim.records import Format, get_format
from fpsim.records.formats import E4M3FN, LIBRARY_NAMES
from fpsim.records.operands import FP8_OUTPUTS
from fpsim.records.training import blockwise_recipes

Inputs = dict[str, np.ndarray]


def _call(check: Check, inputs: Inputs, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    x, weight = inputs["x"], inputs["weight"]
    require_dtype(check.declared, x.dtype)
    fit(weight, blockwise_recipes(fmt)[1].scheme, check.declared, keep_shape=True)
    results: Any = check.backend.call("blockwise_linear", x, weight, fmt.name, bias=inputs["bias"])
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise BackendError(f"returned {type(results).__name__}, not the output and the stored weight")
    return as_result(results[0], (len(x), len(weight)), x.dtype), np.asarray(results[1])


def _stored_cause(inputs: Inputs, codes: np.ndarray, fmt: Format) -> Cause:
    for other in FP8_OUTPUTS.values():
        if same(codes, blockwise_linear(dtype=other, **inputs)[1].view(np.uint8)):
            return Cause("wrong-format", f"The FP8 dtype is ignored: asked for {fmt}, the layer stores {other} codes.")
    return unclassified("The stored weight is not the 128x128 quantization")


@np.errstate(all="ignore")
def _output_cause(inputs: Inputs, got: np.ndarray, due: np.ndarray, fmt: Format) -> Cause:
    ours, right, bias = values_of(got), values_of(due), values_of(inputs["bias"])
    if np.allclose(ours, right - bias, rtol=2.0**-7, atol=0.5):
        return Cause("epilogue", "The layer's output lacks its bias.")
    if (ratio := constant_ratio((ours - bias) / (right - bias), 2.0**-5)) and round(np.log2(abs(ratio)), 1) in (
        -2,
        -1,
        1,
        2,
    ):
        return Cause(
            "wrong-format", f"Products are {ratio:.2g} times the right ones: {fmt} codes are read with another bias."
        )
    return unclassified("The weight is stored right but the output is wrong")


def _judged(check: Check, case: str, inputs: Inputs, due: Inputs, fmt: Format) -> Finding | None:
    try:
        output, stored = _call(check, inputs, fmt)
    except BackendError as error:
        if not error.refusal or fmt == E4M3FN:
            raise
        _call(check, inputs, E4M3FN)
        return Finding("wrong-format", f"The layer takes e4m3fn but refuses {fmt}: it {error}", case, {}, {}, {})
    if stored.dtype.name not in (LIBRARY_NAMES[fmt], "uint8"):
        sentence = f"The FP8 dtype is ignored: asked for {fmt}, the layer stores {stored.dtype}."
        return Finding("wrong-format", sentence, case, {}, {"dtype": stored.dtype.name}, {"dtype": LIBRARY_NAMES[fmt]})
    if not same(codes := stored.view(np.uint8), due["weight"]):
        return mismatch(_stored_cause(inputs, codes, fmt), case, inputs, "weight", codes, due["weight"])
    if not agrees(output, due["output"]):
        return mismatch(
            _output_cause(inputs, output, due["output"], fmt), case, inputs, "output", output, due["output"]
        )
    return None


def _check(check: Check) -> None:
    fmt = get_format(check.subject)
    tiles = linear_inputs(*blockwise_recipes(fmt), (3, 256), 256, F32 if "float32" in check.declared.dtypes else BF16)
    del tiles["grad_output"]
    output, stored = blockwise_linear(dtype=fmt, **tiles)
    golden = shipped().cases("blockwise_linear", fmt)
    trials = [("tiles", tiles, {"output": output, "weight": stored.view(np.uint8)})]
    for name, inputs, due in trials + [(case.id, case.inputs, case.variants[0].outputs) for case in golden]:
        if check.wants(case := check.case_id(name)):
            with check.attempt(case):
                if finding := _judged(check, case, inputs, due, fmt):
                    report_once(check, finding)


_SUBJECTS = [fmt.name for fmt in FP8_OUTPUTS.values()]
OPERATIONS = [Operation("blockwise_linear", lambda d: _SUBJECTS * ("blockwise_linear" in d.functions), _check)]
