"""What a backend does with the values that each expert has of its own: alpha, the global scale and the bias."""

from collections.abc import Iterator

import numpy as np

from fpsim.golden.grouped import GroupedProblem
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.exhibits import first_place
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses.powers import MISUSES, fault_of
from fpsim.harness.ops.grouped.diagnosis.places import experts_of
from fpsim.harness.ops.grouped.source import Answer
from fpsim.records.arguments import WIDE_DTYPES

STAGES = {"alpha": "alpha", "global_scale": "global scale", "bias": "bias"}
TOPIC = "expert-scales"
# A few roundings of float32, or one of a narrow output.
_TOLERANCES = {"float32": 2.0**-20, "float16": 2.0**-10, "bfloat16": 2.0**-7}

# A cause, and the values that the experts would get under it.
Guess = tuple[Cause, np.ndarray]


def misused(stage: str, answer: Answer) -> Cause | None:
    """For a call that is right without this feature."""
    problem, experts = answer.problem, experts_of(answer.problem, answer.own_wrong)
    own = values_of(np.asarray(problem.b.global_scale) if stage == "global_scale" else problem.options[stage])
    guesses = _biases(problem, own, experts[0]) if stage == "bias" else _scales(STAGES[stage], problem, own, experts[0])
    for cause, used in guesses:
        if _fits(answer, _under(stage, problem, used)).all():
            return cause
    return _of_one_expert(stage, answer, own, experts[0])


def _under(stage: str, problem: GroupedProblem, used: np.ndarray) -> np.ndarray:
    """The outputs, if the experts got these values."""
    if stage != "global_scale":
        return problem.but(**{stage: used}).wide
    ratio = used / problem.b.global_scale
    return problem.but(alpha=1 / ratio if problem.b.recipe.global_divides else ratio).wide


def _fits(answer: Answer, predicted: np.ndarray) -> np.ndarray:
    return np.isclose(answer.values, predicted, rtol=_TOLERANCES[answer.problem.out_dtype.name], atol=0)


def _borrowed(name: str, problem: GroupedProblem, own: np.ndarray) -> Iterator[tuple[bool, str, np.ndarray]]:
    """Ways to get another expert's value: whether one serves all, the words, and the values."""
    index = np.arange(len(own))
    for other in dict.fromkeys([0, index[-1], *problem.active[:1]]):
        yield True, f"Expert {other}'s {name} is used for all experts", own[np.full_like(index, other)]
    for step, side in ((-1, "before"), (1, "after")):
        for mode in ("wrap", "clip"):
            yield False, f"Each expert gets the {name} of the one {side} it", own.take(index + step, 0, mode=mode)
    ranks = np.searchsorted(problem.active, index).clip(0, index[-1])
    yield False, f"The {name} is picked by counting only the groups that are not empty", own[ranks]


def _scales(name: str, problem: GroupedProblem, own: np.ndarray, expert: int) -> Iterator[Guess]:
    def guess(fault: str, words: str, used: np.ndarray) -> Guess:
        used = np.broadcast_to(used, own.shape)
        got, right = (", ".join(f"{value:.7g}" for value in np.ravel(each[expert])) for each in (used, own))
        return Cause(fault, f"{words}: expert {expert} gets {got}, not {right}.", TOPIC), used

    for power, misuse in MISUSES.items():
        yield guess(fault_of(power), f"The experts' {name} is {misuse}", own**power)
    if own.ndim == 2:
        for words, one in (
            ("The gate's", own[:, :1]),
            ("The up half's", own[:, 1:]),
            ("The larger", own.max(1)[:, None]),
        ):
            yield guess("scale-shared", f"{words} alpha serves both halves of an expert", one)
        yield guess("scale-index", "The gate and the up half exchange their alphas", own[:, ::-1])
    for shared, words, used in _borrowed(name, problem, own):
        yield guess("scale-shared" if shared else "scale-index", words, used)
    for words, one in (("largest", own.max()), ("smallest", own.min()), ("mean", own.mean())):
        yield guess("scale-shared", f"The {words} {name} is used for all experts", one)
    for dtype in ("bfloat16", "float16"):
        yield guess("unrounded-scale", f"The {name} is narrowed to {dtype}", values_of(own.astype(WIDE_DTYPES[dtype])))


def _biases(problem: GroupedProblem, own: np.ndarray, expert: int) -> Iterator[Guess]:
    def guess(words: str, used: np.ndarray) -> Guess:
        return Cause("epilogue", f"{words}; expert {expert} is the first that is wrong.", "bias"), used

    yield guess("The bias is left out", 0 * own)
    yield guess("The bias is added twice", 2 * own)
    if "alpha" in problem.options:
        yield guess("The bias is added before alpha", own * problem.options["alpha"][:, None])
    yield from (guess(words, used) for _, words, used in _borrowed("bias", problem, own))


def _of_one_expert(stage: str, answer: Answer, own: np.ndarray, expert: int) -> Cause | None:
    """For a fault that follows no rule across the experts."""
    problem, name, place = answer.problem, STAGES[stage], answer.problem.place(expert)
    if stage == "bias":
        return Cause("epilogue", f"Expert {expert} is right without a bias, and does not get its own.", "bias")
    got, wrong = answer.values[place], answer.own_wrong[place]
    if wrong.all() and not (np.isfinite(got) & (got != 0)).any():
        lost = "are not finite" if got.any() else "are all zero"
        lost += f" under its own {name}, as when a scale is zero or was never loaded"
        return Cause("zero-collapse", f"Expert {expert}'s outputs {lost}.", TOPIC)
    for other in range(len(own)):
        used = np.broadcast_to(own[other], own.shape)
        if _fits(answer, _under(stage, problem, used))[place][wrong].all():
            whose = f"Expert {expert}" if wrong.all() else f"Output {list(first_place(wrong))} of expert {expert}"
            return Cause("scale-index", f"{whose} gets another expert's {name}, equal to expert {other}'s.", TOPIC)
    ratio = (got / problem.wide[place])[wrong]
    if np.allclose(ratio, ratio[0], rtol=_TOLERANCES[problem.out_dtype.name], atol=0):
        factor = f"and {ratio[0]:.7g} times what it should be with it"
        fault = "unrounded-scale" if abs(ratio[0] - 1) <= _TOLERANCES["bfloat16"] else "scale-misapplied"
        return Cause(fault, f"Expert {expert}'s result is right without its own {name}, {factor}.", TOPIC)
    return None
