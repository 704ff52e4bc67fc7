"""The scheme that the dtypes and shapes of a layer's tensors fit."""

from collections.abc import Sequence
from math import prod

from fpsim.checkpoints.flaws import Flaw, Unreadable
from fpsim.checkpoints.stored import Stored
from fpsim.records import Scheme, get_recipe
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED, ScaleLayout

FP8_DTYPES = {"F8_E4M3": "e4m3fn", "F8_E5M2": "e5m2", "F8_E4M3FNUZ": "e4m3fnuz", "F8_E5M2FNUZ": "e5m2fnuz"}
# In the order in which they are tried when the config's block does not fit, or there is no config.
_USUAL_BLOCKS = ("tensor", "row", "128x128", "1x128", "64x64", "32x32", "256x256")
_EXPONENTS = ("U8", "F8_E8M0")
_AS_MX = {"fp8-e4m3fnuz-1x32": "mxfp8-e4m3"}  # MX has no fnuz element


def may_be_codes(tensor: Stored) -> bool:
    return not tensor.is_float and tensor.dtype not in ("BOOL", "I64")


def is_alike(declared: str, scheme: Scheme) -> bool:
    """No config tells fnuz from fn, or one level of NVFP4 from two."""
    name = scheme.name.replace("e4m3fnuz", "e4m3fn").removesuffix("-1level")
    return declared.replace("fnuz", "fn") in (name, _AS_MX.get(scheme.name))


def scheme_of(
    name: str, element: str, shape: tuple[int, ...], scales: Stored, layout: ScaleLayout, declared: Sequence[str]
) -> Scheme:
    """The declared one if it fits, and otherwise a usual one. Raises Unreadable if none does."""
    possible = _possible(element, scales, declared)
    expected = [scheme for scheme in possible if any(is_alike(one, scheme) for one in declared)]
    seen = f"its scales are {scales}, for a weight of {list(shape)} in {element}"
    if not possible:
        raise Unreadable(Flaw("scale-dtype", name, seen))
    for schemes in (expected, possible):
        for scheme in schemes:
            if scheme.per_tensor and len(shape) == 3 and scales.size == shape[0]:
                return get_recipe(f"fp8-{element}-{shape[1]}x{shape[2]}").scheme  # one scale for each expert
            if _fits(scales, scheme, shape, layout):
                return scheme
        for scheme in schemes:
            transposed = scales.shape[-2:] == scheme.scales_shape(shape)[-2:][::-1]
            if _fits(scales, scheme, shape, SWIZZLED) and not transposed:
                raise Unreadable(Flaw("swizzled", name, f"{seen}, which is the shape of swizzled scales"))
    scheme = (expected or possible)[0]
    needed = list((layout if layout.holds(scheme) else ROW_MAJOR).shape(scheme.scales_shape(shape)))
    raise Unreadable(Flaw("shape", name, f"{seen}, where {scheme} needs {needed}"))


def _possible(element: str, scales: Stored, declared: Sequence[str]) -> list[Scheme]:
    """By the dtypes alone."""
    if element == "e2m1":
        by_dtype = {"F8_E4M3": ["nvfp4"], "F8_E8M0": ["mxfp4"], "U8": ["mxfp4", "nvfp4"]}
        names = by_dtype.get(scales.dtype, [])
        names = [name for name in names if name in declared] or names  # bytes of another width are no other scheme
    elif scales.is_float or scales.dtype in _EXPONENTS:
        blocks = [one.rpartition("-")[2] for one in declared if one.startswith("fp8-")]
        names = [f"fp8-{element}-{block}" for block in (*blocks, *_USUAL_BLOCKS)]
        if scales.dtype in _EXPONENTS and element in ("e4m3fn", "e5m2"):
            names.insert(0, f"mxfp8-{element.removesuffix('fn')}")
        elif scales.dtype in _EXPONENTS:
            names.append(f"fp8-{element}-1x32")
        elif any(one.startswith("mxfp8") for one in declared):
            names = [] if scales.shape[-1:] not in ((), (1,)) and scales.is_float else names
    else:
        names = []
    return [get_recipe(name).scheme for name in dict.fromkeys(names)]


def _fits(scales: Stored, scheme: Scheme, shape: tuple[int, ...], layout: ScaleLayout) -> bool:
    """Exporters add and drop axes of length one, and give swizzled scales any shape."""
    needed = scheme.scales_shape(shape)
    if layout != ROW_MAJOR:
        return layout.holds(scheme) and scales.size == prod(layout.shape(needed))
    if scheme.per_tensor and len(shape) == 3:
        return False
    if len(scales.shape) == len(needed):
        return scales.shape == needed
    return [size for size in scales.shape if size != 1] == [size for size in needed if size != 1]
