"""A call of scaled_mm, and the results that any lawful order of summation can give."""

from dataclasses import InitVar, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fpsim.codec import code_values, encode
from fpsim.matmul import scaled_mm
from fpsim.matmul.rounding import to_output
from fpsim.records import Quantized, Recipe
from fpsim.records.operands import output_dtype

# Hopper's and Ada's FP8 accumulators keep 14 significant bits, the fewest of any unit in use.
LEAST_BITS, FLOAT32_BITS = 14, 24
# Scales, their reciprocals, the bias and out_scale each round at most once, as does the reference itself.
EPILOGUE_ROUNDINGS = 12


@dataclass(frozen=True, eq=False)
class Problem:
    """`summable` operands give the same sums in any order, in a 14-bit accumulator, and wherever scales are applied."""

    name: str
    catches: str
    why: str
    a: Quantized
    b: Quantized
    summable: bool = True
    options: dict[str, Any] = field(default_factory=dict)
    # The result in a vector file. `replace` drops it, since it may not hold for the copy.
    recorded: InitVar[np.ndarray | None] = None

    def __post_init__(self, recorded: np.ndarray | None) -> None:
        if recorded is not None:
            vars(self)["expected"] = recorded

    @property
    def label(self) -> str:
        """The name, with the options that tell one variant from another."""
        parts = [value if key == "out_dtype" else key for key, value in self.options.items() if key != "unit"]
        return ".".join([self.name, *parts])

    @property
    def pair(self) -> tuple[Recipe, Recipe]:
        return self.a.recipe, self.b.recipe

    @property
    def shape(self) -> tuple[int, ...]:
        """M, N and K."""
        return self.a.shape[0], *self.b.shape

    @property
    def out_dtype(self) -> np.dtype:
        return output_dtype(self.options.get("out_dtype", "float32"))

    @property
    def exact(self) -> bool:
        """Whether there is only one lawful result. A divisor may be applied as a rounded reciprocal."""
        divisors = [float(q.global_scale or 1) for q in (self.a, self.b) if q.recipe.global_divides]
        return "unit" in self.options or (self.summable and all(np.frexp(g)[0] == 0.5 for g in divisors))

    @cached_property
    def expected(self) -> np.ndarray:
        return scaled_mm(self.a, self.b, **self.options)

    def but(self, **options: Any) -> "Problem":
        """With these options changed; None removes one."""
        return replace(self, options={k: v for k, v in (self.options | options).items() if v is not None})

    def magnitudes(self) -> np.ndarray:
        """The sum of |a * b| under all scales, each subnormal element raised to the least normal, as units align it."""

        def absolute(q: Quantized) -> Quantized:
            element = q.recipe.scheme.element
            codes = q.codes & element.magnitude_mask
            return replace(q, codes=np.where(codes, np.maximum(codes, 1 << element.mantissa_bits), codes))

        return scaled_mm(absolute(self.a), absolute(self.b)).astype(np.float64)

    @np.errstate(all="ignore")
    def interval(self, bits: int = LEAST_BITS) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest lawful result, for an accumulator of so many significant bits.

        Adding a term cuts the term, the running sum and the result. Each cut loses less than u = 2^(1 - bits) of the
        magnitudes' sum, so n non-zero terms lose less than 3nu / (1 - 3nu) of it.
        """
        if self.exact:
            return self.expected, self.expected
        a_live, b_live = (code_values(q.recipe.scheme.element)[q.codes] != 0 for q in (self.a, self.b))
        lost = 3 * (a_live.astype(np.float64) @ b_live.T) * 2.0 ** (1 - (FLOAT32_BITS if self.summable else bits))
        magnitudes, bias = self.magnitudes(), np.abs(np.asarray(self.options.get("bias", 0), np.float64))
        error = lost / (1 - lost) * magnitudes + EPILOGUE_ROUNDINGS * 2.0**-FLOAT32_BITS * (magnitudes + bias)
        error *= self.options.get("out_scale", 1)
        middle = self.but(out_dtype=None).expected
        return to_output(middle - error, self.out_dtype), to_output(middle + error, self.out_dtype)


def operand(recipe: Recipe, values: Any, scales: Any = 1, global_scale: Any = 1) -> Quantized:
    """From the values of the elements and the scales, which the formats must hold exactly."""
    scheme, values = recipe.scheme, np.asarray(values, np.float64)
    stored = np.full(scheme.scales_shape(values.shape), scales, np.float32)
    if scheme.scale_format is not None:
        stored = encode(stored, scheme.scale_format)
    g = np.array(global_scale, np.float32) if scheme.two_level else None
    return Quantized(encode(values, scheme.element), stored, g, recipe)


def elements_of(q: Quantized) -> np.ndarray:
    return code_values(q.recipe.scheme.element)[q.codes].astype(np.float64)


def scales_of(q: Quantized) -> np.ndarray:
    fmt = q.recipe.scheme.scale_format
    return np.asarray(q.scales if fmt is None else code_values(fmt)[q.scales], np.float64)
