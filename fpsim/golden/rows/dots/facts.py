"""Where in a unit's ranges each dot product lies."""

from functools import cached_property
from typing import Any

import numpy as np

from fpsim.matmul.rows import Rows
from fpsim.records.dots import check_dots


class DotFacts:
    """`arguments` are those of `fpsim.dot`. Each array has a row for each result; sums are in float64, so inexact."""

    @np.errstate(all="ignore")
    def __init__(self, arguments: dict[str, Any]) -> None:
        absent = dict.fromkeys(("c", "a_scales", "b_scales", "scale_format")) | {"accumulator": "float32"}
        self.dots = dots = check_dots(**absent | arguments | {"unit": None})
        products = Rows(dots.a, dots.a_format).values() * Rows(dots.b, dots.b_format).values()
        starts = np.arange(0, products.shape[1], dots.block)
        self.block_sums, self.block_sizes = (np.add.reduceat(p, starts, axis=1) for p in (products, np.abs(products)))
        self.full_scale = min(dots.block, products.shape[1]) * dots.a_format.max * dots.b_format.max
        self.c, self.scales = dots.c.astype(np.float64), np.ones((2, *self.block_sums.shape))
        if dots.a_scales is not None and dots.b_scales is not None and dots.scale_format is not None:
            self.scales = np.array([Rows(s, dots.scale_format).values() for s in (dots.a_scales, dots.b_scales)])
        self.terms = self.block_sums * self.scales.prod(axis=0)
        self.size = (self.block_sizes * np.abs(self.scales.prod(axis=0))).sum(axis=1) + np.abs(self.c)
        self.total = self.terms.sum(axis=1) + self.c

    @cached_property
    def exponents(self) -> np.ndarray:
        """For each block, the sum of its two scales' exponents."""
        return (np.frexp(self.scales)[1] - 1).sum(axis=0)

    @cached_property
    def special(self) -> np.ndarray:
        """Rows with NaN or infinity among their inputs."""
        return ~np.isfinite(self.size)

    @cached_property
    def huge(self) -> np.ndarray:
        """Rows in which something reaches the accumulator's top binade."""
        return ~self.special & (self.size >= 2.0 ** (np.finfo(self.dots.c.dtype).maxexp - 1))

    @cached_property
    def tiny(self) -> np.ndarray:
        """Rows whose addend or result is subnormal, or less, and not zero."""
        sizes = np.abs([self.c, self.total])
        return ((sizes > 0) & (sizes < np.finfo(self.dots.c.dtype).tiny)).any(axis=0)
