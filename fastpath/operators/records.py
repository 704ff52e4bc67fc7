"""Records as operator arguments, which can only be tensors, numbers and strings."""

from ast import literal_eval
from dataclasses import fields
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastpath.layouts import stored_dtype
from fastpath.limits import kernel_layout
from fpsim.records import FORMATS, UNITS, Format, Packed, RecipeLike, Unit, get_recipe, packed_shapes
from fpsim.records.arguments import check_input_dtype


def parts_of(q: Packed) -> list[Tensor]:
    """A packed tensor travels as a list: its data, its scales, and its global scale if it has one."""
    return [part for part in (q.data, q.scales, q.global_scale) if part is not None]


def packed(parts: list[Tensor], recipe: RecipeLike, columns: int, swizzled: bool = False) -> Packed:
    data, scales, *global_scale = parts
    shape = (*data.shape[:-1], columns) if data.ndim else ()
    return Packed(data, scales, global_scale[0] if global_scale else None, recipe, shape, swizzled)


def empty_parts(
    x: Tensor,
    recipe: str,
    global_scale: Tensor | None = None,
    swizzle: bool = False,
    scales: Tensor | None = None,
    layout: str | None = None,
) -> list[Tensor]:
    check_input_dtype(x.dtype, cast=False)
    record, shape = get_recipe(recipe), tuple(x.shape)
    scheme, order = record.scheme, kernel_layout(record, layout, swizzle)
    data_shape, scales_shape = packed_shapes(record, shape, swizzled=False)
    stored = x.new_empty(order.shape(scales_shape), dtype=stored_dtype(scheme, order))
    parts = [x.new_empty(data_shape, dtype=torch.uint8), stored]
    per_expert = global_scale is not None and x.ndim == 3 and global_scale.ndim == 1
    return [*parts, x.new_empty(x.shape[:1] if per_expert else (), dtype=torch.float32)] if scheme.two_level else parts


def spelled(record: Format | Unit) -> str:
    """A built-in record's name, or the fields of the caller's own as a literal."""
    if (FORMATS if isinstance(record, Format) else UNITS).get(record.name) is record:
        return record.name
    return _literal(record)


def _literal(value: Any) -> str:
    if isinstance(value, Format | Unit):
        return (
            "{" + ",".join([f"{field.name!r}:{_literal(getattr(value, field.name))}" for field in fields(value)]) + "}"
        )
    return "[" + ",".join([_literal(item) for item in value]) + "]" if isinstance(value, tuple) else f"{value!r}"


@lru_cache(maxsize=256)
def unspelled(text: str | None) -> Any:
    """What `get_format` or `get_unit` takes, from what `spelled` gave."""
    return _record(literal_eval(text)) if text and text.startswith("{") else text


def _record(value: Any) -> Any:
    if isinstance(value, dict):
        return (Unit if "group" in value else Format)(**{name: _record(item) for name, item in value.items()})
    return tuple(map(_record, value)) if isinstance(value, list) else value
