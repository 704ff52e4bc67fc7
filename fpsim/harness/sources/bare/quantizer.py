"""A bare quantizer. It returns codes, scales and perhaps a global scale, in any order; a fake one returns floats."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from fpsim.golden.tensors import block_width, varied
from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.bare.calling import Caller, matrices_at_least
from fpsim.harness.sources.declarations import Declarations, Pins
from fpsim.harness.sources.fitting import fit
from fpsim.harness.sources.storage import Storage, awkward_input
from fpsim.records import Packed, Quantized, Scheme, get_recipe
from fpsim.records.arguments import CAST_DTYPES

_SCALE_NAMES = ("g", "gs", "sf", "alpha")
# Near 1, so that block scales follow their blocks whichever way it is read.
TRIAL_SCALE = np.array(0.5, np.float32)


def first_input(scheme: Scheme, declared: Declarations) -> np.ndarray:
    """What a bare function's conventions are read from. The suite asks for it too, and gets that same answer."""
    shape = (256, max(256, 3 * block_width(scheme)))
    return fit(varied("layout", scheme, shape, declared.plainest_dtype), scheme, declared)


class BareQuantizer:
    def __init__(self, caller: Caller, declared: Declarations, pins: Pins) -> None:
        self.caller, self.declared, self.subject = caller, declared, declared.recipes[0]
        self.recipe = get_recipe(self.subject)
        self.scheme = self.recipe.scheme
        self.scale_parameter = self._find_scale_parameter() if self.scheme.two_level else None
        self.automatic = not self.scale_parameter or caller.is_optional(self.scale_parameter)
        self._unjudged: tuple[np.ndarray, bool, Any] | None = None
        x = first_input(self.scheme, declared)
        result = caller.settle(lambda: self._trial(x))
        first = x, self.automatic, deepcopy(result)
        self.members: dict[str, Any]
        if isinstance(result, np.ndarray) and result.dtype.name in CAST_DTYPES and result.size == x.size:
            self.conventions = ["it returns floats, so it is taken for a fake quantizer"]
            self.members = {"fake_quantize": self.fake_under_scale if self.scale_parameter else self.fake}
        else:
            self._detect(x, _parts(result), pins)
            self.conventions = self.storage.conventions(pins.layout, pins.nibble_order)
            self.members = {"quantize": self.quantize, "LAYOUT": self.storage.declaration}
        self._unjudged = first

    def _find_scale_parameter(self) -> str | None:
        others = [name for name in list(self.caller.parameters)[1:] if name != "recipe"]
        numeric = [n for n in others if not isinstance(self.caller.parameters[n].default, bool | str)]
        named = [n for n in numeric if n.lower() in _SCALE_NAMES or "scale" in n.lower() or "global" in n.lower()]
        return next(iter(named + [name for name in others if not self.caller.is_optional(name)]), None)

    def _trial(self, x: np.ndarray) -> Any:
        return self._call(x, None if self.automatic else TRIAL_SCALE)

    def _call(self, x: np.ndarray, given: np.ndarray | None) -> Any:
        if self._unjudged:
            first, automatic, answer = self._unjudged
            if np.array_equal(x, first) and (given is None and self.automatic if automatic else given == TRIAL_SCALE):
                self._unjudged = None
                return answer
        options = self.caller.named(recipe=self.subject)
        if given is None:
            if not self.automatic:
                raise NotImplementedError("it computes no global scale of its own")
            return self.caller(x, **options)
        if self.scale_parameter is None:
            raise NotImplementedError("a caller's global scale, which it has no parameter for")
        if list(self.caller.parameters)[1] == self.scale_parameter:
            return self.caller(x, given, **options)
        return self.caller(x, **options, **{self.scale_parameter: given})

    def _detect(self, x: np.ndarray, parts: list[np.ndarray], pins: Pins) -> None:
        if self.automatic and self.scheme.two_level and len(parts) == 2:
            if self.scale_parameter is None:
                raise BackendError("neither takes nor returns a global scale; without one the recipe is nvfp4-1level")
            self.automatic = False
            parts = _parts(self._trial(x))
        # Largest first: codes, scales, global scale.
        self.order = sorted(range(len(parts)), key=lambda place: -parts[place].size)
        if pins.layout:
            self.storage = Storage.pinned(self.scheme, pins.layout, pins.nibble_order)
            return
        self.storage = Storage.detected(self.scheme, x, parts[self.order[0]], parts[self.order[1]], pins.nibble_order)
        with suppress(Exception):  # it may take only whole tiles
            awkward = fit(awkward_input(self.scheme, x.dtype), self.scheme, self.declared)
            self.storage = self.storage.refined(self.scheme, awkward, _parts(self._trial(awkward))[self.order[1]])

    def quantize(self, x: np.ndarray, recipe: str, *, global_scale: np.ndarray | None = None) -> Any:
        with matrices_at_least(x.shape):
            parts = _parts(self._call(x, global_scale))
            places = self.order
            if len(parts) != len(places):  # it returns a global scale only when it computes one, or is given one
                places = [0, 1, 2] if places[0] < places[1] else [1, 0, 2]
            codes, scales, *returned = (parts[place] for place in places[: len(parts)])
            stored = (*returned, global_scale)[0] if self.scheme.two_level else None
            return self.storage.read(self.recipe, x.shape, codes, scales, stored)

    def fake(self, x: np.ndarray, recipe: str) -> Any:
        return self.fake_under_scale(x, recipe)

    def fake_under_scale(self, x: np.ndarray, recipe: str, *, global_scale: np.ndarray | None = None) -> Any:
        with matrices_at_least(x.shape):
            values = self._call(x, global_scale)
        return values.reshape(x.shape) if isinstance(values, np.ndarray) and values.size == x.size else values


def _parts(result: Any) -> list[np.ndarray]:
    if isinstance(result, Quantized | Packed):
        result = (result.codes if isinstance(result, Quantized) else result.data, result.scales, result.global_scale)
    parts = [np.asarray(part) for part in result if part is not None] if isinstance(result, tuple | list) else []
    if len(parts) not in (2, 3):
        raise BackendError(
            f"returned {type(result).__name__}, not (codes, scales), (codes, scales, global_scale) "
            "or floats of the input's shape"
        )
    return parts
