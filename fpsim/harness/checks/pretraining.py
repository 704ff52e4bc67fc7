"""The checks of quantize_stochastic and hadamard.

Hardware draws its own random bits, so rounding is judged by its distribution. A backend that has our generator's very
bits is `exact`, and one that declares TOTAL must.
"""

import numpy as np

from fpsim.codec import decode
from fpsim.golden.cases.quantize import fields
from fpsim.golden.store import shipped
from fpsim.golden.tensors import BF16, F32
from fpsim.golden.values import both_signs, magnitudes
from fpsim.harness.check import Check, Operation
from fpsim.harness.compare import as_result, differing
from fpsim.harness.diagnosis.causes import Cause, unclassified
from fpsim.harness.diagnosis.training import hadamard_cause, rounding_cause
from fpsim.harness.fitting import fit, require_dtype
from fpsim.harness.mismatches import agrees, mismatch, same
from fpsim.harness.quantizing import read_result
from fpsim.records import Quantized
from fpsim.records.formats import E2M1, E4M3FN
from fpsim.records.training import PRETRAINING_ROWS

SAMPLES = 256  # rows
# Zero, which some kernels take for "no noise", and seeds that differ only in their low or high word.
SEEDS = (0, 1, 1 << 32)


def _planted() -> np.ndarray:
    """Blocks of amax 6, so that the scale is 1, with values all along each gap of the grid and on it."""
    grid = magnitudes(E2M1)
    shares = np.array([0, 1, 2, 3, 4, 5, 6, 7]) / 8
    values = both_signs((grid[:-1, None] + np.diff(grid)[:, None] * shares).ravel())
    blocks = np.hstack([np.full((16, 1), 6.0), np.resize(values[values != 0], (16, 15))])
    return np.tile(blocks.ravel(), (SAMPLES, 1))


def _rounded(check: Check, x: np.ndarray, **key: int) -> Quantized:
    return read_result(check.backend.call("quantize_stochastic", x, **key), PRETRAINING_ROWS, x.shape)


def _check_distribution(check: Check, case: str) -> None:
    scaled = _planted()
    x = scaled.astype(F32 if "float32" in check.declared.dtypes else BF16)
    require_dtype(check.declared, x.dtype)
    keys = [{"seed": seed} for seed in SEEDS]
    keys += [{"seed": SEEDS[0], "stream": 1}] * check.declared.takes("quantize_stochastic", "stream")
    results = [_rounded(check, x, **key) for key in keys]
    draws = [decode(q.codes, E2M1) for q in results]
    if found := rounding_cause(scaled, draws):
        cause, wrong = found
        check.report(mismatch(cause, case, {"x": x[wrong]}, "values", draws[0], scaled.astype(F32), wrong))
    elif not same(scales := results[0].scales, due := np.full_like(scales, E4M3FN.max_code)):
        cause = unclassified("The scales are not those of rounding to nearest")
        check.report(mismatch(cause, case, {"x": x}, "scales", scales, due))


def _check_stochastic(check: Check) -> None:
    if check.wants(case := check.case_id("distribution")):
        with check.attempt(case):
            _check_distribution(check, case)
    compared, different = False, False
    for golden in () if check.result.findings else shipped().cases("quantize_stochastic", check.subject):
        if not check.wants(golden.id):
            continue
        with check.attempt(golden.id):
            x = fit(golden.inputs["x"], PRETRAINING_ROWS.scheme, check.declared, keep_shape=True)
            for variant in golden.variants:
                got, due, compared = fields(_rounded(check, x, **variant.options)), variant.outputs, True
                for name in (name for name in due if not same(got[name], due[name])):
                    different = True
                    if check.declared.total:
                        cause = Cause("stochastic", "The bits are not the reference generator's.")
                        check.report(
                            mismatch(cause, golden.id, golden.inputs | variant.options, name, got[name], due[name])
                        )
    check.verdict = "exact" if compared and not different else "lawful"


def _check_hadamard(check: Check) -> None:
    """Others may sum in another order, so they get only the case in which nothing rounds."""
    cases = shipped().cases("hadamard", check.subject)
    for golden in sorted(cases, key=lambda case: case.domain):
        if not check.wants(golden.id) or check.result.findings or not (golden.domain == "core" or check.declared.total):
            continue
        with check.attempt(golden.id):
            x, due = golden.inputs["x"], golden.variants[0].outputs["values"]
            require_dtype(check.declared, x.dtype)
            got = as_result(check.backend.call("hadamard", x), due.shape, due.dtype)
            if not agrees(got, due):
                other_order = Cause("operation-order", "The matrix is right, but the transform's sums round otherwise.")
                cause = hadamard_cause(got, due) if golden.domain == "core" else other_order
                check.report(mismatch(cause, golden.id, golden.inputs, "values", got, due, differing(got, due)))


OPERATIONS = [
    Operation("quantize_stochastic", lambda d: ["nvfp4"] * ("quantize_stochastic" in d.functions), _check_stochastic),
    Operation("hadamard", lambda d: ["16"] * ("hadamard" in d.functions), _check_hadamard),
]
