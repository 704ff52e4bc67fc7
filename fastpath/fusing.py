"""What the fused quantizers of both devices share."""

from typing import Any

from fpsim.records import Recipe
from fpsim.records.names import dtype_name
from fpsim.records.producers import PRODUCERS as _PRODUCERS
from fpsim.records.producers import Producer

# As a backend. The kernels take any recipe that `quantize` takes.
PRODUCERS = list(_PRODUCERS)
FUSED_RECIPES = ["fp8-e4m3fn-1x128:plain"]
CHAIN = "none"


def output_shape(producer: Producer, x: Any, weight: Any, eps: Any, residual: Any) -> tuple[int, ...]:
    """That of y, once the operands are known to suit x."""
    shape = producer.output_shape(tuple(x.shape), weight=weight, eps=eps, residual=residual)
    if residual is not None and residual.dtype != x.dtype:
        raise TypeError(f"x is {dtype_name(x.dtype)}, so residual must be too; got {dtype_name(residual.dtype)}")
    return shape


def is_row_by_row(recipe: Recipe, global_scale: Any, scales: Any) -> bool:
    """Whether each row's codes follow from that row alone. If not, y goes through memory."""
    scheme = recipe.scheme
    if scheme.per_tensor:
        return scales is not None
    return scheme.block[0] == 1 and not recipe.facts.searches and (global_scale is not None or not scheme.two_level)
