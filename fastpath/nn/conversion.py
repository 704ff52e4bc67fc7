"""Turning a model's float layers into quantized ones, and saying which stay in float."""

import sys
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fastpath.nn.functional import checked_recipes
from fastpath.nn.linear import QuantizedLinear, Quantizing
from fastpath.nn.packed import PackedLinear
from fpsim.records import RecipeLike

# These hold matrices, and multiply by none of them.
_NO_PRODUCT = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


class LeftInFloatWarning(UserWarning):
    """`convert` could not quantize weights that it was asked to."""


def convert(
    model: nn.Module,
    recipe: RecipeLike = "nvfp4",
    *,
    input_recipe: RecipeLike | None = None,
    grad_recipe: RecipeLike | None = None,
    pretraining: bool = False,
    select: Callable[[str, Any], bool] | None = None,
) -> nn.Module:
    """Quantizes each `nn.Linear` and transformers `Conv1D` of `model`, in place, and returns `model`.

    Parameters and hooks are kept, so ties and optimizers hold. `select(name, layer)` picks among the modules that hold
    weight matrices. One that it picks and that cannot be converted is named in a `LeftInFloatWarning`.
    """
    checked_recipes(recipe, input_recipe, grad_recipe, pretraining)  # a bad recipe must leave the model as it was
    chosen, left = [], {}
    for name, layer in weighted_modules(model):
        reason = obstacle(layer)
        try:
            wanted = select is None or select(name, layer)
        except AttributeError as error:
            if isinstance(layer, nn.Linear):
                raise
            wanted, reason = True, reason or f"select is written for nn.Linear: {error}"
        if wanted and reason:
            left[name or "the model itself"] = reason
        elif wanted:
            chosen.append(layer)
    for layer in chosen:
        _change_class(layer)
        layer.configure(recipe, input_recipe, grad_recipe, pretraining)
    avoid_fused_encoders(model)
    if left or not chosen:
        warnings.warn(_complaint(left, len(chosen)), LeftInFloatWarning, stacklevel=2)
    return model


def weighted_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The modules that may multiply by a weight matrix of their own, by name."""
    inner: set[nn.Module] = set()
    for name, module in model.named_modules():
        if parametrize.is_parametrized(module):
            inner.update(module.parametrizations.modules())
        if module in inner or isinstance(module, _NO_PRODUCT):
            continue
        if isinstance(module, nn.Linear) or _quantized_class(type(module)) or matrices(module):
            yield name, module


def matrices(module: nn.Module) -> list[nn.Parameter]:
    """Its own parameters with two or more long axes, those behind a parametrization included."""
    held = list(module.parameters(recurse=False))
    if parametrize.is_parametrized(module):
        held += module.parametrizations.parameters()
    return [p for p in held if not nn.parameter.is_lazy(p) and sum(size > 1 for size in p.shape) > 1]


def obstacle(layer: nn.Module) -> str | None:
    """Why `convert` must leave this module in float, if it must."""
    kind = type(layer).__name__
    if isinstance(layer, nn.MultiheadAttention | nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention reads its weights without calling a layer"
    if _quantized_class(type(layer)) is None:
        if isinstance(layer, nn.Linear):
            return f"{kind} is a subclass of nn.Linear, and may compute something else"
        held = [name for name, p in layer.named_parameters() if any(p is matrix for matrix in matrices(layer))]
        return f"{kind} is not a linear layer, and holds {' and '.join(held)} itself"
    forward = vars(layer).get(_forward_attribute(layer))
    if forward is not None and getattr(forward, "__func__", None) is not type(layer).forward:
        return "the layer's forward has been replaced"
    return None


def _forward_attribute(layer: nn.Module) -> str:
    """accelerate wraps a layer's forward, and keeps the original here, bound as it was."""
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


def _change_class(layer: nn.Module) -> None:
    layer.__class__ = _quantized_class(type(layer))  # type: ignore[assignment]
    if (attribute := _forward_attribute(layer)) in vars(layer):
        setattr(layer, attribute, MethodType(type(layer).forward, layer))


def _quantized_class(kind: type) -> type | None:
    if issubclass(kind, Quantizing):
        return kind
    if kind is nn.Linear:
        return QuantizedLinear
    if kind is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None):
        from fastpath.nn.conv1d import QuantizedConv1D

        return QuantizedConv1D
    # FSDP and parametrizations make a class at run time around the layer's, and later look for that among its bases.
    *wrappers, wrapped = kind.__bases__
    made_by_torch = kind.__module__.startswith(("torch.nn.utils.parametrize", "torch.distributed.fsdp"))
    if made_by_torch and (inner := _quantized_class(wrapped)):
        return type(kind.__name__.replace(wrapped.__name__, inner.__name__), (*wrappers, inner), dict(vars(kind)))
    return None


def avoid_fused_encoders(model: nn.Module) -> None:
    """At inference torch's encoders would hand the wide weights to a fused kernel, and never call the layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and _holds_quantized(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and _holds_quantized(module):
            module.use_nested_tensor = False


def _holds_quantized(module: nn.Module) -> bool:
    return any(isinstance(part, Quantizing | PackedLinear) for part in module.modules())


def _complaint(left: dict[str, str], converted: int) -> str:
    if not left:
        return "convert found no layer to quantize, so the model is as it was"
    lines = [f"convert quantized {converted} of {converted + len(left)} modules, and left these in float:"]
    for reason in dict.fromkeys(left.values()):
        lines.append(f"  {', '.join(name for name in left if left[name] == reason)}: {reason}")
    return "\n".join([*lines, "Leave them out with select= to accept that."])
