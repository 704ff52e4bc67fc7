"""The law of dequantize: the output is element times scale times global scale."""

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from fpsim.blocks import spread
from fpsim.harness.compare import VacuousComparison, is_vacuous, values_of
from fpsim.harness.laws.sample import EPSILON, multiplier
from fpsim.records import Quantized


@dataclass(eq=False)
class Product:
    """One call of a dequantizer, with each factor of each element in float64."""

    q: Quantized
    out: np.ndarray
    slack: float = 0.0
    case: str = ""

    def __post_init__(self) -> None:
        self.scheme, self.info = self.q.recipe.scheme, ml_dtypes.finfo(self.out.dtype)
        self.g = multiplier(self.q.global_scale, self.q.recipe.global_divides, self.q.codes.ndim)

    @cached_property
    def elements(self) -> np.ndarray:
        return values_of(self.q.codes, self.scheme.element)

    @cached_property
    def s(self) -> np.ndarray:
        return self.spread(values_of(self.q.scales, self.scheme.scale_format))

    @cached_property
    @np.errstate(all="ignore")
    def y(self) -> np.ndarray:
        return self.elements * self.s * self.g

    @cached_property
    def got(self) -> np.ndarray:
        return values_of(self.out)

    @cached_property
    def judged(self) -> np.ndarray:
        """Outside the output's normal range, flushing and saturating are as lawful as rounding."""
        return self._normal(self.y)

    @cached_property
    def wrong(self) -> np.ndarray:
        return self.misses(self.y)

    def spread(self, per_block: np.ndarray) -> np.ndarray:
        return spread(per_block, self.scheme, self.q.shape)

    def _normal(self, y: np.ndarray) -> np.ndarray:
        return ~np.isfinite(y) | (y == 0) | ((np.abs(y) >= float(self.info.tiny)) & (np.abs(y) <= float(self.info.max)))

    @np.errstate(all="ignore")
    def misses(self, y: np.ndarray) -> np.ndarray:
        """Where the output is not `y`, give or take the slack and half a step of its dtype."""
        half_step = np.ldexp(float(self.info.eps) / 4, np.frexp(y)[1])
        near = np.abs(self.got - y) <= (EPSILON + self.slack) * np.abs(y) + np.where(y == 0, 0, half_step)
        same = np.where(np.isfinite(y), near, (self.got == y) | (np.isnan(y) & np.isnan(self.got)))
        return np.asarray(~same & self.judged & self._normal(y))

    def require_substance(self) -> None:
        if is_vacuous(self.y[self.judged]):
            raise VacuousComparison("every expected value is zero or outside the output's range")
