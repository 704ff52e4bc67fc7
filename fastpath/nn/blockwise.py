"""A linear layer whose weight is stored in FP8, with a scale for each 128x128 tile."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastpath.nn.products import Recipes, rowwise_linear
from fastpath.operators import kernels
from fpsim.records.formats import LIBRARY_NAMES
from fpsim.records.training import blockwise_recipes, fp8_format

BLOCK_SIZE = 128
FNUZ_SIBLINGS = {torch.float8_e4m3fn: torch.float8_e4m3fnuz, torch.float8_e5m2: torch.float8_e5m2fnuz}


def native_fp8_dtype(device: Any = None) -> torch.dtype:
    """The E4M3 type that the GPU multiplies: fnuz on AMD's gfx942 (MI300). A CPU `device` means the current GPU."""
    if torch.version.hip and torch.cuda.is_available():
        gpu = device if device is not None and torch.device(device).type == "cuda" else None
        if torch.cuda.get_device_properties(gpu).gcnArchName.startswith("gfx94"):
            return torch.float8_e4m3fnuz
    return torch.float8_e4m3fn


class BlockwiseQuantLinear(nn.Module):
    """`weight` has the FP8 type `fp8_dtype`, and `scale` multiplies it. Inputs are quantized in 1x128 blocks.

    The weight is frozen. The input and the bias get gradients, so adapters around the layer can train.
    """

    weight: Tensor
    scale: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        block_size: int = BLOCK_SIZE,
        dtype: Any = None,
        *,
        device: Any = None,
    ) -> None:
        super().__init__()
        if block_size != BLOCK_SIZE:
            raise ValueError(f"block_size must be {BLOCK_SIZE}, which the FP8 recipes have; got {block_size!r}")
        self.in_features, self.out_features, self.block_size = in_features, out_features, BLOCK_SIZE
        fmt = fp8_format(native_fp8_dtype(device) if dtype is None else dtype)
        self.fp8_dtype = getattr(torch, LIBRARY_NAMES[fmt])
        self.input_recipe, self.recipe = map(str, blockwise_recipes(fmt))
        self._adopt(nn.Linear(in_features, out_features, bias, device, torch.float32))

    @classmethod
    def from_float(cls, linear: nn.Linear, dtype: Any = None) -> Self:
        """A quantized copy of `linear`, on its device."""
        dtype = native_fp8_dtype(linear.weight.device) if dtype is None else dtype
        layer = cls(linear.in_features, linear.out_features, dtype=dtype, device="meta")
        layer._adopt(linear)
        return layer.train(linear.training)

    def _adopt(self, linear: nn.Linear) -> None:
        codes, scale = kernels.quantize(linear.weight.detach(), self.recipe)
        self.register_buffer("weight", codes.view(self.fp8_dtype))
        self.register_buffer("scale", scale)
        bias = linear.bias
        self.register_parameter(
            "bias", None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)
        )

    def forward(self, input: Tensor) -> Tensor:
        stored = [self.weight.view(torch.uint8), self.scale]
        return rowwise_linear(input, stored, self.bias, Recipes(self.input_recipe, self.recipe))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, fp8_dtype={self.fp8_dtype}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.half()` and the like convert every float tensor, so the codes and scales pass as integers."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            if tensor is self.weight or tensor is self.scale:
                return fn(tensor.view(torch.uint8 if tensor is self.weight else torch.int32)).view(tensor.dtype)
            return fn(tensor)

        return super()._apply(keeping_dtype, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """torch would cast a weight of another dtype by value, and leave its scales as they were."""
        weight, scale, deepseek = (prefix + name for name in ("weight", "scale", "weight_scale_inv"))
        if deepseek in state_dict and scale not in state_dict:
            state_dict[scale] = state_dict.pop(deepseek)
        try:
            if (weight in state_dict) != (scale in state_dict):
                raise ValueError(f"it and {scale} must be loaded together")
            if weight in state_dict:
                state_dict[weight], state_dict[scale] = self._converted(state_dict[weight], state_dict[scale].float())
        except ValueError as error:
            errors = others[-1]
            errors.append(f"cannot load {weight}: {error}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *others)

    def _converted(self, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        if (weight.shape, scale.shape) != (self.weight.shape, self.scale.shape):
            raise ValueError(
                f"size mismatch: it is {list(weight.shape)} with {list(scale.shape)} scales, "
                f"and the layer's is {list(self.weight.shape)} with {list(self.scale.shape)}"
            )
        if FNUZ_SIBLINGS.get(weight.dtype) == self.fp8_dtype:
            weight, scale = _as_fnuz(weight), scale * 2
        elif weight.dtype != self.fp8_dtype:
            raise ValueError(
                f"it is {weight.dtype}, which {self.fp8_dtype} does not hold exactly. "
                "Build the layer with the checkpoint's FP8 type, or quantize a float layer with from_float"
            )
        if not scale.is_meta and not (scale.isfinite() & (scale >= 0)).all():
            raise ValueError(f"a scale is negative or not finite (as a scale for {self.fp8_dtype})")
        return weight, scale


def _as_fnuz(weight: Tensor) -> Tensor:
    """The same bytes, which are half the values there. Negative zero's byte is NaN in fnuz, and nothing else is."""
    codes = weight.view(torch.uint8)
    magnitudes = codes & 0x7F
    nonfinite = magnitudes > fp8_format(weight.dtype).max_code
    return codes.masked_fill(magnitudes == 0, 0).masked_fill_(nonfinite, 0x80).view(FNUZ_SIBLINGS[weight.dtype])
