"""SIMD arithmetic written as Python expressions.

While Numba compiles a kernel, an operator on `Lanes` emits one operation on LLVM's portable vector types, which LLVM
then fits to the machine's registers. Unlike Numba's scalars, lanes keep their width, and no two roundings are fused.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

BUILDER: ContextVar[ir.IRBuilder] = ContextVar("builder")
INDEX = ir.IntType(32)


def llvm_type(dtype: Any, count: int | None = None) -> ir.Type:
    if isinstance(dtype, types.Float):
        scalar = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
    else:
        scalar = ir.IntType(1 if dtype == types.boolean else dtype.bitwidth)
    return scalar if count is None else ir.VectorType(scalar, count)


def _operator(signed: str, unsigned: str = "", floating: str = "", *, swap: bool = False) -> Callable[..., "Lanes"]:
    def apply(left: "Lanes", right: Any) -> "Lanes":
        a, b = _alike(right, left) if swap else _alike(left, right)
        name = floating if a.is_float else unsigned if unsigned and not a.dtype.signed else signed
        return Lanes(getattr(BUILDER.get(), name)(a.value, b.value), a.dtype)

    return apply


def _comparison(symbol: str) -> Callable[..., Any]:
    def compare(left: "Lanes", right: Any) -> "Lanes":
        (a, b), builder = _alike(left, right), BUILDER.get()
        emit = builder.fcmp_ordered if a.is_float else builder.icmp_signed if a.dtype.signed else builder.icmp_unsigned
        return Lanes(emit(symbol, a.value, b.value), types.boolean)

    return compare


class Lanes:
    """A vector, or a scalar if `count` is None. A scalar operand takes the type and length of the vector beside it."""

    def __init__(self, value: ir.Value, dtype: Any) -> None:
        self.value, self.dtype = value, dtype
        self.count: Any = getattr(value.type, "count", None)
        self.is_float = isinstance(dtype, types.Float)

    __add__ = __radd__ = _operator("add", floating="fadd")
    __mul__ = __rmul__ = _operator("mul", floating="fmul")
    __sub__, __rsub__ = _operator("sub", floating="fsub"), _operator("sub", floating="fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", floating="fdiv"), _operator("", floating="fdiv", swap=True)
    __floordiv__ = _operator("sdiv", "udiv")  # of numbers that are not negative
    __and__ = __rand__ = _operator("and_")
    __or__ = __ror__ = _operator("or_")
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swap=True)
    __rshift__, __rrshift__ = _operator("ashr", "lshr"), _operator("ashr", "lshr", swap=True)
    __lt__, __le__, __eq__, __ne__, __ge__, __gt__ = map(_comparison, ("<", "<=", "==", "!=", ">=", ">"))

    def __invert__(self) -> "Lanes":
        return Lanes(BUILDER.get().not_(self.value), self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("lanes have no value until the kernel runs; use `where`, `when` or `only_if`")

    def __getitem__(self, lanes: slice | Iterable[int]) -> "Lanes":
        return _shuffle(self, self, range(self.count)[lanes] if isinstance(lanes, slice) else lanes)

    def to(self, dtype: Any) -> "Lanes":
        """The same values in another type; integers wrap."""
        if dtype == self.dtype:
            return self
        source, target = llvm_type(self.dtype), llvm_type(dtype)
        if self.is_float:
            name = "fpext" if dtype == types.float64 else "fptrunc" if dtype == types.float32 else "fptosi"
        elif isinstance(dtype, types.Float):
            name = "sitofp" if getattr(self.dtype, "signed", False) else "uitofp"
        else:
            name = "trunc" if target.width < source.width else "sext" if getattr(self.dtype, "signed", 0) else "zext"
        return Lanes(getattr(BUILDER.get(), name)(self.value, llvm_type(dtype, self.count)), dtype)

    def view(self, dtype: Any) -> "Lanes":
        """The same bits as another type, in more or fewer lanes if its width differs."""
        count = self.count and self.count * self.dtype.bitwidth // dtype.bitwidth
        return Lanes(BUILDER.get().bitcast(self.value, llvm_type(dtype, count)), dtype)

    def any(self) -> "Lanes":
        builder = BUILDER.get()
        mask = builder.bitcast(self.value, ir.IntType(self.count))
        return Lanes(builder.icmp_unsigned("!=", mask, mask.type(0)), types.boolean)

    def first(self) -> "Lanes":
        return Lanes(BUILDER.get().extract_element(self.value, INDEX(0)), self.dtype)


def full(value: Any, dtype: Any, count: int | None = None) -> Lanes:
    """A number or a scalar in each of `count` lanes."""
    if not isinstance(value, Lanes):
        value = Lanes(llvm_type(dtype)(float(value) if isinstance(dtype, types.Float) else int(value)), dtype)
    value = value.to(dtype)
    if value.count == count:
        return value
    one = BUILDER.get().insert_element(llvm_type(dtype, 1)(ir.Undefined), value.value, INDEX(0))
    return Lanes(one, dtype)[[0] * (count or 1)]


def indices(count: int) -> Lanes:
    """Each lane's own number."""
    return Lanes(ir.VectorType(INDEX, count)(list(range(count))), types.int32)


