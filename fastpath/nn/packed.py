"""A linear layer that holds a checkpoint's bytes."""

from typing import Any

import torch
from torch import Tensor, nn

from fastpath.nn.functional import checked_recipes
from fastpath.nn.products import rowwise_linear
from fpsim.records import Packed, RecipeLike


class PackedLinear(nn.Module):
    """Its weight is a frozen `Packed`. The input and the bias get gradients, so adapters around it can train.

    A static input scale is that of an `input_amax`, or is given as the recipe's `input_global_scale`.
    """

    def __init__(
        self,
        weight: Packed,
        bias: nn.Parameter | None = None,
        input_recipe: RecipeLike | None = None,
        *,
        input_amax: float | None = None,
        input_global_scale: float | None = None,
    ) -> None:
        super().__init__()
        if len(weight.shape) != 2 or weight.shape[1] * weight.recipe.scheme.element.bits % 8 or weight.swizzled:
            raise ValueError(f"the weight must be a matrix in whole bytes with row-major scales, got {weight.shape}")
        self.out_features, self.in_features = weight.shape
        self.recipes = checked_recipes(weight.recipe, input_recipe, None, False)
        self.input_recipe, self.recipe, _ = self.recipes
        self.register_parameter("bias", bias)
        self.register_buffer("codes", torch.as_tensor(weight.data))
        scales = {"scales": weight.scales, "global_scale": weight.global_scale}
        for name, value in (scales | {"input_amax": input_amax, "input_global_scale": input_global_scale}).items():
            tensor: Any = None if value is None else torch.as_tensor(value, device=self.codes.device)
            # `.half()` and the like convert every float tensor, so these are kept as integers.
            is_float = tensor is not None and tensor.is_floating_point()
            self.register_buffer(f"{name}_bits", tensor.float().view(torch.int32) if is_float else tensor)

    def stored(self, name: str) -> Tensor | None:
        """`scales`, `global_scale`, `input_amax` or `input_global_scale`."""
        bits = getattr(self, f"{name}_bits")
        return bits if bits is None or bits.dtype == torch.uint8 else bits.view(torch.float32)

    @property
    def weight(self) -> Tensor:
        """The codes, for models that look at a layer's weight to learn its device."""
        return self.codes

    def packed(self) -> Packed:
        shape = self.out_features, self.in_features
        return Packed(self.codes, self.stored("scales"), self.stored("global_scale"), self.recipe, shape)

    def forward(self, input: Tensor) -> Tensor:
        parts = [part for part in (self.codes, self.stored("scales"), self.stored("global_scale")) if part is not None]
        amax, global_scale = self.stored("input_amax"), self.stored("input_global_scale")
        return rowwise_linear(input, parts, self.bias, self.recipes, None, amax, input_global_scale=global_scale)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, recipe={self.recipe}, input_recipe={self.input_recipe}"
