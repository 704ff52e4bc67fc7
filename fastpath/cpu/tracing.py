"""Lets a Numba kernel call functions written on `Lanes`."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from fastpath.cpu.lanes import BUILDER, Lanes, llvm_type
from fastpath.cpu.memory import Memory


class Vector(types.Type):
    """The Numba type of `Lanes`, which a kernel can only hold and pass on."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, llvm_type(vector.dtype, vector.count))


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` callable from a kernel, where it runs at compile time and leaves its operations inline.

    Contiguous arrays reach it as `Memory`, numbers as scalar `Lanes`, constant integers as themselves, and named tuples
    with their fields converted likewise. It returns `Lanes`, `Memory` or nothing.
    """

    def emit(context: Any, builder: ir.IRBuilder, argument_types: Any, values: Any) -> Any:
        token = BUILDER.set(builder)
        try:
            return function(*(_wrap(context, *argument) for argument in zip(argument_types, values, strict=True)))
        finally:
            BUILDER.reset(token)

    @cache
    def result_type(argument_types: tuple[Any, ...]) -> Any:
        """Found by a trial run, whose code is thrown away."""
        context = cpu_target.target_context
        signature = ir.FunctionType(ir.VoidType(), [context.get_value_type(each) for each in argument_types])
        trial = ir.Function(ir.Module(), signature, "trial")
        result = emit(context, ir.IRBuilder(trial.append_basic_block()), argument_types, trial.args)
        if isinstance(result, Lanes):
            return result.dtype if result.count is None else Vector(result.dtype, result.count)
        return types.none if result is None else types.CPointer(result.dtype)

    class Typing(AbstractTemplate):
        key, prefer_literal = function, True

        def generic(self, args: tuple[Any, ...], keywords: Any) -> Any:
            return result_type(args)(*args)

    infer_global(function, types.Function(Typing))

    @lower_builtin(function, types.VarArg(types.Any))
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        result = emit(context, builder, signature.args, values)
        if result is None:
            return context.get_dummy_value()
        return result.value if isinstance(result, Lanes) else result.pointer

    return function


def _wrap(context: Any, kind: Any, value: ir.Value) -> Any:
    builder = BUILDER.get()
    if isinstance(kind, types.IntegerLiteral):
        return kind.literal_value
    if isinstance(kind, types.Array):
        return Memory(context.make_array(kind)(context, builder, value).data, kind.dtype)
    if isinstance(kind, types.CPointer):
        return Memory(value, kind.dtype)
    if isinstance(kind, types.BaseNamedTuple):
        fields = (_wrap(context, field, builder.extract_value(value, at)) for at, field in enumerate(kind))
        return kind.instance_class(*fields)
    return Lanes(value, kind.dtype if isinstance(kind, Vector) else types.unliteral(kind))
