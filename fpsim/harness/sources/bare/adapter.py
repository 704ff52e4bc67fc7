"""What the adapters of bare functions share."""

from typing import Any

import numpy as np

from fpsim.harness.core.exhibits import listed
from fpsim.harness.sources.bare.arrays import Named
from fpsim.harness.sources.bare.binding import BLOCK, Unbound
from fpsim.harness.sources.bare.calling import Caller
from fpsim.harness.sources.bare.limits import Limits
from fpsim.harness.sources.declarations import Pins
from fpsim.records import Format, Scheme
from fpsim.records.arguments import CAST_DTYPES
from fpsim.records.formats import LIBRARY_NAMES

# The roles of parameters whose values follow from the recipe or the shape, with the names that they go by.
_SETTINGS = {
    "block": BLOCK,
    "axis": r"(quant_)?(axis|dim)",
    "rows": r"m|(n_?|num_)?rows",
    "columns": r"k|n|(n_?|num_|logical_)?(cols|columns)|hidden_size",
}


class Adapter:
    """A subclass binds the function's parameters and finds its conventions. `members` are then a backend's names.

    `wrapper` is the parameters and the result of a function that needs no finding out.
    """

    wrapper: tuple[str, str]

    def __init__(self, caller: Caller, limits: Limits, pins: Pins) -> None:
        self.caller, self.binding, self.limits, self.pins = caller, caller.binding, limits, pins
        self.members: dict[str, Any] = {}
        self.conventions: list[str] = []

    def bind_settings(self) -> None:
        self.binding.setting("recipe", "recipe", required=not self._takes_text("recipe"))
        self.binding.setting("shape", "shape", required=False)
        self.binding.setting("shape", r"(orig|original|logical|out|output)_shape")
        for role, pattern in _SETTINGS.items():
            self.binding.setting(role, pattern)

    def _takes_text(self, name: str) -> bool:
        """Libraries have recipes of their own, which are records."""
        parameter = self.binding.parameters.get(name)
        return parameter is not None and (isinstance(parameter.default, str) or parameter.annotation is parameter.empty)

    def settings(self, subject: str, scheme: Scheme | None, shape: tuple[int, ...]) -> dict[str, Any]:
        rows = int(np.prod(shape[:-1]))
        values = {"recipe": subject, "shape": shape, "axis": -1, "rows": rows, "columns": shape[-1] if shape else 1}
        return values | {"block": self._block(scheme)} if scheme and "block" in self.binding else values

    def _block(self, scheme: Scheme) -> Any:
        """-1 stands for a whole axis, as in vLLM."""
        sides, annotation = [side or -1 for side in scheme.block], self.binding.annotation("block").lower()
        is_pair = any(word in annotation for word in ("list", "tuple", "sequence"))
        is_pair |= self.binding.roles["block"].endswith(("shape", "sizes")) or (
            min(sides) > 1 and "int" not in annotation
        )
        if record := self.binding.named_tuple("block"):
            return record(*sides)
        return sides if is_pair else max(sides)

    def scalar(self, role: str, value: np.ndarray) -> Any:
        """A number for a parameter that says it takes only that."""
        wants_float = role in self.binding and self.binding.annotation(role) in ("float", str(float))
        return value.item() if wants_float and value.size == 1 else value

    def only_array(self, answer: Named, size: int, what: str) -> np.ndarray:
        """The first floats of this size, or else the first array, for the caller to complain of."""
        if not answer:
            raise Unbound(f"it returned {self.caller.returned}, not {what}")
        fitting = (array for array in answer.values() if array.size == size and array.dtype.name in CAST_DTYPES)
        return next(fitting, next(iter(answer.values())))

    def call_in_words(self, name: str, scheme: Scheme | None) -> list[str]:
        """Unless the call is the obvious one."""
        binding = self.binding
        block = {"block": self._block(scheme)} if scheme and "block" in binding else {}
        given = {parameter: block.get(role, f"@{role}") for role, parameter in binding.roles.items()}
        lines = []
        if len(given) > 1 and any(given[one] != f"@{one}" for one in given if not one.startswith("*")):
            words = (f"{parameter}={given[parameter]}" for parameter in binding.parameters if parameter in given)
            lines.append(f"called as {name}({', '.join(words)}); --arg changes that")
        if defaults := binding.free():
            lines.append(f"checked only with the default {listed(defaults, 6)}; --arg gives other values")
        return lines


def is_mistyped(array: np.ndarray, fmt: Format) -> bool:
    """Whether a narrow dtype names another format."""
    return array.dtype.name in LIBRARY_NAMES.values() and array.dtype.name != LIBRARY_NAMES.get(fmt)


def mistyped(what: str, array: np.ndarray, fmt: Format | None) -> list[str]:
    """The bits are what is judged, so a wrong label on them would pass in silence."""
    if fmt is None or not is_mistyped(array, fmt):
        return []
    return [f"its {what} are typed {array.dtype}, and were read as the bits of {fmt}: the dtype gives other values"]


def unused_outputs(answer: Named, *used: str | None) -> list[str]:
    others = [f"[{name}]" if name.isdigit() else name for name in answer if name not in used]
    return [f"its other outputs go unchecked: {listed(others)}"] if others else []
