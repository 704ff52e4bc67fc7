"""Calling a backend's scaled_mm and dot, in the layout and the alignment that it declares."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fpsim.blocks import padded
from fpsim.golden.cases.products import Pair, dense
from fpsim.golden.problems import FLOAT32_BITS, LEAST_BITS, Problem
from fpsim.harness.core.bits import as_result, differing, values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.core.errors import BackendError, Raised, may_refuse
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import Declarations
from fpsim.harness.sources.fitting import laid_out
from fpsim.harness.sources.host import Reply
from fpsim.harness.sources.live import LiveSource
from fpsim.records import Quantized


def declared_bits(declared: Declarations) -> int:
    bits = declared.constants.get("ACCUMULATOR_BITS", LEAST_BITS)
    if not (isinstance(bits, int) and LEAST_BITS <= bits <= FLOAT32_BITS):
        raise BackendError(f"ACCUMULATOR_BITS must be from {LEAST_BITS} to {FLOAT32_BITS}, got {bits!r}")
    return bits


def narrow_output(declared: Declarations) -> str | None:
    """The output dtype of a bare product that cannot give float32."""
    dtype = declared.constants.get("OUTPUT_DTYPE", "float32")
    return None if dtype == "float32" else dtype


def multiples(declared: Declarations, pair: Pair) -> tuple[int, int]:
    """What the rows and K of a backend's operands must be multiples of."""
    if not declared.whole_blocks:
        return declared.multiple_of
    return max(recipe.scheme.block[0] or 1 for recipe in pair), pair[0].scheme.block[1] or 1


def plainest_mixed(pair: Pair) -> Problem:
    return dense(pair, "dense", "nibble-order", "", (2, 3, 128))


def grown(problem: Problem, rows: int = 1, columns: int = 1, rows_of_a: int | None = None) -> Problem:
    """With zero elements up to these multiples, under the scales of the nearest real block."""
    rows_of_a = rows_of_a or rows

    def grow(q: Quantized, rows: int) -> Quantized:
        codes = np.pad(q.codes, ((0, -q.shape[0] % rows), (0, -q.shape[1] % columns)))
        return replace(q, codes=codes, scales=padded(q.scales, q.recipe.scheme.scales_shape(codes.shape), "edge"))

    if not np.remainder(problem.shape, (rows_of_a, rows, columns)).any():
        return problem
    bias = problem.options.get("bias")
    bias = None if bias is None else np.pad(bias, (0, -len(bias) % rows))
    return replace(problem, a=grow(problem.a, rows_of_a), b=grow(problem.b, rows)).but(bias=bias)


def wrong_outputs(problem: Problem, got: np.ndarray, bits: int) -> np.ndarray:
    """Those that no order of summation gives, in an accumulator of so many bits."""
    # The cases expect no zero, but the experiments of a diagnosis do.
    unequal = differing(got, problem.expected, zeros_intended=True)
    if problem.exact or not unequal.any():
        return unequal & ((values_of(got) != 0) | (values_of(problem.expected) != 0) | ("unit" in problem.options))
    low, high = map(values_of, problem.interval(bits))
    return unequal & ~((low <= values_of(got)) & (values_of(got) <= high))


@dataclass(frozen=True)
class Multiplier:
    """A backend's scaled_mm. `padding` fills the unused bytes of the scales; None repeats the first scale."""

    backend: Backend
    padding: int | None = 0
    view: str | None = None

    @property
    def plain(self) -> Self:
        return replace(self, padding=0, view=None)

    def request(self, problem: Problem, rows: int = 1, columns: int = 1) -> Reply:
        """On operands that are padded to these multiples, and to the backend's own."""
        declared, (m, n, _) = self.backend.declared, problem.shape
        if "out_dtype" not in problem.options and (only := narrow_output(declared)):
            return self._as_if_wide(problem, only, rows, columns)
        needed = multiples(declared, problem.pair)
        needed_by_a = declared.constants.get("ROWS_OF_A", needed[0])
        sent = grown(problem, *map(int, np.lcm((rows, columns, rows), (*needed, needed_by_a))))
        # A chip has only its own unit.
        options = {
            name: value for name, value in sent.options.items() if name != "unit" or declared.accepts("scaled_mm", name)
        }
        a, b = (laid_out(q, declared.layout, self.padding, self.view) for q in (sent.a, sent.b))
        reply = self.backend.request("scaled_mm", a, b, **options)
        got = reply.value
        if problem.out_dtype.itemsize == 1 and getattr(got, "dtype", None) == np.uint8:
            got = got.view(problem.out_dtype)
        return replace(reply, value=as_result(got, sent.shape[:2], problem.out_dtype)[:m, :n])

    def _as_if_wide(self, problem: Problem, dtype: str, rows: int, columns: int) -> Reply:
        """For the experiments of a diagnosis. An output that is right in its narrow dtype is taken to be exact."""
        reply = self.request(narrow := problem.but(out_dtype=dtype), rows, columns)
        wrong = self.wrong(narrow, reply.value)
        return replace(reply, value=np.where(wrong, reply.value.astype(np.float32), problem.expected))

    def __call__(self, problem: Problem, rows: int = 1, columns: int = 1) -> np.ndarray:
        return self.request(problem, rows, columns).value

    def values(self, problem: Problem) -> np.ndarray:
        return values_of(self(problem))

    def wrong(self, problem: Problem, got: np.ndarray) -> np.ndarray:
        return wrong_outputs(problem, got, declared_bits(self.backend.declared))

    def passes(self, problem: Problem, rows: int = 1, columns: int = 1) -> bool:
        return not self.wrong(problem, self(problem, rows, columns)).any()


class Products(LiveSource[Call]):
    """A case gives a "problem", and perhaps a "view" or a "padding" to send it with."""

    def __init__(self, backend: Backend, subject: str) -> None:
        super().__init__(backend, subject)
        self._answered: set[Pair] = set()
        self._refused: dict[Pair, tuple[str, str]] = {}

    def false_refusals(self) -> list[tuple[str, str]]:
        """The error and the case for each pairing that raised, though it is taken at other times or no other is."""
        return [error for pair, error in self._refused.items() if pair in self._answered or not self._answered]

    def reply(self, case: Call) -> Reply:
        return self.multiplier(case).request(case.inputs["problem"])

    def multiplier(self, case: Call) -> Multiplier:
        return Multiplier(self.backend, case.inputs.get("padding", 0), case.inputs.get("view"))

    def __call__(self, case: Call) -> Call:
        problem = case.inputs["problem"]
        try:
            with may_refuse("views" if "view" in case.inputs else None):
                reply = self.reply(case)
        except Raised as error:
            # Declaring two recipes is no promise to mix them. A backend that mixes them once must always do so.
            if problem.a.recipe != problem.b.recipe:
                self._refused[problem.pair] = str(error), case.case
                with may_refuse("operands of two recipes"):
                    self.multiplier(case).plain.request(plainest_mixed(problem.pair))
            raise
        self._answered.add(problem.pair)
        return Call.answering(case, {"out": reply.value}, reply.side_effect)


class Dots(LiveSource[Call]):
    """A case's inputs are the arguments of `dot`."""

    def __call__(self, case: Call) -> Call:
        options = {
            name: value for name, value in case.inputs.items() if name != "unit" or self.declared.accepts("dot", name)
        }
        operands = [options.pop(name) for name in ("a", "b", "a_format", "b_format")]
        reply, expected = self.backend.request("dot", *operands, **options), case.expected["out"]
        return Call.answering(case, {"out": as_result(reply.value, expected.shape, expected.dtype)}, reply.side_effect)
