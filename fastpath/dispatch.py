"""Sends each call to the kernels for its operands' device. Arguments and results are as in `fpsim`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from typing import Any, TypeVar, cast

from fpsim.records import FormatLike, Packed, Quantized, RecipeLike
from fpsim.records.arguments import is_torch
from fpsim.records.layouts import ScaleLayout
from fpsim.records.producers import ProducerLike

Function = TypeVar("Function", bound=Callable[..., Any])

_forced: ContextVar[Any] = ContextVar("forced", default=None)


def encode(
    x: Any, format: FormatLike, *, rounding: str = "nearest-even", overflow: str = "saturate", random_bits: Any = None
) -> Any:
    """The uint8 code of each value, rounded once."""
    return _route(x).encode(x, format, rounding=rounding, overflow=overflow, random_bits=random_bits)


def decode(codes: Any, format: FormatLike) -> Any:
    """The float32 value of each code."""
    return _route(codes).decode(codes, format)


def amax(x: Any) -> Any:
    """The largest finite magnitude, as a float32 of shape (); 0 if there is none."""
    return _route(x).amax(x)


def quantize(
    x: Any,
    recipe: RecipeLike,
    *,
    global_scale: Any = None,
    scales: Any = None,
    swizzle: bool = False,
    layout: str | ScaleLayout | None = None,
) -> Packed:
    """Quantize in the scheme's blocks, into the bytes that a matmul kernel reads, on the device of `x`."""
    return _route(x).quantize(x, recipe, global_scale=global_scale, scales=scales, swizzle=swizzle, layout=layout)


def fused_quantize(
    x: Any,
    recipe: RecipeLike,
    producer: ProducerLike,
    *,
    weight: Any = None,
    eps: Any = None,
    residual: Any = None,
    global_scale: Any = None,
    scales: Any = None,
    swizzle: bool = False,
    layout: str | ScaleLayout | None = None,
) -> Packed | tuple[Packed, Any]:
    """`quantize` of a norm or an activation, which is worked out in float32. With a residual, also x + residual."""
    options = {"global_scale": global_scale, "scales": scales, "swizzle": swizzle, "layout": layout}
    kernels = _route(x, weight, residual)
    return kernels.fused_quantize(x, recipe, producer, weight=weight, eps=eps, residual=residual, **options)


def dequantize(q: Packed | Quantized, dtype: Any = "float32") -> Any:
    """Element times scale in float32, then rounded to `dtype`: float32, float16 or bfloat16."""
    return _route(q).dequantize(q, dtype)


def scaled_mm(
    a: Packed | Quantized,
    b: Packed | Quantized,
    *,
    bias: Any = None,
    out_dtype: Any = "float32",
    out_scale: Any = None,
    unit: Any = None,
    fast_accum: bool = False,
    split_k: int = 1,
) -> Any:
    """a [M, K] times b [N, K] transposed. With no `unit` the device accumulates its own way; a named one is exact."""
    if _device(a) != _device(b):
        raise ValueError(f"the operands must be on one device, got {_device(a)} and {_device(b)}")
    return _route(a, b, bias).scaled_mm(
        a, b, bias=bias, out_dtype=out_dtype, out_scale=out_scale, unit=unit, fast_accum=fast_accum, split_k=split_k
    )


def grouped_mm(
    a: Packed | Quantized,
    b: Packed | Quantized,
    ends: Any = None,
    *,
    experts: Any = None,
    counts: Any = None,
    alpha: Any = None,
    bias: Any = None,
    out_dtype: Any = "float32",
    unit: Any = None,
) -> Any:
    """alpha[e] * (a_e @ b_e.T) + bias[e] for each group e, given as to `fpsim.grouped_mm`; other rows are zeros."""
    if _device(a) != _device(b):
        raise ValueError(f"the operands must be on one device, got {_device(a)} and {_device(b)}")
    return _route(a, b, ends, experts, counts, alpha, bias).grouped_mm(
        a, b, ends, experts=experts, counts=counts, alpha=alpha, bias=bias, out_dtype=out_dtype, unit=unit
    )


def dot(a: Any, b: Any, a_format: FormatLike, b_format: FormatLike, **options: Any) -> Any:
    """Dot products of codes as a matrix unit sums them, with the options of `fpsim.dot`. It runs on the CPU."""
    return (_traceable(a, b) or _kernels("cpu")).dot(a, b, a_format, b_format, **options)


def kernels_for(operand: Any, module: str | None = None) -> Any:
    """`fastpath.cpu` or `fastpath.gpu`, or a module that both have, for the operand's device."""
    package = _kernels(_device(operand))
    return package if module is None else import_module(f"{package.__name__}.{module}")


def compilable(function: Function) -> Function:
    """For a function of `fastpath.cpu` or `.gpu`, whose code torch.compile cannot enter: it takes the one here."""
    routed = globals()[function.__name__]

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return routed(*arguments, **options)
        return function(*arguments, **options)

    return cast(Function, call)


@contextmanager
def using(package: Any) -> Iterator[None]:
    """Sends every call to one package, so that layers and codecs can run in Triton's interpreter."""
    token = _forced.set(package)
    try:
        yield
    finally:
        _forced.reset(token)


def elements(operand: Any) -> Any:
    """The array itself, or the one that holds a quantized tensor's codes."""
    return operand.data if isinstance(operand, Packed) else operand.codes if isinstance(operand, Quantized) else operand


def _route(*operands: Any) -> Any:
    return _traceable(*operands) or kernels_for(operands[0])


def _traceable(*operands: Any) -> Any:
    """The same functions as torch operators, if torch is tracing or transforming this call; otherwise None."""
    if sys.modules.get("torch") is None:
        return None
    import fastpath.operators.tracing as tracing

    return tracing.functions_for([elements(operand) for operand in operands])


def _device(operand: Any) -> str:
    data = elements(operand)
    return str(data.device) if is_torch(data) and not data.is_cpu else "cpu"


def _kernels(device: str) -> Any:
    return _forced.get() or _native_kernels(device)


@cache
def _native_kernels(device: str) -> Any:
    if device == "cpu":
        return import_module("fastpath.cpu")
    if device.startswith("cuda"):  # which is torch's name for ROCm devices too
        return import_module("fastpath.gpu")
    raise NotImplementedError(f"the fastpath has kernels for cpu and cuda tensors, got one on {device}")
