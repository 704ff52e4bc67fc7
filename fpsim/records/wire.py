"""How a message is laid out: rows of one size that each decode alone, so it can be cut or joined between any two."""

import re
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from numbers import Integral
from typing import Any

from fpsim.records.formats import Format
from fpsim.records.names import dtype_name, unknown_name
from fpsim.records.recipes import SCHEMES, Recipe, RecipeLike, get_recipe

MAX_ROW_DIM = 1 << 24
COLLECTIVES = ("all_to_all", "all_gather", "reduce_scatter", "all_reduce")


@dataclass(frozen=True)
class Hfp8:
    """One of FBGEMM's 8-bit formats, and the value that a row's largest magnitude is scaled to."""

    element: Format
    top: float


FORWARD, BACKWARD = "fbgemm-forward", "fbgemm-backward"
HFP8 = {FORWARD: Hfp8(Format("hfp8-e4m3", 4, 3, 15), 0.9375), BACKWARD: Hfp8(Format("hfp8-e5m2", 5, 2, 31), 0.875)}
HFP8_EPSILON = 1e-20


@dataclass(frozen=True)
class WireFormat:
    """The fields are a row's bytes. Each starts at a multiple of four, the gaps are zero, and words are little-endian.

    FBGEMM's `scales` is one float32 that divides. `missing` is a word that it leaves zero; here it counts the elements
    that a short row lacks.
    """

    codec: Hfp8 | Recipe
    row_dim: int
    codes: slice
    scales: slice
    global_scale: slice
    missing: slice

    @property
    def row_bytes(self) -> int:
        return self.missing.stop

    def rows_for(self, length: int) -> int:
        return -(-length // self.row_dim)

    def rows_in(self, wire: Any) -> int:
        """The rows of a received array or tensor, which must be whole."""
        if (name := dtype_name(wire.dtype)) != "uint8":
            raise TypeError(f"an encoded buffer must be uint8, got {name}")
        size = prod(wire.shape)
        if size % self.row_bytes:
            raise ValueError(
                f"the buffer is truncated or was encoded with another codec: its {size} bytes are not whole rows "
                f"of {self.row_bytes} bytes (row_dim={self.row_dim})"
            )
        return size // self.row_bytes


def wire_format(codec: RecipeLike, row_dim: int) -> WireFormat:
    """`codec` is "fbgemm-forward", "fbgemm-backward" or a recipe."""
    if not isinstance(row_dim, Integral) or isinstance(row_dim, bool) or not 1 <= row_dim <= MAX_ROW_DIM:
        raise ValueError(f"row_dim must be a whole number from 1 to {MAX_ROW_DIM}, got {row_dim!r}")
    return _laid_out(str(codec).strip().lower(), int(row_dim))


@lru_cache(maxsize=256)
def _laid_out(name: str, row_dim: int) -> WireFormat:
    if name in HFP8:
        return WireFormat(HFP8[name], row_dim, *_fields(row_dim, 4, 0, 4))
    if name.partition(":")[0] not in SCHEMES:
        raise unknown_name("codec", name, [*HFP8, *SCHEMES])
    recipe = get_recipe(re.sub(r"-tensor\b", "-row", name))  # each row is a tensor of its own
    scheme = recipe.scheme
    code_bytes = (row_dim + 1) // 2 if scheme.element.bits == 4 else row_dim
    scale_bytes = scheme.scales_shape((1, row_dim))[1] * (1 if scheme.scale_format else 4)
    return WireFormat(recipe, row_dim, *_fields(code_bytes, scale_bytes, 4 * scheme.two_level, 4))


def _fields(*sizes: int) -> list[slice]:
    fields, start = [], 0
    for size in sizes:
        fields.append(slice(start, start + size))
        start += -(-size // 4) * 4
    return fields
