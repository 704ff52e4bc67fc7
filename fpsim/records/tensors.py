"""Quantized tensors: one code an element, or the bytes a kernel reads."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fpsim.records.arguments import as_codes, as_global_scale, is_torch, to_numpy, to_torch
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED, ScaleLayout, get_layout, scale_layouts
from fpsim.records.packing import unpack_nibbles
from fpsim.records.recipes import Recipe, RecipeLike, get_recipe, is_named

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
    """NumPy arrays or torch tensors. FP4 `data` holds two codes a byte; `shape` is the unpacked tensor's.

    The scales are row-major, unless they are `swizzled` or lie in an `other_layout`; `layout` says which.
    """

    data: Any
    scales: Any
    global_scale: Any
    recipe: Recipe
    shape: tuple[int, ...]
    swizzled: bool
    other_layout: ScaleLayout | None

    def __init__(
        self,
        data: Any,
        scales: Any,
        global_scale: Any,
        recipe: RecipeLike,
        shape: Any,
        swizzled: bool = False,
        other_layout: str | ScaleLayout | None = None,
    ) -> None:
        other = None if other_layout is None else get_layout(other_layout)
        if other in (ROW_MAJOR, SWIZZLED):
            swizzled, other = other == SWIZZLED, None
        vars(self).update(data=data, scales=scales, global_scale=global_scale)
        vars(self).update(recipe=get_recipe(recipe), shape=tuple(shape), swizzled=swizzled, other_layout=other)

    @property
    def layout(self) -> ScaleLayout:
        return self.other_layout or (SWIZZLED if self.swizzled else ROW_MAJOR)

    @property
    def scales_view(self) -> Any:
        """`scales` as the layout's kernels take them: a column-major layout's are a strided view of this memory."""
        return self.layout.view(self.scales, self.recipe.scheme.scales_shape(self.shape))

    def unpack(self) -> Quantized:
        """One code an element and row-major scales, as NumPy arrays on the host."""
        scheme = self.recipe.scheme
        data_shape, _ = packed_shapes(self.recipe, self.shape, self.swizzled)
        codes, scales = to_numpy(self.data), to_numpy(self.scales)
        if codes.shape != data_shape:
            raise ValueError(f"a {scheme} tensor of shape {self.shape} packs to {data_shape}, got {codes.shape}")
        if scheme.element.bits == 4:
            codes = unpack_nibbles(codes, self.shape[-1])
        scales = self.layout.read(scales, scheme, self.shape)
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
        """A built-in recipe and a layout are saved by name, so that a file holds no class but this one."""
        built_in = is_named(self.recipe)
        layout: Any = self.other_layout
        if layout is not None and layout.name in scale_layouts():  # a layout of groups also holds their ends
            layout = layout.name
        return vars(self) | {"recipe": self.recipe.name if built_in else self.recipe, "other_layout": layout}

    def __setstate__(self, state: dict[str, Any]) -> None:
        layout = state.get("other_layout") and get_layout(state["other_layout"])
        vars(self).update(state, recipe=get_recipe(state["recipe"]), other_layout=layout)


def packed_shapes(recipe: Recipe, shape: tuple[int, ...], swizzled: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of `Packed.data` and `Packed.scales` for a tensor of `shape`."""
    scheme = recipe.scheme
    scales = scheme.scales_shape(shape)
    if swizzled and not SWIZZLED.holds(scheme):
        raise ValueError(f"the swizzle is for one-byte scales (nvfp4 and mx), and {scheme} has float32 scales")
    data = (*shape[:-1], (shape[-1] + 1) // 2) if scheme.element.bits == 4 else tuple(shape)
    return data, SWIZZLED.shape(scales) if swizzled else scales


def chosen_layout(recipe: Recipe, layout: str | ScaleLayout | None, swizzle: bool) -> ScaleLayout:
    """From the two arguments that name one, once it is known to hold the recipe's scales."""
    chosen, scheme = get_layout(layout or ROW_MAJOR), recipe.scheme
    if swizzle and chosen not in (ROW_MAJOR, SWIZZLED):
        raise ValueError(f"swizzle=True means layout='swizzled', and cannot go with layout='{chosen}'")
    if swizzle or chosen == SWIZZLED:
        packed_shapes(recipe, (0, 0), swizzled=True)  # which refuses float32 scales
        return SWIZZLED
    if not chosen.holds(scheme) or (scheme.per_tensor and chosen != ROW_MAJOR):
        raise ValueError(f"the scales of {scheme} cannot be stored {chosen.words}")
    return chosen


def is_swizzled(q: Quantized | Packed) -> bool:
    """For kernels that read row-major and swizzled scales, and must refuse any other layout."""
    if isinstance(q, Packed) and q.other_layout is not None:
        raise ValueError(f"scales must be row-major or swizzled here, not {q.other_layout.words}; unpack() converts")
    return isinstance(q, Packed) and q.swizzled
