"""What only the simulator has."""

from functools import lru_cache
from typing import Any

from fpsim.records import Format, FormatLike, Recipe, get_format
from fpsim.records.arguments import check_policy
from fpsim.records.formats import ROUND_TO_ODD
from fpsim.records.layouts import ROW_MAJOR, ScaleLayout
from fpsim.records.tensors import chosen_layout

_SIDES = (16, 32, 64, 128, 256, 512)
_LARGEST_TILE = 128 * 128  # which is as much as a GPU program's registers hold


def kernel_format(format: FormatLike) -> Format:
    fmt = get_format(format)
    if fmt.specials == "extended" or fmt.twos_complement or fmt.mantissa_bits > 6:
        raise NotImplementedError(f"the fastpath has no kernels for {fmt}; use fpsim")
    return fmt


def kernel_policy(rounding: str, overflow: str, random_bits: Any, shape: tuple[int, ...]) -> tuple[str, str]:
    rounding, overflow = check_policy(rounding, overflow, random_bits, shape)
    if rounding == ROUND_TO_ODD:
        raise NotImplementedError(f"the fastpath has no kernels for rounding={rounding!r}; use fpsim")
    return rounding, overflow


@lru_cache(maxsize=256)
def kernel_recipe(recipe: Recipe) -> Recipe:
    """The same record, if the kernels can walk its blocks."""
    scheme, (height, width) = recipe.scheme, recipe.scheme.block
    kernel_format(scheme.element)
    if scheme.global_per_row:
        raise NotImplementedError(f"the fastpath has no kernels for {scheme}, with its scale for each row; use fpsim")
    sides = [side for side in scheme.block if side != 1]
    if not sides or not set(sides) <= {*_SIDES, None} or (height or 1) * (width or 1) > _LARGEST_TILE:
        raise NotImplementedError(
            f"the fastpath's blocks have sides that are powers of two from {_SIDES[0]} to {_SIDES[-1]}, and at most "
            f"{_LARGEST_TILE} elements; use fpsim for {scheme}"
        )
    if scheme.element.bits == 4 and width not in _SIDES:
        raise NotImplementedError(
            f"the fastpath's FP4 blocks have a fixed width along the rows; use fpsim for {scheme}"
        )
    return recipe


def kernel_layout(recipe: Recipe, layout: str | ScaleLayout | None, swizzle: bool) -> ScaleLayout:
    """A kernel cannot raise on a value, so scales that must be powers of two need a dialect that makes them so."""
    if layout is None and not swizzle:  # the usual call, which is spared the look-up
        return ROW_MAJOR
    chosen = chosen_layout(recipe, layout, swizzle)
    if chosen.holds_exponents and recipe.scheme.scale_format is None and not recipe.facts.power_of_two:
        raise ValueError(f"UE8M0 holds powers of two, and the scales of {recipe} are not; use a *-ue8m0 dialect")
    return chosen
