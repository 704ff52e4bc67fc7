"""SIMD arithmetic written as Python expressions.

While Numba compiles a kernel, an operator on `Lanes` emits one operation on LLVM's portable vector types, which LLVM
then fits to the machine's registers. Unlike Numba's scalars, lanes keep their width, and no two roundings are fused.
"""

from collections.abc import Callable, Iterable, Sequence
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
    __and__ = __rand__ = _operator("and_")
    __or__ = __ror__ = _operator("or_")
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swap=True)
    __rshift__ = _operator("ashr", "lshr")
    __lt__, __le__, __eq__, __ne__, __ge__, __gt__ = map(_comparison, ("<", "<=", "==", "!=", ">=", ">"))

    def __bool__(self) -> bool:
        raise TypeError("lanes have no value until the kernel runs; use `where` or `switch`")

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


def where(condition: Lanes, chosen: Any, otherwise: Any) -> Lanes:
    a, b = _alike(chosen, otherwise)
    a, b = (full(side, a.dtype, a.count or condition.count) for side in (a, b))
    return Lanes(BUILDER.get().select(condition.value, a.value, b.value), a.dtype)


def minimum(a: Lanes, b: Any) -> Lanes:
    return where(a < b, a, b)


def maximum(a: Lanes, b: Any) -> Lanes:
    return where(a > b, a, b)


def concatenate(parts: Sequence[Lanes]) -> Lanes:
    """Equal vectors end to end; their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return _shuffle(low, high, range(2 * low.count))


def switch(index: Any, cases: Sequence[Callable[[], Sequence[Lanes] | None]]) -> list[Lanes]:
    """What `cases[index]()` gives, for an index that is known only when the kernel runs."""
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


def _alike(a: Any, b: Any) -> tuple[Lanes, Lanes]:
    model = max((side for side in (a, b) if isinstance(side, Lanes)), key=lambda side: side.count or 0)
    return full(a, model.dtype, model.count), full(b, model.dtype, model.count)


def _shuffle(a: Lanes, b: Lanes, lanes: Iterable[int]) -> Lanes:
    order = list(lanes)
    return Lanes(BUILDER.get().shuffle_vector(a.value, b.value, ir.VectorType(INDEX, len(order))(order)), a.dtype)


class Memory:
    """Contiguous elements. Given `stop`, a load reads zeros from there on, and a store writes nothing there."""

    def __init__(self, pointer: ir.Value, dtype: Any) -> None:
        self.pointer, self.dtype = pointer, dtype

    @classmethod
    def on_stack(cls, dtype: Any, count: int) -> "Memory":
        pointer = cgutils.alloca_once(BUILDER.get(), llvm_type(dtype), count)
        pointer.align = 64
        return cls(pointer, dtype)

    def view(self, dtype: Any) -> "Memory":
        return Memory(BUILDER.get().bitcast(self.pointer, llvm_type(dtype).as_pointer()), dtype)

    def load(self, at: Any, count: int | None = None, stop: Any = None) -> Lanes:
        builder, source = BUILDER.get(), self._address(at)
        if stop is not None:
            whole, before = (at + count <= stop).value, builder.block
            with builder.if_then(builder.not_(whole), likely=False):
                padded = Memory.on_stack(self.dtype, count or 1)
                padded.store(0, full(0, self.dtype, count))
                self._copy(padded.pointer, source, stop - at)
                ragged = builder.block
            choice = builder.phi(source.type)
            choice.add_incoming(source, before)
            choice.add_incoming(padded.pointer, ragged)
            source = choice
        source = builder.bitcast(source, llvm_type(self.dtype, count).as_pointer())
        return Lanes(builder.load(source, align=1), self.dtype)

    def store(self, at: Any, lanes: Lanes, stop: Any = None) -> None:
        builder, target = BUILDER.get(), self._address(at)
        if stop is None:
            builder.store(lanes.value, builder.bitcast(target, lanes.value.type.as_pointer()), align=1)
            return
        with builder.if_else((at + lanes.count <= stop).value, likely=True) as (whole, ragged):
            with whole:
                self.store(at, lanes)
            with ragged:
                padded = Memory.on_stack(self.dtype, lanes.count)
                padded.store(0, lanes)
                self._copy(target, padded.pointer, stop - at)

    def prefetch(self, at: Any) -> None:
        """Start reading a cache line. Any address will do: a prefetch cannot fault."""
        builder, address = BUILDER.get(), self.view(types.uint8)._address(at * (self.dtype.bitwidth // 8))
        signature = ir.FunctionType(ir.VoidType(), [address.type, INDEX, INDEX, INDEX])
        hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(hint, [address, INDEX(0), INDEX(3), INDEX(1)])  # to be read, into every level, as data

    def _address(self, at: Any) -> ir.Value:
        return BUILDER.get().gep(self.pointer, [full(at, types.int64).value])

    def _copy(self, target: ir.Value, source: ir.Value, count: Lanes) -> None:
        cgutils.raw_memcpy(BUILDER.get(), target, source, maximum(count, 0).value, self.dtype.bitwidth // 8)
