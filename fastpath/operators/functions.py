"""The functions of `fastpath`, with the same arguments, in terms of the operators."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastpath import dispatch
from fastpath.layouts import readable
from fastpath.operators import kernels
from fastpath.operators.defining import detached
from fastpath.operators.records import parts_of, spelled
from fpsim.records import FormatLike, Packed, Quantized, RecipeLike, Unit, get_format, get_recipe
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.groups import given_index
from fpsim.records.layouts.grouped import GroupLayout
from fpsim.records.names import choose, dtype_name
from fpsim.records.operands import output_name
from fpsim.records.producers import ProducerLike, get_producer
from fpsim.records.tensors import is_swizzled
from fpsim.records.units import ACCUMULATORS


def encode(x: Tensor, format: FormatLike, *, rounding: str, overflow: str, random_bits: Any) -> Tensor:
    return kernels.encode(x.detach(), spelled(get_format(format)), rounding, overflow, _tensor(random_bits))


def decode(codes: Tensor, format: FormatLike) -> Tensor:
    return kernels.decode(codes.detach(), spelled(get_format(format)))


def amax(x: Tensor) -> Tensor:
    return kernels.amax(x.detach())


def quantize(
    x: Tensor, recipe: RecipeLike, *, global_scale: Any, scales: Any = None, swizzle: bool, layout: Any = None
) -> Packed:
    recipe = get_recipe(recipe)
    given = _tensor(scales, torch.uint8 if recipe.scheme.scale_format else torch.float64)
    name = layout if layout is None or isinstance(layout, str) else layout.name
    data, stored, *rest = kernels.quantize(x.detach(), recipe.name, _tensor(global_scale), bool(swizzle), given, name)
    return Packed(data, stored, rest[0] if rest else None, recipe, x.shape, swizzle, None if swizzle else name)


def fused_quantize(
    x: Tensor,
    recipe: RecipeLike,
    producer: ProducerLike,
    *,
    weight: Any,
    eps: Any,
    residual: Any,
    global_scale: Any,
    scales: Any,
    swizzle: bool,
    layout: Any,
) -> Packed | tuple[Packed, Tensor]:
    recipe, producer = get_recipe(recipe), get_producer(producer)
    given = _tensor(scales, torch.uint8 if recipe.scheme.scale_format else torch.float64)
    name = layout if layout is None or isinstance(layout, str) else layout.name
    operands = x.detach(), recipe.name, producer.name, _tensor(weight), eps, _tensor(residual)
    parts = kernels.fused_quantize(*operands, _tensor(global_scale), bool(swizzle), given, name)
    shape, stored = (
        (*x.shape[:-1], x.shape[-1] // producer.inputs_per_output),
        parts[2] if recipe.scheme.two_level else None,
    )
    q = Packed(parts[0], parts[1], stored, recipe, shape, swizzle, None if swizzle else name)
    return q if residual is None else (q, parts[-1])


def dequantize(q: Packed | Quantized, dtype: Any) -> Tensor:
    q, dtype = _packed(q), getattr(torch, choose("output dtype", dtype_name(dtype), WIDE_DTYPES))
    return kernels.dequantize(_parts(q), q.recipe.name, q.shape[-1] if q.shape else 1, dtype, is_swizzled(q))


def scaled_mm(
    a: Packed | Quantized,
    b: Packed | Quantized,
    *,
    bias: Any,
    out_dtype: Any,
    out_scale: Any,
    unit: Any,
    fast_accum: bool,
    split_k: int,
    like_torch: bool = False,
) -> Tensor:
    a, b = _packed(a), _packed(b)
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"a is [M, K] and b is [N, K], but their K differ: a has shape {a.shape}, b has {b.shape}")
    return kernels.scaled_mm(
        *(_parts(a), a.recipe.name, _parts(b), b.recipe.name, a.shape[-1]),
        *(_tensor(bias, torch.float32), getattr(torch, output_name(out_dtype)), is_swizzled(a), is_swizzled(b)),
        *(_tensor(out_scale), spelled_unit(unit), bool(fast_accum), split_k, like_torch),
    )


def grouped_mm(
    a: Packed | Quantized,
    b: Packed | Quantized,
    ends: Any,
    *,
    experts: Any,
    counts: Any,
    alpha: Any,
    bias: Any,
    out_dtype: Any,
    unit: Any,
) -> Tensor:
    a, b = (q if isinstance(q, Packed) and isinstance(q.layout, GroupLayout) else _packed(q) for q in (a, b))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"the K of a and of b differ: a has shape {a.shape}, b has {b.shape}")
    name, index = given_index(ends, experts, counts)
    return kernels.grouped_mm(
        *(*_with_layout(a), *_with_layout(b), a.shape[-1], name, _tensor(index, torch.int64)),
        *(_tensor(alpha, torch.float32), _tensor(bias, torch.float32)),
        *(getattr(torch, output_name(out_dtype)), spelled_unit(unit)),
    )


def _with_layout(q: Packed) -> tuple[Any, ...]:
    return _parts(q), q.recipe.name, q.layout.name, _tensor(getattr(q.layout, "ends", None), torch.int64)


def dot(
    a: Tensor,
    b: Any,
    a_format: FormatLike,
    b_format: FormatLike,
    *,
    c: Any = None,
    unit: Any = None,
    accumulator: Any = "float32",
    a_scales: Any = None,
    b_scales: Any = None,
    scale_format: FormatLike = None,
) -> Tensor:
    wide_scales = scale_format is None or dtype_name(scale_format) == "float32"
    return kernels.dot(
        *(a.detach(), _tensor(b, torch.uint8), _tensor(c), _tensor(a_scales), _tensor(b_scales)),
        getattr(torch, choose("accumulator", dtype_name(accumulator), ACCUMULATORS)),
        *(spelled(get_format(a_format)), spelled(get_format(b_format))),
        *(None if wide_scales else spelled(get_format(scale_format)), spelled_unit(unit)),
    )


class OutsideTheGraph:
    """The same functions for NumPy arrays in compiled code, which cost a graph break."""

    def __getattr__(self, name: str) -> Any:
        return torch.compiler.disable(getattr(dispatch, name))


def _tensor(value: Any, for_numbers: torch.dtype = torch.float64) -> Any:
    if value is None or isinstance(value, Tensor):
        return detached(value)
    return (
        torch.tensor(value, dtype=for_numbers) if isinstance(value, int | float | list | tuple) else torch.tensor(value)
    )


def spelled_unit(unit: Any) -> str | None:
    return spelled(unit) if isinstance(unit, Unit) else unit


def _parts(q: Packed) -> list[Tensor]:
    return [_tensor(part) for part in parts_of(q)]


def _packed(q: Packed | Quantized) -> Packed:
    if isinstance(q, Packed):
        return readable(q)
    if not isinstance(q, Quantized):
        raise TypeError(f"expected a Quantized or a Packed, as quantize returns; got {type(q).__name__}")
    codes = _tensor(q.codes)
    whole_bytes = Packed(codes, q.scales, q.global_scale, q.recipe, codes.shape)
    if q.recipe.scheme.element.bits != 4:
        return whole_bytes
    even = torch.nn.functional.pad(codes.to(torch.uint8), (0, codes.shape[-1] % 2))
    return replace(whole_bytes, data=even[..., 0::2] | even[..., 1::2] << 4)
