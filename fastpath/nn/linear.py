"""A linear layer for quantization-aware training, and the conversion of a model to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastpath.nn.functional import quantized_linear
from fpsim.records import RecipeLike
from fpsim.records.training import linear_recipes


class QuantizedLinear(nn.Linear):
    """An `nn.Linear` that quantizes its input and weight at every call. Its parameters stay wide.

    `input_recipe` is for inputs in other blocks or another format than the weight's. `pretraining` selects NVIDIA's
    NVFP4 pretraining recipe; like dropout, it draws from torch's generator.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        recipe: RecipeLike = "nvfp4",
        *,
        input_recipe: RecipeLike | None = None,
        pretraining: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._configure(recipe, input_recipe, pretraining)

    def _configure(self, recipe: RecipeLike, input_recipe: RecipeLike | None, pretraining: bool) -> None:
        self.input_recipe, self.recipe = map(str, linear_recipes(recipe, input_recipe, pretraining))
        self.pretraining = bool(pretraining)

    def forward(self, input: Tensor) -> Tensor:
        # Checkpointing may run a training pass without gradients first, and both passes must draw alike.
        if self.pretraining and (self.training or torch.is_grad_enabled()):
            seed = torch.randint(2**62, (), device=input.device)
            return quantized_linear(input, self.weight, self.bias, self.recipe, seed=seed)
        return quantized_linear(input, self.weight, self.bias, self.recipe, input_recipe=self.input_recipe)

    def extra_repr(self) -> str:
        options = f"recipe={self.recipe}, input_recipe={self.input_recipe}, pretraining={self.pretraining}"
        return f"{super().extra_repr()}, {options}"


def convert(
    model: nn.Module,
    recipe: RecipeLike = "nvfp4",
    *,
    input_recipe: RecipeLike | None = None,
    pretraining: bool = False,
    select: Callable[[str, nn.Linear], bool] | None = None,
) -> nn.Module:
    """Makes each `nn.Linear` of `model` a `QuantizedLinear`, in place, and returns `model`.

    Parameters and hooks are kept, so ties and optimizers hold. `select(name, layer)` picks among the layers. Subclasses
    are left alone: they compute something else, or their owner never calls them, as in `nn.MultiheadAttention`.
    """
    linear_recipes(recipe, input_recipe, pretraining)  # a bad recipe must leave the model as it was
    plain = [(name, layer) for name, layer in model.named_modules() if type(layer) in (nn.Linear, QuantizedLinear)]
    for layer in [layer for name, layer in plain if select is None or select(name, layer)]:
        layer.__class__ = QuantizedLinear
        layer._configure(recipe, input_recipe, pretraining)
    # At inference torch's encoders would hand the wide weights to a fused kernel, and never call the layers.
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and _holds_quantized(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and _holds_quantized(module):
            module.use_nested_tensor = False
    return model


def _holds_quantized(module: nn.Module) -> bool:
    return any(isinstance(part, QuantizedLinear) for part in module.modules())
