"""A call of grouped_mm on summable data, and its operands under each way of giving the groups."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fpsim.codec import code_values
from fpsim.golden.problems import Problem
from fpsim.matmul.rounding import to_output
from fpsim.quantizer import dequantize
from fpsim.records import Quantized, Recipe
from fpsim.records.groups import ALONG_K, BY_ENDS, BY_ROWS, MASKED, columns_of, matrix_of, rows_of
from fpsim.records.operands import output_dtype


class Arrangement(NamedTuple):
    """`a` with its rows in no group, the argument that gives the groups, and where the groups' rows went."""

    a: Quantized
    groups: dict[str, Any]
    rows: np.ndarray


@dataclass(frozen=True, eq=False)
class GroupedProblem:
    """`a` holds the groups back to back, and `sizes` counts their rows; along K, their columns.

    A call has `spare` rows in no group: after the last group by ends, and after each one by rows or under a mask. Then
    each group's room is a `multiple`.
    """

    name: str
    catches: str
    why: str
    a: Quantized
    b: Quantized
    sizes: tuple[int, ...]
    grouping: str = BY_ENDS
    spare: int = 0
    multiple: int = 1
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        parts = [value if key == "out_dtype" else key for key, value in self.options.items()]
        return ".".join([self.grouping, self.name, *parts])

    @property
    def pair(self) -> tuple[Recipe, Recipe]:
        return self.a.recipe, self.b.recipe

    @property
    def along_k(self) -> bool:
        return self.grouping == ALONG_K

    @property
    def out_dtype(self) -> np.dtype:
        return output_dtype(self.options.get("out_dtype", "float32"))

    @cached_property
    def ends(self) -> np.ndarray:
        return np.cumsum(self.sizes, dtype=np.int32)

    @property
    def starts(self) -> np.ndarray:
        return self.ends - self.sizes

    @property
    def active(self) -> list[int]:
        """The experts whose groups are not empty."""
        return np.flatnonzero(self.sizes).tolist()

    def but(self, **options: Any) -> "GroupedProblem":
        """With these options changed; None removes one."""
        return replace(self, options={k: v for k, v in (self.options | options).items() if v is not None})

    def without_empty_groups(self) -> "GroupedProblem":
        kept, b = self.active, self.b
        options = {name: value[kept] if np.ndim(value) else value for name, value in self.options.items()}
        if not self.along_k:
            b = matrix_of(b, kept)
        return replace(self, b=b, sizes=tuple(filter(None, self.sizes)), options=options)

    def owner(self, index: int) -> int:
        """The expert of a row of `a`; along K, of a column."""
        return int(np.searchsorted(self.ends, index, side="right"))

    def span(self, expert: int) -> slice:
        return slice(int(self.ends[expert]) - self.sizes[expert], int(self.ends[expert]))

    def place(self, expert: int) -> slice | int:
        """Of a group's results in `expected`."""
        return expert if self.along_k else self.span(expert)

    def alone(self, expert: int) -> Problem:
        """One group as a product of its own, with neither alpha nor bias."""
        span = self.span(expert)
        if self.along_k:
            a, b = columns_of(self.a, span), columns_of(self.b, span)
        else:
            a, b = rows_of(self.a, span), matrix_of(self.b, expert)
        return Problem(self.name, self.catches, self.why, a, b).but(out_dtype=self.options.get("out_dtype"))

    @cached_property
    def wide(self) -> np.ndarray:
        """The results in float64, which holds them exactly, and is far quicker than the simulator on so many ties."""
        (m, _), n, experts = self.a.shape, self.b.shape[-2], len(self.sizes)
        left, right = dequantize(self.a), dequantize(self.b)
        alpha = np.reshape(self.options.get("alpha", np.ones(experts)), (experts, -1))
        alpha = alpha.repeat(n // alpha.shape[1], axis=1).astype(np.float64)
        bias = self.options.get("bias", np.zeros(experts)).astype(np.float64)
        out = np.empty((experts, m, n) if self.along_k else (m, n))
        for expert, span in enumerate(map(self.span, range(experts))):
            sums = left[:, span] @ right[:, span].T if self.along_k else left[span] @ right[expert].T
            out[self.place(expert)] = sums * alpha[expert] + bias[expert]
        return out

    @cached_property
    def expected(self) -> np.ndarray:
        """[M, N] for the rows of `a`; along K, [E, M, N]."""
        return to_output(self.wide, self.out_dtype)

    def arranged(self, poisoned: bool = False) -> Arrangement:
        """Rows in no group hold zeros, or if `poisoned` whatever is nearest to NaN."""
        sizes, rows = np.array(self.sizes, np.int32), np.arange(self.a.shape[0])
        if self.along_k:
            return Arrangement(self.a, {"ends": self.ends}, rows)
        owners = np.arange(sizes.size).repeat(sizes)
        rooms = -(-(sizes + self.spare) // self.multiple) * self.multiple
        shape: tuple[int, ...]
        if self.grouping == MASKED:
            shape, index = (sizes.size, rooms.max()), {"counts": sizes}
            rows += owners * rooms.max() - self.starts[owners]
        elif self.grouping == BY_ROWS:
            rooms *= sizes > 0
            shape, index = (rooms.sum(),), {"experts": np.full(rooms.sum(), -1, np.int32)}
            rows += (rooms.cumsum() - rooms - self.starts)[owners]
            index["experts"][rows] = owners
        else:
            shape, index = (rows.size + self.spare,), {"ends": self.ends}
        if shape == (rows.size,):
            return Arrangement(self.a, index, rows)
        return Arrangement(_spread_out(self.a, rows, shape, poisoned), index, rows)


def _spread_out(q: Quantized, rows: np.ndarray, shape: tuple[int, ...], poisoned: bool) -> Quantized:
    scheme = q.recipe.scheme

    def filled(array: np.ndarray, filler: Any) -> np.ndarray:
        whole = np.full((np.prod(shape), *array.shape[1:]), filler, array.dtype)
        whole[rows] = array
        return whole.reshape(*shape, *array.shape[1:])

    code = np.nan_to_num(code_values(scheme.element), nan=np.inf, posinf=1e9).argmax() if poisoned else 0
    poison = np.nan if scheme.scale_format is None else scheme.scale_format.nan_code
    scales = q.scales if scheme.per_tensor else filled(q.scales, poison if poisoned else q.scales.flat[0])
    g = filled(q.global_scale, 1) if q.global_scale is not None and scheme.global_per_row else q.global_scale
    return Quantized(filled(q.codes, code), scales, g, q.recipe)
