"""The law of dequantize: the output is element times scale times global scale."""

from dataclasses import dataclass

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

    @np.errstate(all="ignore")
    def __post_init__(self) -> None:
        q, self.scheme = self.q, self.q.recipe.scheme
        self.elements = values_of(q.codes, self.scheme.element)
        self.s = self.spread(values_of(q.scales, self.scheme.scale_format))
        self.g = multiplier(q.global_scale, q.recipe.global_divides, q.codes.ndim)
        self.y, self.got = self.elements * self.s * self.g, values_of(self.out)
        self.info = ml_dtypes.finfo(self.out.dtype)
        # Outside the output's normal range, flushing and saturating are as lawful as rounding.
        self.judged = self._normal(self.y)
        self.wrong = self.misses(self.y)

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
        if is_vacuous(self.y[self.judged]) and not np.isnan(self.y).any():
            raise VacuousComparison("every expected value is zero or outside the output's range")
