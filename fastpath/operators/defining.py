"""How a function becomes an operator, and how an operator gets its derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

FUNCTIONS: dict[str, Any] = {}  # the `autograd.Function` of each differentiable operator, by its name


def operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`fake` gives the results' shapes and dtypes. `torch.library.custom_op` would spend seconds importing dynamo."""

    def register(function: Callable[..., Any]) -> Any:
        name = f"fastpath::{function.__name__}"
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(name, schema, tags=torch.Tag.pt2_compliant_tag)
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        registered = getattr(torch.ops.fastpath, function.__name__).default
        torch.library.register_vmap(name, partial(_sample_by_sample, registered))
        return registered

    return register


def _sample_by_sample(registered: Any, info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """Under `vmap` each sample must get its own tensor-wide scale, so the samples cannot share a call."""

    def sample(value: Any, axis: Any, index: int) -> Any:
        if isinstance(axis, list):
            return [sample(*pair, index) for pair in zip(value, axis, strict=True)]
        return value if axis is None else value.select(axis, index)

    results = [registered(*sample(arguments, list(axes), index)) for index in range(info.batch_size)]
    return tree_map(lambda *parts: torch.stack(parts), *results), tree_map(lambda _: 0, results[0])


def differentiable(registered: Any, rules: Any) -> Callable[..., Tensor]:
    """A caller for an operator, under the `setup_context`, `backward` and `jvp` of `rules`.

    An exported graph keeps only gradients that are registered on its operators, while `torch.func` and forward mode
    take only an `autograd.Function`. So the one set of rules serves as both. `backward` gives the gradients of the
    leading arguments, and the rest have none. No argument may be a list.
    """

    def operator_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        leading = rules.backward(ctx, gradient)
        return *leading, *[None] * (len(ctx.needs_input_grad) - len(leading))

    torch.library.register_autograd(registered, operator_backward, setup_context=rules.setup_context)

    class Function(torch.autograd.Function):
        generate_vmap_rule = True
        setup_context, backward, jvp = map(staticmethod, (rules.setup_context, operator_backward, rules.jvp))

        @staticmethod
        def forward(*arguments: Any) -> Tensor:
            return registered(*arguments)

    name = registered.name()
    FUNCTIONS[name] = Function

    def call(*arguments: Any) -> Tensor:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            return Function.apply(*arguments)
        if not torch._C._are_functorch_transforms_active():
            return registered(*arguments)
        from fastpath.operators.opaque import apply_function

        return apply_function(name, *arguments)

    return call


def detached(tensor: Any) -> Any:
    """Operators without derivatives take detached tensors."""
    return None if tensor is None else tensor.detach()


def refuse_second_derivatives(what: str) -> None:
    """Autograd raises by itself at a `once_differentiable` step, but `torch.func` would take it for a constant."""
    if torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active():
        return
    transforms = [interpreter.key().name for interpreter in torch._C._functorch.get_interpreter_stack()]
    if transforms.count("Grad") + transforms.count("Jvp") > 1:
        raise NotImplementedError(f"{what} has no second derivative")
