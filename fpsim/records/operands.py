"""Checks on the arguments of `scaled_mm`. They read shapes and dtypes only, so a GPU is never waited for."""

from dataclasses import dataclass
from math import prod
from numbers import Integral
from typing import Any

import ml_dtypes
import numpy as np

from fpsim.records.arguments import CAST_DTYPES, WIDE_DTYPES, global_scale_shape, is_torch, to_numpy
from fpsim.records.formats import E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, LIBRARY_NAMES, Format
from fpsim.records.names import choose, dtype_name
from fpsim.records.recipes import Scheme
from fpsim.records.tensors import Packed, Quantized, packed_shapes
from fpsim.records.units import Unit, UnitLacks, UnitLike, get_unit

Operand = Quantized | Packed

FP8_OUTPUTS = {LIBRARY_NAMES[fmt]: fmt for fmt in (E4M3FN, E5M2, E4M3FNUZ, E5M2FNUZ)}
_OUTPUT_NAMES = {name: name for name in (*WIDE_DTYPES, *FP8_OUTPUTS)} | {f.name: n for n, f in FP8_OUTPUTS.items()}


@dataclass(frozen=True, eq=False)
class Product:
    """A checked call of `scaled_mm`: [m, k] times [n, k] gives [m, n]."""

    m: int
    n: int
    k: int
    block: int | None  # elements of K that share a scale of a; None for tensor and row scales
    bias: Any  # None, or an array or tensor of shape (n,) in float32, float16 or bfloat16
    out_scale: Any  # None, a float32 array of shape (), or a one-element tensor on a GPU
    out_dtype: np.dtype  # torch has a dtype of the same name
    unit: Unit | None  # None: "exact", or the device's own accumulation
    fast_accum: bool
    split_k: int

    @property
    def out_format(self) -> Format | None:
        """The format of an FP8 output, which saturates."""
        return FP8_OUTPUTS.get(self.out_dtype.name)


def check_product(
    a: Operand,
    b: Operand,
    *,
    bias: Any = None,
    out_dtype: Any = "float32",
    out_scale: Any = None,
    unit: UnitLike | None = None,
    fast_accum: bool = False,
    split_k: int = 1,
) -> Product:
    """Raise TypeError or ValueError, naming the cause, unless these arguments make a product."""
    for name, operand in (("a", a), ("b", b)):
        if len(shape := check_operand(operand, name)) != 2:
            raise ValueError(f"{name} must be a matrix, got shape {shape}")
    (m, k), (n, b_k) = a.shape, b.shape
    if k != b_k:
        raise ValueError(f"a is [M, K] and b is [N, K], but their K differ: a has shape {a.shape}, b has {b.shape}")
    model, block = check_pairing(a, b, unit), a.recipe.scheme.block[1]
    if not isinstance(split_k, Integral) or split_k < 1:
        raise ValueError(f"split_k must be a positive integer, got {split_k!r}")
    bias, out_scale = _check_bias(bias, n), _check_out_scale(out_scale)
    return Product(m, n, k, block, bias, out_scale, output_dtype(out_dtype), model, bool(fast_accum), int(split_k))


def multiplies(left: Scheme, right: Scheme) -> bool:
    """Widths differ in kernels that mix formats, as FP8 1x128 by FP4 1x32. Within one format that is a mistake."""
    return left.block[1] == right.block[1] or left.element != right.element


def scaled_alike(left: Scheme, right: Scheme) -> bool:
    """Whether the scales have one format and one width, as a matrix unit needs."""
    return (left.block[1], left.scale_format) == (right.block[1], right.scale_format)


def check_pairing(a: Operand, b: Operand, unit: UnitLike | None) -> Unit | None:
    """The unit's record, once the operands are known to multiply each other on it."""
    left, right = a.recipe.scheme, b.recipe.scheme
    if not multiplies(left, right):
        widths = [scheme.block[1] or "all" for scheme in (left, right)]
        raise ValueError(
            f"blocks differ: a scale of {left} covers {widths[0]} of K, and one of {right} {widths[1]}; "
            "only operands of two element formats may differ so"
        )
    if model := None if unit is None else get_unit(unit):
        if not scaled_alike(left, right):
            raise UnitLacks(f"unit {model} lacks two kinds of scales in one product; {left} by {right} runs on exact")
        model.require((left.element, right.element), left.scale_format, left.block[1])
    return model


