"""The operands of a layer's products: matrices quantized under their own amax, a calibrated one, or all ranks'.

An operand is the list of a packed tensor's parts, or a list of one float matrix if its recipe is FLOAT.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastpath.operators import kernels
from fpsim.records import get_recipe
from fpsim.records.training import FLOAT, PRETRAINING_ROWS, is_mixed

# The columns that carry an amax into a kernel. One would do, but a GPU's wide loads need rows of a multiple of 16.
AMAX_COLUMNS = 16

Groups = Sequence[str]  # the names of the process groups over which an axis is sharded


def quantized(
    x: Tensor, recipe: str, rows: Groups = (), columns: Groups = (), static_amax: Tensor | None = None
) -> list[Tensor]:
    """A matrix, or this rank's part of one whose `rows` and `columns` are sharded between blocks."""
    if recipe == FLOAT:
        return [x]
    scheme = get_recipe(recipe).scheme
    if static_amax is not None:
        amax = static_amax.to(x.device, torch.float32).reshape(()).clamp(max=torch.finfo(x.dtype).max).to(x.dtype)
        if scheme.two_level:
            return kernels.quantize(x, recipe, _global_scale(amax, recipe))
        return _under_amax(torch.where(x.isinf(), x, x.clamp(-amax, amax)), recipe, amax)
    if scheme.two_level:
        return kernels.quantize(x, recipe, _shared_global_scale(x, recipe, [*rows, *columns]))
    if scheme.per_tensor and (rows or columns):
        amax = torch.nn.functional.pad(_row_maxima(x).flatten(), (0, 1)).amax()
        return _under_amax(x, recipe, largest_of_ranks(amax, [*rows, *columns]).to(x.dtype))
    if scheme.block[1] is None and columns:
        return _under_amax(x, recipe, largest_of_ranks(_row_maxima(x), columns).to(x.dtype))
    return kernels.quantize(x, recipe)


def stochastic(x: Tensor, seed: Tensor, stream: int, groups: Groups) -> list[Tensor]:
    return kernels.quantize_stochastic(x, seed, stream, _shared_global_scale(x, PRETRAINING_ROWS.name, groups))


def values(operand: list[Tensor], recipe: str, columns: int, dtype: torch.dtype) -> Tensor:
    return operand[0].to(dtype) if recipe == FLOAT else kernels.dequantize(operand, recipe, columns, dtype)


def product(
    a: list[Tensor], a_recipe: str, b: list[Tensor], b_recipe: str, k: int, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """a @ b.T + bias."""
    if not is_mixed(None if a_recipe == FLOAT else get_recipe(a_recipe), get_recipe(b_recipe)):
        return kernels.scaled_mm(a, a_recipe, b, b_recipe, k, bias, dtype)
    left, right = values(a, a_recipe, k, dtype), values(b, b_recipe, k, dtype)
    with torch.autocast(left.device.type, enabled=False):
        return torch.nn.functional.linear(left, right, None if bias is None else bias.to(dtype))


def largest_of_ranks(value: Tensor, groups: Groups) -> Tensor:
    collectives = torch.ops._c10d_functional
    for group in groups:
        value = collectives.wait_tensor(collectives.all_reduce(value, "max", group))
    return value


def _shared_global_scale(x: Tensor, recipe: str, groups: Groups) -> Tensor | None:
    return _global_scale(largest_of_ranks(kernels.amax(x), groups).to(x.dtype), recipe) if groups else None


def _global_scale(amax: Tensor, recipe: str) -> Tensor:
    """Each dialect has its own rule, which its kernel applies here to a tensor of one element."""
    return kernels.quantize(amax.reshape(1, 1), recipe)[2]


def _row_maxima(x: Tensor) -> Tensor:
    """Infinity stands for NaN, which a maximum over ranks might drop."""
    largest = torch.nn.functional.pad(x.abs(), (0, 1)).amax(1, keepdim=True).float()
    return largest.nan_to_num(nan=torch.inf, posinf=torch.inf)


def _under_amax(x: Tensor, recipe: str, amax: Tensor) -> list[Tensor]:
    """FP8 under the tensor or row scales of `amax`, which joins each row for the kernel to find, and is cut off."""
    data, scales = kernels.quantize(torch.cat([x, amax.expand(x.shape[0], AMAX_COLUMNS)], 1), recipe)
    return [data[:, :-AMAX_COLUMNS].contiguous(), scales]