def where(condition: Lanes, chosen: Any, otherwise: Any) -> Lanes:
    a, b = _alike(chosen, otherwise)
    a, b = (full(side, a.dtype, a.count or condition.count) for side in (a, b))
    return Lanes(BUILDER.get().select(condition.value, a.value, b.value), a.dtype)


def minimum(a: Lanes, b: Any) -> Lanes:
    return where(a < b, a, b)


def maximum(a: Lanes, b: Any) -> Lanes:
    return where(a > b, a, b)


def exact_multiply_add(a: Lanes, b: Any, c: Lanes) -> Lanes:
    """a * b + c for an exact product, so that it is all one whether the machine fuses the two."""
    return _multiply_add("fmuladd", a, b, c)


def multiply_add(a: Lanes, b: Any, c: Lanes) -> Lanes:
    """a * b + c, fused or not, for sums whose order is free anyway."""
    return _multiply_add("fmuladd", a, b, c)


def square_root(a: Lanes) -> Lanes:
    builder, kind = BUILDER.get(), a.value.type
    name = f"llvm.sqrt.v{a.count}f{a.dtype.bitwidth}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind]), name)
    return Lanes(builder.call(function, [a.value]), a.dtype)


def fused_multiply_add(a: Lanes, b: Any, c: Lanes) -> Lanes:
    """a * b + c, rounded once. Only for a target that has the instruction."""
    return _multiply_add("fma", a, b, c)


def _multiply_add(intrinsic: str, a: Lanes, b: Any, c: Lanes) -> Lanes:
    builder, kind = BUILDER.get(), a.value.type
    name = f"llvm.{intrinsic}.v{a.count}f{a.dtype.bitwidth}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 3), name)
    return Lanes(builder.call(function, [a.value, full(b, a.dtype, a.count).value, c.value]), a.dtype)


def concatenate(parts: Sequence[Lanes]) -> Lanes:
    """Equal vectors end to end; their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return _shuffle(low, high, range(2 * low.count))


def switch(index: Any, cases: Sequence[Callable[[], Sequence[Lanes] | None]]) -> list[Lanes]:
    """What `cases[index]()` gives, for an index that may be known only when the kernel runs."""
    if not isinstance(index, Lanes):
        return list(cases[index]() or ())
    builder = BUILDER.get()
    blocks, after = [builder.append_basic_block() for _ in cases], builder.append_basic_block()
    jump, outcomes = builder.switch(index.to(types.int32).value, blocks[0]), []
    for number, (block, case) in enumerate(zip(blocks, cases, strict=True)):
        jump.add_case(INDEX(number), block)
        builder.position_at_end(block)
        outcomes.append((case() or (), builder.block))
        builder.branch(after)
    builder.position_at_end(after)
    merged = [Lanes(builder.phi(lanes.value.type), lanes.dtype) for lanes in outcomes[0][0]]
    for results, block in outcomes:
        for phi, lanes in zip(merged, results, strict=True):
            phi.value.add_incoming(lanes.value, block)
    return merged


def when(condition: Lanes, change: Callable[[], Lanes], otherwise: Lanes) -> Lanes:
    """`where` for a scalar condition, which skips the work that it does not need."""
    return switch(condition, [lambda: [otherwise], lambda: [change()]])[0]


def only_if(condition: Lanes) -> Any:
    """A `with` block that runs if a scalar condition holds."""
    return BUILDER.get().if_then(condition.value)


def loop(start: Any, stop: Any, step: int = 1) -> Iterator[Lanes]:
    """`range` for a loop in the kernel. The body is traced once, so a round reaches the next only through memory."""
    bounds = (full(bound, types.int64).value for bound in (start, stop, step))
    with cgutils.for_range_slice(BUILDER.get(), *bounds) as (index, _):
        yield Lanes(index, types.int64)


def _alike(a: Any, b: Any) -> tuple[Lanes, Lanes]:
    model = max((side for side in (a, b) if isinstance(side, Lanes)), key=lambda side: side.count or 0)
    return full(a, model.dtype, model.count), full(b, model.dtype, model.count)


def _shuffle(a: Lanes, b: Lanes, lanes: Iterable[int]) -> Lanes:
    order = list(lanes)
    return Lanes(BUILDER.get().shuffle_vector(a.value, b.value, ir.VectorType(INDEX, len(order))(order)), a.dtype)
