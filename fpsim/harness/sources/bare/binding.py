"""Which parameter of a function plays which role, by its name or else by its place."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_args

from fpsim.harness.core.errors import BackendError
from fpsim.records.names import unknown_name

Parameter = inspect.Parameter
# `--arg src=@x` says which role a parameter has.
ROLE_MARK = "@"

# Patterns for whole names, in snake case.
INPUT = (
    r"(x|a|w|input|inp|src|source|tensor|weight|activation|act|hidden_states?|data|values?)s?(_(in|tensor|hp|b?f\w+))?"
)
OUTPUT = r"(\w+_)?(out|output|dst|result)(_(q|codes|data|tensor|buffer|fp[468]))?"
CODES = r"(\w+_)?(codes?|q|q[xw]|[xwy]q|qdata|qweight|quant|quantized|packed|fp[468]|e2m1)"
SCALES = r"(\w+_)?(scales?|descale|sfs?|s|[xwy]s|exponents?|u?e8m0)(_\w+)?"
GLOBAL_SCALE = r"\w*global(?!_amax)\w*|g|gs(_\w+)?|alpha|\w*tensor_scale|\w+(scale_?|_s)2"
AMAX = r"(\w+_)?(amax|absmax|abs_max|max_abs)(_\w+)?"
BLOCK = r"(\w+_)?(block|group|vec|tile)_?(sizes?|shape)|block|group|gran_k"
OUTPUT_DTYPE = r"((out|output|target|dst|result|orig)_)?d?type"
CODES_DTYPE = r"(\w+_)?(quant|fp8|q|elem|data)_d?type"
ELEMENT_DTYPE = f"{OUTPUT_DTYPE}|{CODES_DTYPE}"


class Unbound(BackendError):
    """The suite cannot call the function, or cannot read its result. A wrapper would mend that."""


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")


def is_named(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, snake_case(name)))


def _parameters_of(function: Callable[..., Any]) -> list[Parameter] | None:
    """None for a compiled function that has no signature."""
    function = getattr(function, "_opoverload", function)  # made by torch.library.custom_op or triton_op
    if schema := getattr(getattr(function, "default", function), "_schema", None):  # one of torch.ops
        return [
            Parameter(
                argument.name,
                Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else Parameter.empty,
                annotation=str(argument.type),
            )
            for argument in schema.arguments
        ]
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


class Binding:
    """`fixed` are the user's arguments. An adapter gives each other parameter a role, and then calls `complete`."""

    def __init__(self, function: Callable[..., Any], fixed: Mapping[str, Any]) -> None:
        found = _parameters_of(function)
        kinds = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD} if found is None else {one.kind for one in found}
        variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        self.parameters = {one.name: one for one in found or () if one.kind not in variadic}
        self.takes_more = Parameter.VAR_POSITIONAL in kinds
        if Parameter.VAR_KEYWORD not in kinds and (unknown := sorted(fixed.keys() - self.parameters.keys())):
            raise BackendError(f"in --arg: {unknown_name('parameter', unknown[0], self.parameters)}")
        marked = {name for name, value in fixed.items() if isinstance(value, str) and value.startswith(ROLE_MARK)}
        self.pinned = {fixed[name].removeprefix(ROLE_MARK): name for name in marked}
        preset = function.keywords if isinstance(function, partial) else {}
        self.fixed = {name: value for name, value in {**preset, **fixed}.items() if name not in marked}
        self._kept: tuple[dict[str, str], set[str]] = self.pinned, set()
        self.reset()

    def reset(self) -> None:
        self.roles, self._asked = dict(self._kept[0]), set(self._kept[1])

    def keep_roles(self) -> None:
        """Those that are given so far outlast `reset`."""
        self._kept = dict(self.roles), set(self._asked)

    def __contains__(self, role: str) -> bool:
        return role in self.roles

    def free(self, *, required: bool = False) -> list[str]:
        """The parameters with no role and no value yet, the required ones first."""
        names = [name for name in self.parameters if name not in self.fixed and name not in self.roles.values()]
        return sorted((name for name in names if not (required and self._has_default(name))), key=self._has_default)

    def is_optional(self, role: str) -> bool:
        return self._has_default(self.roles[role])

    def annotation(self, role: str) -> str:
        parameter = self.parameters.get(self.roles[role])
        return "" if parameter is None or parameter.annotation is Parameter.empty else str(parameter.annotation)

    def named_tuple(self, role: str) -> type | None:
        """The one that the parameter's annotation names, such as vLLM's GroupShape."""
        annotation = getattr(self.parameters.get(self.roles[role]), "annotation", None)
        return next((kind for kind in (annotation, *get_args(annotation)) if hasattr(kind, "_fields")), None)

    def _has_default(self, name: str) -> bool:
        return name in self.parameters and self.parameters[name].default is not Parameter.empty

    def _is_switch(self, name: str) -> bool:
        parameter = self.parameters[name]
        plain = getattr(parameter.annotation, "__name__", parameter.annotation) in ("bool", "str", "int")
        return plain or isinstance(parameter.default, bool | str) or is_named(name, r"(is|use)_\w+|\w+_(d?type|fmt)")

    def by_name(self, role: str, pattern: str, *, required: bool = False, array: bool = True) -> bool:
        """Whether the role has a parameter now. With `required`, one that has a default is left at it."""
        self._asked.add(role)
        names = (n for n in self.free(required=required) if is_named(n, pattern) and not (array and self._is_switch(n)))
        if role not in self and (name := next(names, None)):
            self.roles[role] = name
        return role in self

    def by_place(self, role: str, *, needed: bool = True) -> bool:
        """The next required parameter. A `needed` role may also take an optional one, or a place in *args."""
        self._asked.add(role)
        names = [name for name in self.free(required=not needed) if not self._is_switch(name)]
        if needed and self.takes_more:
            names.append(f"*{len(self.roles)}")
        if role not in self and names:
            self.roles[role] = names[0]
        if needed and role not in self:
            raise Unbound(f"it has no parameter for {role}")
        return role in self

    def setting(self, role: str, pattern: str, *, required: bool = True) -> bool:
        """A parameter that is no array, and whose value follows from the recipe or the input's shape."""
        return self.by_name(role, pattern, required=required, array=False)

    def unless_defaulted(self, role: str, pattern: str) -> None:
        """A setting whose default is None, which would leave the function to guess it."""
        unset = [name for name in self.free() if self.parameters[name].default is None and is_named(name, pattern)]
        if role not in self and unset:
            self.roles[role] = unset[0]

    def complete(self) -> None:
        if unknown := sorted(self.pinned.keys() - self._asked):
            raise BackendError(f"in --arg: {unknown_name('role', unknown[0], sorted(self._asked))}")
        if missing := self.free(required=True):
            flags = " ".join(f"--arg {name}=VALUE" for name in missing)
            is_norm = {"weight", "eps"} <= {name.removesuffix("ilon") for name in missing}
            fused = ". If a norm comes before its quantizer, add --producer=rmsnorm" if is_norm else ""
            raise Unbound(f"the suite has no value for {', '.join(missing)}. Give it with {flags}{fused}")

    def arguments(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """From values by role. They go by position as far as they can, since compiled functions take no keywords."""
        named = self.fixed | {name: values[role] for role, name in self.roles.items() if role in values}
        positional = []
        for name, parameter in self.parameters.items():
            if name not in named or parameter.kind is Parameter.KEYWORD_ONLY:
                break
            positional.append(named.pop(name))
        return positional + [named.pop(name) for name in list(named) if name.startswith("*")], named