def unpacked(operand: Operand) -> Quantized:
    """On the host, with its values checked."""
    return (operand.unpack() if isinstance(operand, Packed) else operand).checked()


def output_dtype(dtype: Any) -> np.dtype:
    """float32, float16, bfloat16 or one of the four FP8 types, from a name, a Format or a NumPy or torch dtype."""
    name = output_name(dtype)
    return WIDE_DTYPES[name] if name in WIDE_DTYPES else np.dtype(getattr(ml_dtypes, name))


def output_name(dtype: Any) -> str:
    """What NumPy and torch both call `output_dtype(dtype)`."""
    return _OUTPUT_NAMES[choose("output dtype", dtype_name(dtype), _OUTPUT_NAMES)]


def _array(value: Any) -> Any:
    return value if is_torch(value) else to_numpy(value)


def check_operand(operand: Operand, name: str) -> tuple[int, ...]:
    """Its shape. Scales in a layout other than row-major or swizzled are checked as they are unpacked."""
    if not isinstance(operand, Operand):
        raise TypeError(f"{name} must be a Quantized or a Packed, as quantize returns; got {type(operand).__name__}")
    scheme, shape = operand.recipe.scheme, operand.shape
    if len(shape) < 2:
        raise ValueError(f"{name} must be a matrix, got shape {shape}")
    packed = isinstance(operand, Packed)
    swizzled, other_layout = getattr(operand, "swizzled", False), getattr(operand, "other_layout", None)
    data_shape, scales_shape = packed_shapes(operand.recipe, shape, swizzled)
    data, scales = _array(operand.data if isinstance(operand, Packed) else operand.codes), _array(operand.scales)
    if packed and tuple(data.shape) != data_shape:
        raise ValueError(f"{name}: a {scheme} tensor of shape {shape} packs to {data_shape}, got {tuple(data.shape)}")
    fits = prod(scales.shape) == prod(scales_shape) if swizzled else tuple(scales.shape) == scales_shape
    if not fits and other_layout is None:
        raise ValueError(
            f"{name}: a {scheme} tensor of shape {shape} needs {'swizzled ' * swizzled}scales of shape {scales_shape}, "
            f"got {tuple(scales.shape)}"
        )
    _check_storage(data, scheme.element, f"{name}'s elements", packed)
    if other_layout is None:
        _check_storage(scales, scheme.scale_format, f"{name}'s scales", packed)
    if operand.global_scale is not None:
        global_scale_shape(tuple(_array(operand.global_scale).shape), operand.recipe, shape)
    elif scheme.two_level:
        raise ValueError(f"{name}: {scheme} needs a global scale; without one the scheme is nvfp4-1level")
    return shape


def _check_storage(array: Any, fmt: Format | None, what: str, packed: bool) -> None:
    stored = dtype_name(array.dtype)
    if fmt is None:
        if stored != "float32":
            raise TypeError(f"{what} must be float32, got {stored}")
    elif stored not in ("uint8", LIBRARY_NAMES.get(fmt, "uint8") + "_x2" * (packed and fmt.bits == 4)) and (
        packed or not stored.startswith(("int", "uint"))
    ):
        raise TypeError(f"{what} must be uint8 {fmt} codes, got dtype {stored}")


def _check_bias(bias: Any, n: int) -> Any:
    if bias is None:
        return None
    bias = np.asarray(bias, np.float32) if isinstance(bias, list | tuple) else _array(bias)
    if tuple(bias.shape) != (n,):
        raise ValueError(f"bias must have one value per row of b, shape ({n},); got {tuple(bias.shape)}")
    if (name := dtype_name(bias.dtype)) not in WIDE_DTYPES:
        raise TypeError(f"bias dtype must be one of {', '.join(WIDE_DTYPES)}, got {name}")
    return bias


def _check_out_scale(out_scale: Any) -> Any:
    if out_scale is None:
        return None
    given = _array(out_scale)
    if (name := dtype_name(given.dtype)) not in CAST_DTYPES and not name.startswith(("int", "uint")):
        raise TypeError(f"out_scale must be a real number, got dtype {name}")
    if prod(given.shape) != 1:
        raise ValueError(f"out_scale must be one number, got shape {tuple(given.shape)}")
    if is_torch(given) and given.device.type != "cpu":
        return given
    with np.errstate(over="ignore"):
        scale = to_numpy(given).astype(np.float32).reshape(())
    if not 0 < scale < np.inf:
        raise ValueError(f"out_scale must be finite and positive in float32, got {out_scale}")
    return scale
