"""A bare encode or decode."""

from typing import Any

import numpy as np

from fpsim.codec import decode, encode
from fpsim.harness.core.bits import as_array
from fpsim.harness.sources.bare.calling import Caller
from fpsim.harness.sources.declarations import Declarations, Pins, basis
from fpsim.harness.sources.storage import as_bytes
from fpsim.records.arguments import CAST_DTYPES


class BareCast:
    def __init__(self, caller: Caller, declared: Declarations, pins: Pins, *, decodes: bool) -> None:
        self.caller, self.format = caller, declared.formats[0]
        self.conventions: list[str] = []
        self.members: dict[str, Any] = {"decode": self.decode} if decodes else {"encode": self.encode}
        if decodes:
            caller.settle(lambda: self.decode(np.ones(declared.multiple_of, np.uint8), self.format.name))
            return
        dtype = CAST_DTYPES["float32" if "float32" in declared.dtypes else declared.dtypes[0]]
        with np.errstate(over="ignore"):
            trials = [np.full(declared.multiple_of, size, dtype) for size in (2 * self.format.max, np.inf)]
        large, infinite = (decode(caller.settle(lambda: self._cast(x, {})), self.format).flat[0] for x in trials)  # noqa: B023
        found = "nonfinite" if not np.isfinite(large) else "saturate" if np.isfinite(infinite) else "saturate-finite"
        self.overflow = pins.overflow or found
        if "overflow" not in caller.parameters:
            policy = f"its overflow policy is {self.overflow} ({basis(pins.overflow)})"
            self.conventions.append(f"{policy}: {self._meaning()}")

    def _meaning(self) -> str:
        """A missing clamp is a policy too, so the summary says what it does."""
        # A round number a little past the range: 500 for e4m3fn.
        past = np.array([float(f"{self.format.max * 1.2:.1g}"), np.inf]).astype(np.float32)
        large, infinite = decode(encode(past, self.format, overflow=self.overflow), self.format)
        meaning = f"{past[0]:g} becomes {large:g}, and infinity {infinite:g}".replace("nan", "NaN")
        return meaning + ("; --overflow=saturate makes that a fault" if self.overflow == "nonfinite" else "")

    def _cast(self, x: np.ndarray, options: dict[str, Any]) -> np.ndarray:
        result = self.caller(x, **self.caller.named(format=self.format.name), **options)
        return as_bytes(as_array(result), self.format, "codes")

    def encode(self, x: np.ndarray, format: str, **options: Any) -> np.ndarray:
        if "overflow" in self.caller.parameters:
            options.setdefault("overflow", "saturate")
        elif options.pop("overflow", "saturate") != self.overflow:
            raise NotImplementedError(f"overflow policies other than {self.overflow}")
        if options.keys() - self.caller.parameters.keys():
            raise NotImplementedError("roundings other than nearest-even")
        return self._cast(x, options)

    def decode(self, codes: np.ndarray, format: str) -> Any:
        values = self.caller(codes, **self.caller.named(format=format))
        return values.astype(np.float32) if isinstance(values, np.ndarray) else values
