"""Causes that lie after the sum: in out_scale, the bias or the cast to the output."""

import ml_dtypes
import numpy as np

from fpsim.golden.problems import Problem
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses.powers import MISUSES, fault_of
from fpsim.harness.ops.matmul.diagnosis.experiments import small_sums, without_epilogue
from fpsim.harness.ops.matmul.source import Multiplier
from fpsim.matmul.rounding import to_bits


def epilogue_cause(run: Multiplier, problem: Problem) -> Cause | None:
    """For a problem that passes without its bias, out_scale and output dtype."""
    if "out_scale" in problem.options and (cause := _out_scale(run, problem)):
        return cause
    wide = problem.but(out_dtype=None)
    if "bias" in problem.options and not run.passes(wide) and run.passes(wide.but(bias=None)):
        return Cause("epilogue", f"This product is right without its bias, but {_fate_of_bias(run, wide)}.", "bias")
    if "out_dtype" in problem.options and run.passes(wide):
        return _narrowing(run, problem)
    if "out_scale" not in problem.options:  # it passed this time
        return None
    return Cause("epilogue", "This product is right until out_scale is applied.", "out-scale")


def _out_scale(run: Multiplier, problem: Problem) -> Cause | None:
    quarter = small_sums(problem).but(out_scale=np.array(0.25, np.float32))
    got = run.values(quarter)
    for power, misuse in MISUSES.items():
        if (got == 2 * 0.25**power).all():
            sentence = (
                f"For {problem.out_dtype} output, out_scale is {misuse}: a sum of 2 under 0.25 gives {got.flat[0]:g}."
            )
            return Cause(fault_of(power), sentence, "out-scale")
    return None


def _fate_of_bias(run: Multiplier, wide: Problem) -> str:
    """Fits y = out_scale * (sum + weight * bias)."""
    gain, bias = float(wide.options.get("out_scale", 1)), values_of(wide.options["bias"])
    weights = (run.values(wide) / gain - values_of(without_epilogue(wide).expected)) / bias
    weight = float(np.median(weights))
    if not np.allclose(weights, weight, rtol=0.01, atol=1e-4):
        return "outputs do not get their own bias"
    if abs(weight) < 1e-5:
        return "the bias is left out"
    if np.isclose(weight, 1, atol=0.01):
        return "the bias is off in its low bits"
    if gain != 1 and np.isclose(weight * gain, 1):
        return "the bias is added after out_scale, which should multiply it"
    if np.allclose(run.values(small_sums(wide).but(bias=wide.options["bias"])), 2 + bias):
        return f"the bias is added before the scales, which multiply it by {weight:.4g}"
    return f"the bias counts {weight:.4g} times"


def _narrowing(run: Multiplier, problem: Problem) -> Cause:
    dtype, result = problem.out_dtype, run(problem)
    got, wrong = values_of(result), run.wrong(problem, result)
    wide, info = values_of(problem.but(out_dtype=None).expected), ml_dtypes.finfo(dtype)
    if (np.abs(wide[wrong]) > float(info.max)).all():
        return Cause("overflow", f"A result beyond the range of {dtype} must saturate, and gives {got[wrong][0]:g}.")
    if not np.isfinite(got[wrong]).any():
        return Cause(
            "epilogue", f"Results that fit {dtype} are not finite, as when the sum is narrowed before it is scaled."
        )
    twice = Cause("epilogue", f"The result is right in float32, but in {dtype} it is not that result rounded once.")
    return directed_rounding(got, wide, dtype) or twice


def directed_rounding(got: np.ndarray, wide: np.ndarray, dtype: np.dtype) -> Cause | None:
    info = ml_dtypes.finfo(dtype)
    for rounding in ("toward-zero", "down"):
        if (got == to_bits(wide, info.nmant, info.minexp, rounding).clip(float(info.min), float(info.max))).all():
            return Cause("rounding", f"The cast to {dtype} rounds {rounding}, not to nearest.")
    return None
