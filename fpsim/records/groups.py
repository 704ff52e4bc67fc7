"""The arguments of `grouped_mm`, and cutting its operands into groups. Nothing on a GPU is read until it is cut."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

import numpy as np

from fpsim.records.arguments import CAST_DTYPES, WIDE_DTYPES, is_torch, to_numpy
from fpsim.records.layouts.grouped import K_GROUPS, GroupLayout
from fpsim.records.names import dtype_name
from fpsim.records.operands import Operand, check_operand, check_pairing, output_dtype
from fpsim.records.tensors import Packed, Quantized
from fpsim.records.units import Unit, UnitLike

GROUPINGS = BY_ENDS, BY_ROWS, MASKED, ALONG_K = ("ends", "rows", "masked", "k")
# The argument that gives the groups, and the axes of a and of b.
_FORMS = {
    BY_ENDS: ("ends", "M, K", "E, N, K"),
    BY_ROWS: ("experts", "M, K", "E, N, K"),
    MASKED: ("counts", "E, M, K", "E, N, K"),
    ALONG_K: ("ends", "M, K", "N, K"),
}


@dataclass(frozen=True, eq=False)
class GroupedProduct:
    """A checked call of `grouped_mm`."""

    grouping: str
    index: Any  # the ends, the experts or the counts
    experts: int
    m: int
    n: int
    k: int
    alpha: Any  # None, or [experts, parts]
    bias: Any  # None, [n] or [experts, n]
    out_dtype: np.dtype
    unit: Unit | None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.experts, self.m, self.n) if self.grouping in (MASKED, ALONG_K) else (self.m, self.n)

    def spans(self) -> list[Any]:
        """For each expert, its rows of a; or along K, its columns of both operands."""
        index = to_numpy(self.index).astype(np.int64)
        if self.grouping == BY_ROWS:
            order = np.argsort(index, kind="stable")
            return np.split(order, np.searchsorted(index[order], np.arange(self.experts)))[1:]
        ends = index.tolist()
        starts = [0] * len(ends) if self.grouping == MASKED else [0, *ends]
        return [slice(start, end) for start, end in zip(starts, ends, strict=False)]

    def place(self, expert: int, span: Any) -> Any:
        """Where a group's results lie in the output."""
        return {MASKED: (expert, span), ALONG_K: expert}.get(self.grouping, span)

    def groups(self, a: Quantized, b: Quantized) -> Iterator[tuple[int, Any, Quantized, Quantized]]:
        """Each expert, with its place in the output and its two matrices."""
        for expert, span in enumerate(self.spans()):
            if self.grouping == ALONG_K:
                left, right = columns_of(a, span), columns_of(b, span)
            else:
                left, right = (
                    rows_of(matrix_of(a, expert) if self.grouping == MASKED else a, span),
                    matrix_of(b, expert),
                )
            yield expert, self.place(expert, span), left, right

    def epilogue(self) -> tuple[np.ndarray, np.ndarray]:
        """alpha and the bias on the host, each as float32 [experts, n]."""
        alpha = np.ones((1, 1)) if self.alpha is None else to_numpy(self.alpha)
        alpha = alpha.astype(np.float32).repeat(self.n // alpha.shape[1], axis=1)
        bias = np.float32(0) if self.bias is None else to_numpy(self.bias).astype(np.float32)
        return np.broadcast_to(alpha, (self.experts, self.n)), np.broadcast_to(bias, (self.experts, self.n))


def matrix_of(q: Quantized, expert: int | list[int]) -> Quantized:
    """One matrix of a stack; for a list, a smaller stack."""
    scales, g = q.scales if q.recipe.scheme.per_tensor else q.scales[expert], q.global_scale
    return Quantized(q.codes[expert], scales, g if g is None or np.ndim(g) == 0 else g[expert], q.recipe)


def rows_of(q: Quantized, rows: Any) -> Quantized:
    """Some rows of a matrix. A group may begin inside a tile, so tiles become blocks of one row."""
    scheme = q.recipe.scheme
    g = q.global_scale[rows] if q.global_scale is not None and scheme.global_per_row else q.global_scale
    if not scheme.tiled:
        return replace(q, codes=q.codes[rows], scales=q.scales if scheme.per_tensor else q.scales[rows], global_scale=g)
    tiles = np.arange(q.shape[0])[rows] // (scheme.block[0] or q.shape[0] or 1)
    return Quantized(
        q.codes[rows], q.scales[tiles], g, replace(q.recipe, scheme=replace(scheme, block=(1, scheme.block[1])))
    )


def columns_of(q: Quantized, columns: slice) -> Quantized:
    """The columns of a matrix from the start of a block on."""
    codes, width = q.codes[:, columns], q.recipe.scheme.block[1]
    if width is None:
        return replace(q, codes=codes)
    return replace(q, codes=codes, scales=q.scales[:, columns.start // width :][:, : -(-codes.shape[1] // width)])


def given_index(ends: Any, experts: Any, counts: Any) -> tuple[str, Any]:
    """The name and the value of the one that gives the groups."""
    given = {"ends": ends, "experts": experts, "counts": counts}
    if len(named := [name for name, value in given.items() if value is not None]) != 1:
        raise ValueError(f"give the groups by one of ends, experts and counts; got {' and '.join(named) or 'none'}")
    return named[0], given[named[0]]


def check_groups(
    a: Operand,
    b: Operand,
    ends: Any = None,
    *,
    experts: Any = None,
    counts: Any = None,
    alpha: Any = None,
    bias: Any = None,
    out_dtype: Any = "float32",
    unit: UnitLike | None = None,
    values: bool = True,
) -> GroupedProduct:
    """Raise TypeError or ValueError unless these make a grouped product. `values` checks those on the host too."""
    name, index = given_index(ends, experts, counts)
    a_shape, b_shape = check_operand(a, "a"), check_operand(b, "b")
    grouping = {"experts": BY_ROWS, "counts": MASKED}.get(name, ALONG_K if len(b_shape) == 2 else BY_ENDS)
    _, a_axes, b_axes = _FORMS[grouping]
    stacks_differ = grouping == MASKED and a_shape[:1] != b_shape[:1]
    if (len(a_shape), len(b_shape)) != (len(a_axes.split()), len(b_axes.split())) or stacks_differ:
        raise ValueError(f"with {name}, a is [{a_axes}] and b is [{b_axes}]; got shapes {a_shape} and {b_shape}")
    (m, k), n = a_shape[-2:], b_shape[-2]
    if k != b_shape[-1]:
        raise ValueError(f"a is [{a_axes}] and b is [{b_axes}], but their K differ: got shapes {a_shape} and {b_shape}")
    index = _array(index, np.int64)
    if not dtype_name(index.dtype).startswith(("int", "uint")):
        raise TypeError(f"{name} must be integers, got dtype {dtype_name(index.dtype)}")
    count = b_shape[0] if grouping != ALONG_K else index.shape[0] if index.ndim else 1
    if tuple(index.shape) != ((length := m if grouping == BY_ROWS else count),):
        each = "row of a" if grouping == BY_ROWS else "group"
        raise ValueError(f"{name} must have one value for each {each}, shape ({length},); got {tuple(index.shape)}")
    product = GroupedProduct(
        *(grouping, index, count, m, n, k),
        *(_check_alpha(alpha, count, n), _check_bias(bias, count, n)),
        *(output_dtype(out_dtype), check_pairing(a, b, unit)),
    )
    for side, q in (("a", a), ("b", b)):
        _check_layout(q, side, product, values)
    if values and _on_host(index):
        _check_index(to_numpy(index), product, [q.recipe.scheme.block[1] or 1 for q in (a, b)])
    if values and alpha is not None and _on_host(product.alpha):
        with np.errstate(over="ignore"):
            if not (finite := np.isfinite(to_numpy(product.alpha).astype(np.float32)).all(axis=1)).all():
                raise ValueError(f"alpha must be finite in float32, and that of expert {finite.argmin()} is not")
    return product


def _array(value: Any, for_lists: Any) -> Any:
    if isinstance(value, list | tuple) and (not value or for_lists == np.float32):
        return np.asarray(value, for_lists)
    return value if is_torch(value) else to_numpy(value)


def _on_host(array: Any) -> bool:
    return not is_torch(array) or array.device.type == "cpu"


def _check_index(index: np.ndarray, product: GroupedProduct, widths: list[int]) -> None:
    index, name = index.astype(np.int64), _FORMS[product.grouping][0]

    def require(holds: np.ndarray, rule: str) -> None:
        if not holds.all():
            raise ValueError(f"{name} must {rule}; {name}[{holds.argmin()}] is {index[holds.argmin()]}")

    if product.grouping == BY_ROWS:
        require((index >= -1) & (index < product.experts), f"be from 0 to {product.experts - 1}, or -1 on padding")
        return
    axis, length = ("K", product.k) if product.grouping == ALONG_K else ("M", product.m)
    require((index >= 0) & (index <= length), f"be from 0 to {axis} = {length}")
    if product.grouping != MASKED:
        require(np.diff(index, prepend=0) >= 0, "never fall, as they are the running totals of the groups' sizes")
    if product.grouping == ALONG_K:
        width = lcm(*widths)
        require((index % width == 0) | (index == length), f"lie between blocks, on multiples of {width}")


def _check_layout(q: Operand, side: str, product: GroupedProduct, values: bool) -> None:
    if not (isinstance(q, Packed) and isinstance(layout := q.layout, GroupLayout)):
        return
    along_k, scheme = layout.name == K_GROUPS, q.recipe.scheme
    if not layout.holds(scheme):
        raise ValueError(f"{side}: the scales of {scheme} cannot be stored {layout.words}")
    if product.grouping != (ALONG_K if along_k else BY_ENDS) or len(q.shape) != 2:
        whose = "groups along K" if along_k else "the a of groups that are given by their ends"
        raise ValueError(f"{side}: the {layout.name} layout is for {whose}")
    differ = len(layout.ends) != product.experts
    if not differ and values and _on_host(layout.ends) and _on_host(product.index):
        width = scheme.block[1] or 1 if along_k else 1
        differ = not np.array_equal(to_numpy(layout.ends), -(-to_numpy(product.index).astype(np.int64) // width))
    if differ:
        counted = "; those of k-groups count blocks" if along_k else ""
        raise ValueError(f"{side}'s scales are laid out for other ends than the product's{counted}")


def _check_alpha(alpha: Any, experts: int, n: int) -> Any:
    if alpha is None:
        return None
    alpha = _array(alpha, np.float32)
    if (name := dtype_name(alpha.dtype)) not in CAST_DTYPES:
        raise TypeError(f"alpha must be floats, got dtype {name}")
    shape = tuple(alpha.shape)
    if shape != (experts,) and not (len(shape) == 2 and shape[0] == experts and shape[1] and n % shape[1] == 0):
        raise ValueError(
            f"alpha must have shape ({experts},), or ({experts}, P) for P equal parts of N = {n}; got {shape}"
        )
    return alpha if len(shape) == 2 else alpha[:, None]


def _check_bias(bias: Any, experts: int, n: int) -> Any:
    if bias is None:
        return None
    bias = _array(bias, np.float32)
    if tuple(bias.shape) not in ((experts, n), (n,)):
        raise ValueError(f"bias must have shape ({experts}, {n}), or ({n},) for all experts; got {tuple(bias.shape)}")
    if (name := dtype_name(bias.dtype)) not in WIDE_DTYPES:
        raise TypeError(f"bias dtype must be one of {', '.join(WIDE_DTYPES)}, got {name}")
    return bias
