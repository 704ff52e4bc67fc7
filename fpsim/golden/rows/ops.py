"""The operations that rows carry: their ids, their columns and the simulator's answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, TypeAlias

import numpy as np

from fpsim.codec import decode, encode
from fpsim.golden.model import SHORT_NAMES, canonical_nan
from fpsim.golden.rows.arithmetic.op import Arithmetic
from fpsim.golden.rows.dots.op import Dot, FixedDot
from fpsim.golden.rows.layout import F32, Column, Table, length
from fpsim.golden.tensors import arrange
from fpsim.quantizer import dequantize, quantize
from fpsim.records import Format, Quantized, Recipe, Scheme, get_recipe


@dataclass(frozen=True)
class Encode:
    """`random_bits` is the width of the stochastic column, and 0 under the other roundings."""

    name: ClassVar[str] = "encode"
    dtype: np.dtype
    format: Format
    rounding: str = "nearest-even"
    overflow: str = "saturate"
    random_bits: int = 0

    def __str__(self) -> str:
        rounding = f"{self.rounding}-{self.random_bits}" if self.random_bits else self.rounding
        return f"encode/{SHORT_NAMES[self.dtype.name]}/{self.format}/{rounding}/{self.overflow}"

    @property
    def subject(self) -> str:
        return self.format.name

    @property
    def policy(self) -> str:
        return f"rounding={self.rounding} overflow={self.overflow}"

    @property
    def inputs(self) -> list[Column]:
        noise = [Column("random_bits", np.dtype(f"uint{self.random_bits}"))] if self.random_bits else []
        return [Column("x", self.dtype), *noise]

    @property
    def outputs(self) -> list[Column]:
        return [Column("code", self.format)]

    def options(self, table: Table) -> dict[str, Any]:
        noise = {"random_bits": table["random_bits"].ravel()} if self.random_bits else {}
        return {"rounding": self.rounding, "overflow": self.overflow} | noise

    def answer(self, table: Table) -> Table:
        return {"code": encode(table["x"].ravel(), self.format, **self.options(table))[:, None]}


@dataclass(frozen=True)
class Decode:
    name: ClassVar[str] = "decode"
    policy: ClassVar[str] = "exact"
    format: Format

    def __str__(self) -> str:
        return f"decode/{self.format}/f32"

    @property
    def subject(self) -> str:
        return self.format.name

    @property
    def inputs(self) -> list[Column]:
        return [Column("code", self.format)]

    @property
    def outputs(self) -> list[Column]:
        return [Column("value", F32)]

    def answer(self, table: Table) -> Table:
        return {"value": canonical_nan(decode(table["code"], self.format))}


def usual_lanes(scheme: Scheme) -> int:
    """A whole block, unless that has no fixed size or would make a very long line."""
    rows, columns = scheme.block
    return min(rows * columns, 256) if rows and columns else 32


@dataclass(frozen=True)
class Blockwise:
    """A row is `lanes` elements under one scale. `subject` is the recipe as written: bare, or with its dialect."""

    subject: str
    dtype: np.dtype
    lanes: int
    packed: bool = False

    @property
    def recipe(self) -> Recipe:
        return get_recipe(self.subject)

    @property
    def scheme(self) -> Scheme:
        return self.recipe.scheme

    @property
    def policy(self) -> str:
        use = f" global_scale={'divide' if self.recipe.global_divides else 'multiply'}" * self.scheme.two_level
        return f"recipe={self.recipe}{use}"

    @property
    def _size(self) -> str:
        return f"/k{self.lanes}" * (self.lanes != usual_lanes(self.scheme)) + "/packed" * self.packed

    @property
    def _global(self) -> list[Column]:
        return [Column("global_scale", F32)] * self.scheme.two_level

    @property
    def _stored(self) -> list[Column]:
        codes = Column("codes", self.scheme.element, self.lanes, self.packed)
        return [codes, Column("scale", self.scheme.scale_format or F32)]

    def runs(self, table: Table) -> Iterator[tuple[slice, np.ndarray | None]]:
        """The stretches of rows that make one tensor, each with its global scale."""
        count = length(table)
        if not self.scheme.two_level:
            edges = range(0, count + 1, 1 if self.scheme.per_tensor else count)
            yield from ((slice(*ends), None) for ends in pairwise(edges))
            return
        g = table["global_scale"].ravel()
        if self.scheme.global_per_row:
            yield slice(0, count), g
            return
        for start, stop in pairwise([0, *np.flatnonzero(g[1:] != g[:-1]) + 1, count]):
            yield slice(start, stop), np.asarray(g[start])

    def tensor(self, rows: np.ndarray) -> np.ndarray:
        """A tensor whose blocks are these rows, in the same flat order."""
        if self.scheme.tiled:
            return rows.reshape(len(rows), -1, self.scheme.block[1] or 1)
        return rows if self.scheme.global_per_row else arrange(self.scheme, rows)

    def quantized(self, table: Table, rows: slice, g: np.ndarray | None) -> Quantized:
        codes = self.tensor(table["codes"][rows])
        return Quantized(codes, table["scale"][rows].reshape(self.scheme.scales_shape(codes.shape)), g, self.recipe)


class Quantize(Blockwise):
    name: ClassVar[str] = "quantize"

    def __str__(self) -> str:
        return f"quantize/{SHORT_NAMES[self.dtype.name]}/{self.subject}{self._size}"

    @property
    def inputs(self) -> list[Column]:
        return [Column("x", self.dtype, self.lanes, self.packed), *self._global]

    @property
    def outputs(self) -> list[Column]:
        return self._stored

    def answer(self, table: Table) -> Table:
        parts = [quantize(self.tensor(table["x"][rows]), self.recipe, global_scale=g) for rows, g in self.runs(table)]
        return {
            "codes": np.concatenate([q.codes.reshape(-1, self.lanes) for q in parts]),
            "scale": np.concatenate([q.scales.reshape(-1, 1) for q in parts]),
        }


class Dequantize(Blockwise):
    name: ClassVar[str] = "dequantize"

    def __str__(self) -> str:
        return f"dequantize/{self.subject}/{SHORT_NAMES[self.dtype.name]}{self._size}"

    @property
    def inputs(self) -> list[Column]:
        return [*self._stored, *self._global]

    @property
    def outputs(self) -> list[Column]:
        return [Column("values", self.dtype, self.lanes, self.packed)]

    def answer(self, table: Table) -> Table:
        parts = [dequantize(self.quantized(table, rows, g), self.dtype) for rows, g in self.runs(table)]
        return {"values": canonical_nan(np.concatenate([part.reshape(-1, self.lanes) for part in parts]))}


Op: TypeAlias = Encode | Decode | Quantize | Dequantize | Dot | FixedDot | Arithmetic
