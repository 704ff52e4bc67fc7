"""Checks on arguments, shared so that the simulator and the fastpath refuse the same things in the same words."""

from contextlib import suppress
from importlib.util import find_spec
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from fpsim.records.formats import LIBRARY_NAMES, OVERFLOWS, ROUND_TO_ODD, ROUNDINGS, Format
from fpsim.records.names import choose, dtype_name
from fpsim.records.recipes import Recipe

# What quantize takes and dequantize gives. Casts take float64 too.
WIDE_DTYPES: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
CAST_DTYPES: dict[str, np.dtype] = {"float64": np.dtype(np.float64), **WIDE_DTYPES}
RANDOM_DTYPES = ("uint8", "uint16", "uint32")


def is_torch(value: object) -> bool:
    return hasattr(value, "untyped_storage")


def to_numpy(value: Any) -> np.ndarray:
    """A NumPy array with the bits of a list, or of a NumPy, torch or other DLPack array on any device."""
    if is_torch(value):
        return _from_torch(value)
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if hasattr(value, "__array__"):
        with suppress(TypeError):  # which is how CuPy declines to copy from a GPU
            return np.asarray(value)
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        if find_spec("torch") is None:
            raise TypeError(f"NumPy cannot read this {type(value).__name__}, so it needs torch: {error}") from error
    import torch

    return _from_torch(torch.from_dlpack(value))  # which also knows GPUs, bfloat16 and FP8


def _from_torch(value: Any) -> np.ndarray:
    import torch

    tensor = value.detach().cpu().resolve_neg()
    name = dtype_name(tensor.dtype)
    narrow = name == "bfloat16" or name.startswith("float8")
    if narrow or name == "float4_e2m1fn_x2":
        tensor = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
    if type(tensor) is not torch.Tensor or not tensor.numel():
        array = tensor.numpy()  # only a subclass knows where its elements are
    elif not tensor.untyped_storage().nbytes():
        raise ValueError("the tensor's storage has been freed, as FSDP frees a parameter's outside its module's calls")
    else:
        array = np.from_dlpack(tensor)  # `tensor.numpy()` would forbid resizing the storage ever after
    return array.view(getattr(ml_dtypes, name)) if narrow else array


def to_torch(array: np.ndarray) -> Any:
    """A CPU tensor on the array's memory, with its strides."""
    import torch

    if array.dtype == WIDE_DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.type.__name__.startswith("float8"):
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def wide_dtype(dtype: object) -> np.dtype:
    """float32, float16 or bfloat16, from a name or a NumPy or torch dtype."""
    return WIDE_DTYPES[choose("output dtype", dtype_name(dtype), WIDE_DTYPES)]


def check_input_dtype(dtype: object, *, cast: bool) -> None:
    allowed = CAST_DTYPES if cast else WIDE_DTYPES
    if (name := dtype_name(dtype)) not in allowed:
        why = " (dialects are float32 arithmetic, so narrow it yourself)" if name == "float64" else ""
        raise TypeError(f"input dtype must be one of {', '.join(allowed)}, got {name}{why}")


def as_input(x: Any, *, cast: bool) -> np.ndarray:
    """`x` as a float array, with its strides. Python numbers are float64."""
    array = np.asarray(x, np.float64) if isinstance(x, int | float | list | tuple) else to_numpy(x)
    check_input_dtype(array.dtype, cast=cast)
    return array


def as_codes(codes: Any, fmt: Format, what: str = "codes") -> np.ndarray:
    """uint8 codes, from integers or from an array of the format's own dtype."""
    array = to_numpy(codes)
    if array.dtype.kind not in "iu":
        if array.dtype.name != LIBRARY_NAMES.get(fmt):
            raise TypeError(f"{what} must be uint8 {fmt} codes, got dtype {array.dtype}")
        array = array.view(np.uint8)
    if array.size and not (fmt.bits == 8 and array.dtype == np.uint8):
        for extreme in (array.max(), array.min()):
            if not 0 <= extreme < 1 << fmt.bits:
                raise ValueError(f"{what} out of range: {fmt} has codes 0 to {(1 << fmt.bits) - 1}, got {extreme}")
    return array.astype(np.uint8, copy=False)


