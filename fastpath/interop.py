"""Between `Packed` and torchao's NVFP4Tensor, MXTensor and Float8Tensor. No value is quantized again."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from fpsim.records import SCHEMES, Packed, Scheme, get_format, get_recipe, packed_shapes
from fpsim.records.arguments import is_torch, wide_dtype
from fpsim.records.formats import LIBRARY_NAMES
from fpsim.records.packing import swizzle, unswizzle
from fpsim.records.tensors import is_swizzled

try:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.quantization import Float8Tensor
    from torchao.quantization.quantize_.common import KernelPreference
except ImportError as error:
    raise ImportError(f"fastpath.interop needs torchao 0.18: pip install torchao==0.18.0 ({error})") from error

__all__ = ["from_torchao", "to_torchao"]

_MX_ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6-e2m3": "fp6_e2m3",
    "mxfp6-e3m2": "fp6_e3m2",
    "mxfp8-e4m3": torch.float8_e4m3fn,
    "mxfp8-e5m2": torch.float8_e5m2,
}
_MX_SCHEMES = {element: SCHEMES[name] for name, element in _MX_ELEMENTS.items()}
# A tile of the swizzle holds 128 x 4 scales, and torchao views it as 32 x 16.
_TILE_ROWS, _TILE_COLUMNS, _VIEWED_ROWS, _VIEWED_COLUMNS = 128, 4, 32, 16


def to_torchao(q: Packed, dtype: Any = "bfloat16") -> Tensor:
    """A torchao tensor of `dtype` on the same codes.

    torchao's global scale multiplies, so one that divides is replaced by its rounded reciprocal.
    """
    if not isinstance(q, Packed):
        raise TypeError(f"to_torchao takes a Packed, got {type(q).__name__}")
    q, scheme = q.to(q.data.device if is_torch(q.data) else "cpu"), q.recipe.scheme
    dtype = getattr(torch, wide_dtype(dtype).name)
    block = _block_size(scheme, q.shape)
    data = q.data.view(_torch_dtype(scheme.element) if scheme.element.bits == 8 else torch.uint8)
    if scheme.scale_format is None:
        scales = q.scales.reshape([1] * len(q.shape)) if scheme.per_tensor else q.scales
        return Float8Tensor(data, scales, block, dtype=dtype)
    scales = _row_scales(q).view(_torch_dtype(scheme.scale_format))
    if scheme.family == "mx":
        element, kernels = _MX_ELEMENTS[scheme.name], KernelPreference.EMULATED
        return MXTensor(data, scales, element, block[-1], dtype, kernels, None, is_swizzled(q))
    g = q.global_scale
    if g is not None:
        g = 1 / g if q.recipe.global_divides else g
        g = g.reshape(-1, 1, 1) if len(q.shape) == 3 and g.ndim else g.reshape(())
    return NVFP4Tensor(data, scales, block[-1], dtype, g, is_swizzled_scales=is_swizzled(q))


def from_torchao(tensor: Any) -> Packed:
    """A `Packed` on the same codes, in its scheme's default dialect: a tensor does not record how it was rounded."""
    scheme, shape = _scheme_of(tensor), tuple(tensor.shape)
    if scheme.scale_format is None:
        scales = tensor.scale.detach().float().reshape(scheme.scales_shape(shape))
        return Packed(tensor.qdata.detach().view(torch.uint8), scales, None, scheme, shape)
    if tensor.block_size != scheme.block[1]:
        raise ValueError(f"{scheme} has blocks of {scheme.block[1]}, and this tensor's are of {tensor.block_size}")
    if not tensor.qdata.is_contiguous():
        raise ValueError("blocks must run along the last axis, and this tensor is transposed; convert its transpose")
    swizzled, g = tensor.is_swizzled_scales, getattr(tensor, "per_tensor_scale", None)
    if swizzled:
        _check_stacked_tiles(shape)
    data, scales = (part.detach().view(torch.uint8) for part in (tensor.qdata, tensor.scale))
    g = None if g is None else g.detach().float().reshape(-1 if g.numel() > 1 else ())
    recipe = get_recipe(scheme)
    return Packed(data, scales.reshape(packed_shapes(recipe, shape, swizzled)[1]), g, recipe, shape, swizzled)


def _scheme_of(tensor: Any) -> Scheme:
    if isinstance(tensor, NVFP4Tensor):
        return SCHEMES["nvfp4-1level" if tensor.per_tensor_scale is None else "nvfp4"]
    if isinstance(tensor, MXTensor):
        return _MX_SCHEMES[tensor.elem_dtype]
    if not isinstance(tensor, Float8Tensor):
        raise TypeError(f"from_torchao takes an NVFP4Tensor, MXTensor or Float8Tensor, got {type(tensor).__name__}")
    shape, element = tuple(tensor.shape), get_format(tensor.qdata.dtype)
    block = [size // max(count, 1) for size, count in zip(shape, tensor.scale.shape, strict=False)]
    for scheme in SCHEMES.values():
        fits = tensor.scale.numel() == 1 if scheme.per_tensor else block == _blocks(scheme, shape)
        if fits and scheme.family == "fp8" and scheme.element == element:
            return scheme
    raise ValueError(f"no FP8 scheme has scales of shape {tuple(tensor.scale.shape)} for a tensor of shape {shape}")


def _blocks(scheme: Scheme, shape: tuple[int, ...]) -> list[int]:
    """A block's extent along each axis, which is how torchao gives it."""
    rows, columns = scheme.block
    return list(shape) if rows is None else [*[1] * len(shape), rows, columns or shape[-1]][-len(shape) :]


def _block_size(scheme: Scheme, shape: tuple[int, ...]) -> list[int]:
    block = _blocks(scheme, shape)
    if scheme.family == "nvfp4":
        if len(shape) not in (2, 3):
            raise ValueError(f"torchao's NVFP4Tensor has two or three axes, got shape {shape}")
        block[-2] = 1  # a tile's scale is repeated for each of its rows
    if any(extent and size % extent for size, extent in zip(shape, block, strict=True)):
        raise ValueError(f"torchao has no short blocks, and shape {shape} is not whole {scheme} blocks")
    return block


def _row_scales(q: Packed) -> Tensor:
    """One-byte scales with a row for each row of the data, in torchao's shape."""
    scheme, scales = q.recipe.scheme, q.scales.view(torch.uint8)
    *leading, rows, columns = (1, *q.shape) if len(q.shape) == 1 else q.shape
    if scheme.tiled:
        tiles = torch.from_numpy(unswizzle(scales, scheme.scales_shape(q.shape))) if q.swizzled else scales
        by_row = tiles.repeat_interleave(scheme.block[0], -2)[..., :rows, :].contiguous()
        scales = torch.from_numpy(swizzle(by_row)).to(q.scales.device) if q.swizzled else by_row
    if not q.swizzled:
        return scales
    _check_stacked_tiles(q.shape)
    down, across = -(-rows // _TILE_ROWS), -(-columns // (_TILE_COLUMNS * (scheme.block[1] or 1)))
    return scales.reshape(*leading, down * _VIEWED_ROWS, across * _VIEWED_COLUMNS)


def _check_stacked_tiles(shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or (prod(shape[:-2]) > 1 and shape[-2] % _TILE_ROWS):
        raise ValueError(
            f"torchao swizzles a stack of matrices as one, which is our order only for a matrix or for a stack whose "
            f"rows are a multiple of {_TILE_ROWS}; got shape {shape}. Convert it with row-major scales"
        )


def _torch_dtype(fmt: Any) -> torch.dtype:
    return getattr(torch, LIBRARY_NAMES[fmt])
