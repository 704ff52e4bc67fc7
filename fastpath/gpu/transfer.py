"""Getting arguments onto the device and results back. Values are checked on the host, never read from a device."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch

from fastpath.gpu.runtime import default_device, runs_kernels
from fastpath.layouts import readable
from fpsim.records import Format, Packed, Quantized, Recipe, packed_shapes
from fpsim.records.arguments import (
    CAST_DTYPES,
    as_codes,
    as_global_scale,
    as_input,
    as_scales,
    check_input_dtype,
    check_scales_shape,
    global_scale_shape,
    is_torch,
    to_numpy,
)
from fpsim.records.formats import LIBRARY_NAMES
from fpsim.records.names import dtype_name
from fpsim.records.tensors import is_swizzled


def on_device(value: Any) -> bool:
    return is_torch(value) and runs_kernels(value.device)


@dataclass(frozen=True)
class Place:
    """The device that a call runs on, and its caller's: None for NumPy."""

    device: torch.device
    home: torch.device | None

    @classmethod
    def of(cls, *values: Any) -> "Place":
        devices = list(dict.fromkeys(value.device for value in values if on_device(value)))
        if len(devices) > 1:
            raise ValueError(f"the arguments are on different devices: {', '.join(map(str, devices))}")
        if devices:
            return cls(devices[0], devices[0])
        return cls(default_device(), next((value.device for value in values if is_torch(value)), None))

    def back(self, result: torch.Tensor) -> Any:
        return to_numpy(result) if self.home is None else result.to(self.home)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def tensor(self, value: Any) -> torch.Tensor:
        if is_torch(value):
            return value.detach().resolve_neg().to(self.device)
        array = np.array(to_numpy(value))  # a copy, as torch takes neither negative strides nor read-only memory
        if array.dtype.name == "bfloat16":
            return self.tensor(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def scalar(self, value: Any) -> torch.Tensor:
        """One float32. From the host it comes by a fill, which unlike a copy can be captured in a CUDA graph."""
        if on_device(value):
            return self.tensor(value).float().reshape(())
        return torch.full((), float(value), dtype=torch.float32, device=self.device)

    def floats(self, x: Any, *, cast: bool) -> torch.Tensor:
        if not is_torch(x):
            return self.tensor(as_input(x, cast=cast))
        check_input_dtype(x.dtype, cast=cast)
        return self.tensor(x)

    def codes(self, codes: Any, fmt: Format, what: str = "codes") -> torch.Tensor:
        """Contiguous uint8 codes, from integers or from an array of the format's own dtype."""
        if not on_device(codes):
            return self.tensor(as_codes(codes, fmt, what)).contiguous()
        if (name := dtype_name(codes.dtype)) == LIBRARY_NAMES.get(fmt):
            codes = codes.view(torch.uint8)
        elif not name.startswith(("int", "uint")):
            raise TypeError(f"{what} must be uint8 {fmt} codes, got dtype {name}")
        return self.tensor(codes).to(torch.uint8).contiguous()

    def global_scale(self, scale: Any, recipe: Recipe, shape: tuple[int, ...]) -> torch.Tensor:
        """float32, of shape () or [experts]."""
        if not on_device(scale):
            checked = as_global_scale(scale, recipe, shape)
            return self.tensor(checked) if checked.ndim else self.scalar(checked)
        if (name := dtype_name(scale.dtype)) not in CAST_DTYPES and not name.startswith(("int", "uint")):
            raise TypeError(f"global_scale must be a real number, got dtype {name}")
        return self.tensor(scale).float().reshape(global_scale_shape(tuple(scale.shape), recipe, shape)).contiguous()

    def scales(self, scales: Any, recipe: Recipe, shape: tuple[int, ...]) -> torch.Tensor:
        """A caller's block scales, row-major and as a `Packed` holds them."""
        if not on_device(scales):
            checked = as_scales(scales, recipe, shape)
            return self.tensor(checked) if checked.ndim else self.scalar(checked)
        needed = check_scales_shape(tuple(scales.shape), recipe, shape)
        if recipe.scheme.scale_format is not None:
            return self.codes(scales, recipe.scheme.scale_format, "scales").reshape(needed)
        if (name := dtype_name(scales.dtype)) not in (*CAST_DTYPES, "float8_e8m0fnu"):
            raise TypeError(f"the scales of {recipe.scheme} are floats, got dtype {name}")
        return self.tensor(scales).float().reshape(needed).contiguous()

    def packed(self, q: Quantized | Packed, *, in_groups: bool = False) -> Packed:
        """`q` in contiguous tensors whose sizes are known to fit its shape, so that kernels stay inside them.

        The size of scales `in_groups` depends on the groups' ends, so the kernel must check it.
        """
        q = q if in_groups else readable(q)
        scheme, swizzled = q.recipe.scheme, in_groups or is_swizzled(q)
        data_shape, scales_shape = packed_shapes(q.recipe, q.shape, swizzled)
        data = self._data(q)
        if tuple(data.shape) != data_shape:
            raise ValueError(f"a {scheme} tensor of shape {q.shape} packs to {data_shape}, got {tuple(data.shape)}")

        if scheme.scale_format is not None:
            scales = self.codes(q.scales, scheme.scale_format, "scales")
        elif (name := dtype_name(getattr(q.scales, "dtype", "float64"))) == "float32":
            scales = self.tensor(q.scales).contiguous()
        else:
            raise TypeError(f"{scheme} scales must be float32, got {name}")
        fits = scales.numel() == prod(scales_shape) if swizzled else tuple(scales.shape) == scales_shape
        if not (fits or in_groups):
            raise ValueError(
                f"{scheme} codes of shape {q.shape} need scales of shape {scales_shape}, got {tuple(scales.shape)}"
            )

        if q.global_scale is None and scheme.two_level:
            raise ValueError(f"{scheme} needs a global scale; without one the scheme is nvfp4-1level")
        global_scale = None if q.global_scale is None else self.global_scale(q.global_scale, q.recipe, q.shape)
        return Packed(data, scales, global_scale, q.recipe, q.shape, swizzled)

    def _data(self, q: Quantized | Packed) -> torch.Tensor:
        element = q.recipe.scheme.element
        if element.bits != 4:
            return self.codes(stored_elements(q), element)
        if isinstance(q, Quantized):
            codes = torch.nn.functional.pad(self.codes(q.codes, element), (0, q.shape[-1] % 2))
            return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()
        if (name := dtype_name((data := self.tensor(q.data)).dtype)) not in ("uint8", "float4_e2m1fn_x2"):
            raise TypeError(f"packed data must be a uint8 array, got {name}")
        return data.view(torch.uint8).contiguous()


def stored_elements(q: Quantized | Packed) -> Any:
    return q.data if isinstance(q, Packed) else q.codes