def check_policy(rounding: str, overflow: str, random_bits: Any, shape: tuple[int, ...]) -> tuple[str, str]:
    """The canonical names of a cast's rounding and overflow policy, once its random bits are known to fit."""
    rounding = choose("rounding", rounding, (*ROUNDINGS, ROUND_TO_ODD))
    if hasattr(random_bits, "__dlpack__") and not is_torch(random_bits):
        random_bits = to_numpy(random_bits)
    if rounding != "stochastic":
        if random_bits is not None:
            raise ValueError(f"random_bits is for rounding='stochastic', not {rounding!r}")
    elif random_bits is None:
        raise ValueError("stochastic rounding needs random_bits: one unsigned integer per element")
    elif (name := dtype_name(getattr(random_bits, "dtype", type(random_bits)))) not in RANDOM_DTYPES:
        raise TypeError(f"random_bits must be an array of {', '.join(RANDOM_DTYPES)}, which sets its width; got {name}")
    elif tuple(random_bits.shape) != tuple(shape):
        raise ValueError(f"random_bits must have the input's shape {tuple(shape)}, got {tuple(random_bits.shape)}")
    return rounding, choose("overflow policy", overflow, OVERFLOWS)


def global_scale_shape(given: tuple[int, ...], recipe: Recipe, shape: tuple[int, ...]) -> tuple[int, ...]:
    """(), (experts,) or one for each row, for a global scale of shape `given` on a tensor of `shape`."""
    if not recipe.scheme.two_level:
        raise ValueError(f"{recipe.scheme} has no global scale; only nvfp4, nvfp4-2d and nvfp4-row take one")
    if recipe.scheme.global_per_row:
        if tuple(given) not in (rows := tuple(shape[:-1]), (*rows, 1)):
            raise ValueError(f"{recipe.scheme} has a global_scale for each row, of shape {rows}; got {tuple(given)}")
        return rows
    if len(shape) == 3 and tuple(given) == (shape[0],):
        return (shape[0],)
    if tuple(given) == () or (tuple(given) == (1,) and len(shape) != 3):
        return ()
    raise ValueError(
        f"global_scale must be a scalar, or one value per expert of a 3-D tensor; "
        f"got shape {tuple(given)} for a tensor of shape {tuple(shape)}"
    )


def as_global_scale(global_scale: Any, recipe: Recipe, shape: tuple[int, ...]) -> np.ndarray:
    """A float32 copy of a caller's global scale, checked on the host."""
    given = to_numpy(global_scale)
    if given.dtype.kind not in "iu" and given.dtype.name not in CAST_DTYPES:
        raise TypeError(f"global_scale must be a real number, got dtype {given.dtype}")
    with np.errstate(over="ignore"):
        scale = given.astype(np.float32).reshape(global_scale_shape(given.shape, recipe, shape))
    if not ((scale > 0) & (scale < np.inf)).all():
        raise ValueError(f"global_scale must be finite and positive in float32, got {given}")
    return scale


def check_scales_shape(given: tuple[int, ...], recipe: Recipe, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the scales of a tensor of `shape`, which a caller's must have. A lone scale may have any axes."""
    needed = recipe.scheme.scales_shape(shape)
    if tuple(given) != needed and not prod(given) == prod(needed) == 1:
        raise ValueError(
            f"{recipe.scheme} needs scales of shape {needed} for a tensor of shape {tuple(shape)}, got {tuple(given)}"
        )
    return needed


def as_scales(scales: Any, recipe: Recipe, shape: tuple[int, ...]) -> np.ndarray:
    """A copy of a caller's block scales as a `Quantized` holds them, checked on the host."""
    given, fmt = to_numpy(scales), recipe.scheme.scale_format
    given = given.reshape(check_scales_shape(given.shape, recipe, shape))
    if fmt is not None:
        codes = as_codes(given, fmt, "scales")
        if (codes > fmt.max_code).any():
            raise ValueError(f"scales must be finite and not negative, got the {fmt} code 0x{codes.max():02x}")
        return codes.copy()
    if given.dtype.name not in (*CAST_DTYPES, "float8_e8m0fnu") and not isinstance(scales, int | list | tuple):
        raise TypeError(f"the scales of {recipe.scheme} are floats, got dtype {given.dtype}")
    with np.errstate(over="ignore"):
        values = given.astype(np.float32, order="C")
    if (bad := ~((values > 0) & (values < np.inf))).any():
        raise ValueError(f"scales must be finite and positive in float32, got {given[bad].flat[0]}")
    return values
