"""Quantized tensors: one code an element, or the bytes a kernel reads."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fpsim.records.arguments import as_codes, as_global_scale, is_torch, to_numpy, to_torch
from fpsim.records.packing import swizzled_shape, unpack_nibbles, unswizzle
from fpsim.records.recipes import RECIPES, Recipe, RecipeLike, get_recipe

PARTS = ("data", "scales", "global_scale")  # the fields of a `Packed` that are arrays


@dataclass(frozen=True, eq=False, init=False)
class Quantized:
    """Element codes in the tensor's shape, a scale per block, and the global scale of a two-level recipe."""

    codes: np.ndarray
    scales: np.ndarray
    global_scale: np.ndarray | None
    recipe: Recipe

    def __init__(self, codes: Any, scales: Any, global_scale: Any, recipe: RecipeLike) -> None:
        vars(self).update(codes=codes, scales=scales, global_scale=global_scale, recipe=get_recipe(recipe))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(np.shape(self.codes))

    def checked(self) -> "Quantized":
        """The same tensor in NumPy arrays, once its dtypes, shapes and ranges are known to fit the recipe."""
        scheme = self.recipe.scheme
        codes = as_codes(self.codes, scheme.element)
        if scheme.scale_format is not None:
            scales = as_codes(self.scales, scheme.scale_format, "scales")
        elif (scales := to_numpy(self.scales)).dtype != np.float32:
            raise TypeError(f"{scheme} scales must be float32, got {scales.dtype}")
        if scales.shape != (needed := scheme.scales_shape(codes.shape)):
            raise ValueError(f"{scheme} codes of shape {codes.shape} need scales of shape {needed}, got {scales.shape}")
        if self.global_scale is not None:
            return Quantized(codes, scales, as_global_scale(self.global_scale, self.recipe, codes.shape), self.recipe)
        if scheme.two_level:
            raise ValueError(f"{scheme} needs a global scale; without one the scheme is nvfp4-1level")
        return Quantized(codes, scales, None, self.recipe)


@dataclass(frozen=True, eq=False, init=False)
class Packed:
    """NumPy arrays or torch tensors. FP4 `data` holds two codes a byte; `shape` is the unpacked tensor's."""

    data: Any
    scales: Any
    global_scale: Any
    recipe: Recipe
    shape: tuple[int, ...]
    swizzled: bool

    def __init__(
        self, data: Any, scales: Any, global_scale: Any, recipe: RecipeLike, shape: Any, swizzled: bool = False
    ) -> None:
        vars(self).update(data=data, scales=scales, global_scale=global_scale)
        vars(self).update(recipe=get_recipe(recipe), shape=tuple(shape), swizzled=swizzled)

    def unpack(self) -> Quantized:
        """One code an element and row-major scales, as NumPy arrays on the host."""
        scheme = self.recipe.scheme
        data_shape, _ = packed_shapes(self.recipe, self.shape, self.swizzled)
        codes, scales = to_numpy(self.data), to_numpy(self.scales)
        if codes.shape != data_shape:
            raise ValueError(f"a {scheme} tensor of shape {self.shape} packs to {data_shape}, got {codes.shape}")
        if scheme.element.bits == 4:
            codes = unpack_nibbles(codes, self.shape[-1])
        if self.swizzled:
            scales = unswizzle(scales, scheme.scales_shape(self.shape))
        global_scale = None if self.global_scale is None else to_numpy(self.global_scale)
        return Quantized(codes, scales, global_scale, self.recipe)

    def to(self, device: Any, *, non_blocking: bool = False) -> "Packed":
        """The same bytes as torch tensors on `device`."""
        import torch

        device = torch.device(device)  # a dtype here would convert the codes by value
        parts = {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}
        tensors = {name: part if is_torch(part) else to_torch(np.array(to_numpy(part))) for name, part in parts.items()}
        return replace(self, **{name: part.to(device, non_blocking=non_blocking) for name, part in tensors.items()})

    def __getstate__(self) -> dict[str, Any]:
        """A built-in recipe is saved by name, so that a file holds no class but this one."""
        built_in = RECIPES.get(self.recipe.name) == self.recipe
        return vars(self) | {"recipe": self.recipe.name if built_in else self.recipe}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, recipe=get_recipe(state["recipe"]))


def packed_shapes(recipe: Recipe, shape: tuple[int, ...], swizzled: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of `Packed.data` and `Packed.scales` for a tensor of `shape`."""
    scheme = recipe.scheme
    scales = scheme.scales_shape(shape)
    if swizzled and scheme.scale_format is None:
        raise ValueError(f"the swizzle is for one-byte scales (nvfp4 and mx), and {scheme} has float32 scales")
    data = (*shape[:-1], (shape[-1] + 1) // 2) if scheme.element.bits == 4 else tuple(shape)
    return data, swizzled_shape(scales) if swizzled else scales
