"""The wrapper to write around a function that the suite cannot call."""

import inspect
from typing import Any

from fpsim.harness.sources.bare.binding import Binding

_ROLES = {"x", "codes", "scales", "global_scale", "a", "a_scales", "b", "b_scales", "alpha"}
_ROLES |= {"weight", "bias", "residual", "eps"}


def wrapper_for(module: Any, name: str, binding: Binding, parameters: str, result: str, flags: str) -> str:
    """`parameters` and `result` are those that the suite expects. Each `...` is for the user to fill in."""
    parameters += "".join(f", {role}" for role in ("global_scale", "alpha") if role in binding)
    offered = _ROLES.intersection(parameters.split(", "))
    roles = {parameter: role for role, parameter in binding.roles.items() if role in offered}
    arguments = [role for parameter, role in roles.items() if parameter.startswith("*")]
    for parameter in binding.parameters.values():
        if parameter.name in roles or parameter.name in binding.fixed or parameter.default is parameter.empty:
            value = roles.get(parameter.name) or _literal(binding.fixed.get(parameter.name, ...))
            by_place = parameter.kind is inspect.Parameter.POSITIONAL_ONLY
            arguments.append(value if by_place else f"{parameter.name}={value}")
    source = getattr(module, "__name__", "your_module").removeprefix("fpsim_backend_")
    lines = [
        "A wrapper can make the call. Fill in each ... and save it as wrapper.py:",
        f"    from {source} import {name.partition('.')[0]} as theirs",
        "",
        f"    def {_wrapper_name(result)}({parameters}):",
        f"        result = {'.'.join(['theirs', *name.split('.')[1:]])}({', '.join(arguments)})",
        f"        {result} = ...  # from result",
        f"        return {result}",
        f"Then run: fpsim check wrapper.py:{_wrapper_name(result)} {flags}".rstrip(),
    ]
    return "\n".join(lines)


def _wrapper_name(result: str) -> str:
    """The suite tells what a function does from its name."""
    return {"values": "dequantize", "out": "matmul"}.get(result, "quantize")


def _literal(value: Any) -> str:
    return repr(value) if isinstance(value, str | int | float | tuple | list | None) else "..."
