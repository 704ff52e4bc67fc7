"""One call of a dequantizer, and its law: the output is element times scale times global scale."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import ml_dtypes
import numpy as np

from fpsim.blocks import spread
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.ops.quantize.call import EPSILON, as_multiplier, piece_rows, rows_of
from fpsim.quantizer import dequantize
from fpsim.records import Quantized, Scheme


@dataclass(eq=False)
class Dequantization(Call):
    """The input is "q" and the output "values". Each factor of each element is given here in float64."""

    slack: float = 0.0

    @property
    def q(self) -> Quantized:
        return self.inputs["q"]

    @property
    def out(self) -> np.ndarray:
        return self.outputs["values"]

    @property
    def scheme(self) -> Scheme:
        return self.q.recipe.scheme

    @property
    def size(self) -> int:
        return self.q.codes.size

    @cached_property
    def multiplier(self) -> np.ndarray:
        return as_multiplier(self.q.global_scale, self.q.recipe.global_divides, self.q.codes.ndim)

    @cached_property
    def elements(self) -> np.ndarray:
        return values_of(self.q.codes, self.scheme.element)

    @cached_property
    def scales(self) -> np.ndarray:
        return self.spread(values_of(self.q.scales, self.scheme.scale_format))

    @cached_property
    @np.errstate(all="ignore")
    def exact(self) -> np.ndarray:
        return self.elements * self.scales * self.multiplier

    @cached_property
    def got(self) -> np.ndarray:
        return values_of(self.out)

    @cached_property
    def judged(self) -> np.ndarray:
        """Outside the output's normal range, flushing and saturating are as lawful as rounding."""
        return self._in_range(self.exact)

    @cached_property
    def wrong(self) -> np.ndarray:
        return self.misses(self.exact)

    @cached_property
    def strays(self) -> np.ndarray:
        """The values outside that range which are neither rounded, nor flushed, nor saturated."""
        limits, sizes = ml_dtypes.finfo(self.out.dtype), np.abs(self.exact)
        flushed = (sizes < float(limits.tiny)) & (np.abs(self.got) <= float(limits.tiny))
        saturated = (sizes > float(limits.max)) & (self.got * np.sign(self.exact) >= float(limits.max))
        return np.asarray(~(self.judged | flushed | saturated | self._is_near(self.exact)))

    def reference(self) -> np.ndarray:
        return self.expected["values"] if self.expected else dequantize(self.q, self.out.dtype)

    def spread(self, per_block: np.ndarray) -> np.ndarray:
        return spread(per_block, self.scheme, self.q.shape)

    def _in_range(self, values: np.ndarray) -> np.ndarray:
        limits, sizes = ml_dtypes.finfo(self.out.dtype), np.abs(values)
        return ~np.isfinite(values) | (values == 0) | ((sizes >= float(limits.tiny)) & (sizes <= float(limits.max)))

    def misses(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(~self._is_near(values) & self.judged & self._in_range(values))

    @np.errstate(all="ignore")
    def _is_near(self, values: np.ndarray) -> np.ndarray:
        """Where the output is these values, give or take the slack and half a step of its dtype."""
        half_step = np.ldexp(float(ml_dtypes.finfo(self.out.dtype).eps) / 4, np.frexp(values)[1])
        room = (EPSILON + self.slack) * np.abs(values) + np.where(values == 0, 0, half_step)
        same = (self.got == values) | (np.isnan(values) & np.isnan(self.got))
        return np.where(np.isfinite(values), np.abs(self.got - values) <= room, same)

    def pieces(self) -> Iterator[tuple[Self, slice]]:
        """Each with its rows."""
        runs = list(piece_rows(self.scheme, self.q.shape))
        for rows, blocks in runs:
            piece = replace(
                self, inputs={"q": rows_of(self.q, rows, blocks)}, expected={}, outputs={"values": self.out[rows]}
            )
            yield self if len(runs) == 1 else piece, rows
