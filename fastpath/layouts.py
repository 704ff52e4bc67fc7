"""The scale layouts that cuBLAS and DeepGEMM read, for kernels that take row-major and swizzled scales."""

from dataclasses import replace
from typing import Any, TypeVar

from fpsim.records import Packed, Scheme
from fpsim.records.arguments import is_torch, to_numpy, to_torch
from fpsim.records.layouts import ScaleLayout

Operand = TypeVar("Operand")

# Those that a GPU kernel writes, and that are read back without leaving the device.
DEVICE_LAYOUTS = ("row-major", "swizzled", "column-major", "tma-aligned", "te-1d", "te-2d", "ue8m0x4")


def readable(q: Operand) -> Operand:
    """The same tensor, with scales that are in any other layout made row-major."""
    if not isinstance(q, Packed) or (layout := q.other_layout) is None:
        return q
    if is_torch(q.scales) and layout.name in DEVICE_LAYOUTS and _is_as_written(q):
        scales = _from_device_layout(q)
    else:
        scales = layout.read(to_numpy(q.scales), q.recipe.scheme, q.shape)
        scales = to_torch(scales).to(q.scales.device) if is_torch(q.scales) else scales
    return replace(q, scales=scales, other_layout=None)


def stored_dtype(scheme: Scheme, layout: ScaleLayout) -> Any:
    import torch

    return torch.uint8 if scheme.scale_format or layout.holds_exponents else torch.float32


def _is_as_written(q: Packed) -> bool:
    scheme = q.recipe.scheme
    needed = q.layout.shape(scheme.scales_shape(q.shape)), stored_dtype(scheme, q.layout)
    return (tuple(q.scales.shape), q.scales.dtype) == needed and q.scales.is_contiguous()


def _from_device_layout(q: Packed) -> Any:
    import torch

    scheme, stored = q.recipe.scheme, q.scales
    shape = scheme.scales_shape(q.shape)
    if q.layout.name == "ue8m0x4":
        stored = stored.transpose(-3, -2).flatten(-2)
    elif q.layout.name != "te-2d":
        stored = stored.transpose(-2, -1)
    rows, columns = (1, *shape)[-2:]
    scales = stored[..., :rows, :columns].reshape(shape).contiguous()
    if scheme.scale_format is None and q.layout.holds_exponents:
        return scales.view(torch.float8_e8m0fnu).float()
    return scales
