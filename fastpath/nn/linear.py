"""A linear layer for quantization-aware training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastpath.nn.functional import checked_recipes, quantized_linear
from fastpath.operators import kernels
from fastpath.operators.tracing import is_distributed
from fpsim.records import RecipeLike, get_recipe
from fpsim.records.training import FLOAT, has_tensor_scale


class Quantizing(nn.Module):
    """Goes before a float layer among a class's bases, and quantizes its product. Its parameters stay wide."""

    recipe: str
    input_recipe: str
    grad_recipe: str | None = None
    pretraining: bool
    input_amax: Tensor | None  # a buffer, which `calibrate` sets
    enabled = True
    fused: tuple["Quantizing", ...] = ()  # the layers, this one among them, that `share_scales` gave one global scale
    # While the layer is not enabled, `observer(layer, input, output)` gives its output.
    observer: Callable[[Any, Tensor, Tensor], Tensor] | None = None

    def configure(
        self, recipe: RecipeLike, input_recipe: RecipeLike | None, grad_recipe: RecipeLike | None, pretraining: bool
    ) -> None:
        """Sets the recipes and switches the layer on. A calibration is kept if the new recipes can use it."""
        self.input_recipe, self.recipe, gradient = checked_recipes(recipe, input_recipe, grad_recipe, pretraining)
        self.grad_recipe = None if pretraining else gradient
        self.pretraining, self.enabled = bool(pretraining), True
        if self.pretraining or not get_recipe(self.recipe).scheme.two_level:
            self.fused = ()
        self.register_buffer("input_amax", getattr(self, "input_amax", None) if self.takes_calibration else None)

    @property
    def matrix(self) -> Tensor:
        """The weight as [out_features, in_features]."""
        return self.weight

    @property
    def takes_calibration(self) -> bool:
        return not self.pretraining and self.input_recipe != FLOAT and has_tensor_scale(get_recipe(self.input_recipe))

    def forward(self, input: Tensor) -> Tensor:
        if not self.enabled:
            output = super().forward(input)
            return output if self.observer is None else self.observer(self, input, output)
        # Checkpointing may run a training pass without gradients first, and both passes must draw alike.
        draws = self.pretraining and (self.training or torch.is_grad_enabled())
        seed = torch.randint(2**62, (), device=input.device) if draws else None
        return self.product(input, self.matrix, self.bias, seed)

    def product(self, x: Tensor, matrix: Tensor, bias: Tensor | None, seed: int | Tensor | None) -> Tensor:
        """`quantized_linear` under this layer's settings. Only pretraining uses the `seed`, for its backward pass."""
        if self.pretraining and seed is not None:
            return quantized_linear(x, matrix, bias, self.recipe, seed=seed)
        options: dict[str, Any] = {"input_recipe": self.input_recipe, "grad_recipe": self.grad_recipe}
        if self.fused:
            options["weight_amax"] = torch.stack([_largest(layer.matrix.detach()) for layer in self.fused]).amax()
        return quantized_linear(x, matrix, bias, self.recipe, input_amax=self.input_amax, **options)

    def settings(self) -> str:
        shown = [f"recipe={self.recipe}", f"input_recipe={self.input_recipe}", f"pretraining={self.pretraining}"]
        if self.grad_recipe is not None:
            shown.append(f"grad_recipe={self.grad_recipe}")
        if self.input_amax is not None:
            shown.append("calibrated")
        if self.fused:
            shown.append("shared scale")
        return ", ".join(shown if self.enabled else [*shown, "enabled=False"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers.setdefault("input_amax", None)  # which a layer pickled by an earlier version lacks

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """A layer that has not been calibrated has no buffer to load a calibration into."""
        amax = state_dict.get(prefix + "input_amax")
        if amax is not None and self.takes_calibration:
            if not amax.is_meta and not (amax.numel() == 1 and 0 < amax < torch.inf):
                errors = others[-1]
                errors.append(f"cannot load {prefix}input_amax: it must be one finite, positive number, got {amax}")
                return
            if self.input_amax is None:
                device = next(self.parameters()).device
                self.input_amax = amax.float().reshape(()).to(amax.device if device.type == "meta" else device).clone()
        super()._load_from_state_dict(state_dict, prefix, *others)


def _largest(matrix: Any) -> Tensor:
    if is_distributed(matrix):
        return matrix.abs().nan_to_num(0, 0).amax().full_tensor().float()
    return kernels.amax(matrix)


class QuantizedLinear(Quantizing, nn.Linear):
    """An `nn.Linear` that quantizes its input and weight at every call.

    `input_recipe` is for inputs in another recipe than the weight's, or in "float". `grad_recipe` quantizes the
    backward products. `pretraining` selects NVIDIA's NVFP4 recipe; like dropout, it draws from torch's generator.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        recipe: RecipeLike = "nvfp4",
        *,
        input_recipe: RecipeLike | None = None,
        grad_recipe: RecipeLike | None = None,
        pretraining: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.configure(recipe, input_recipe, grad_recipe, pretraining)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.settings()}"


def quantizing_layers(model: nn.Module) -> dict[str, Any]:
    """By name. It is an error to find none, since the caller is about to do nothing."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Quantizing)}
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no quantized layer; call fastpath.nn.convert on it first")
    return layers
