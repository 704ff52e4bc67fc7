"""One call of a fake quantizer, as the call of a quantizer that would give the same values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import ml_dtypes
import numpy as np

from fpsim.harness.core.bits import values_of
from fpsim.harness.core.exhibits import Exhibit, shown
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.harness.ops.quantize.laws import nearest_codes
from fpsim.quantizer import dequantize
from fpsim.records import Quantized


def unequal(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """By value: a straight-through sum loses the sign of zero, and may."""
    one, other = values_of(one), values_of(other)
    return np.asarray((one != other) & ~(np.isnan(one) & np.isnan(other)))


@dataclass(eq=False)
class FakeQuantization(Quantization):
    """The output "values" is what was returned, "q" what was read back from it, and "off-grid" what "q" cannot give.

    Several tensors of codes and scales give the same values, so answers are compared by their values alone.
    """

    @cached_property
    def returned(self) -> np.ndarray:
        return self.outputs["values"] if "values" in self.outputs else dequantize(self.q, self.x.dtype)

    @property
    def off_grid(self) -> np.ndarray:
        return self.outputs.get("off-grid", np.False_)

    @cached_property
    def values(self) -> np.ndarray:
        return np.where(self.off_grid, values_of(self.returned), self.elements * self.unit)

    @cached_property
    def unlawful(self) -> np.ndarray:
        """The values that are not the nearest codes under a lawful scale."""
        return (self.off_grid | nearest_codes(self, self.judged)) & self.spread(self.judged)

    def has_bits_of(self, other: Quantized) -> bool:
        return not self.differences(other).any()

    def differences(self, other: Quantized) -> np.ndarray:
        return unequal(self.returned, dequantize(other, self.returned.dtype))

    def differences_from(self, other: Self) -> np.ndarray:
        return unequal(self.returned, other.returned)

    def changes(self, other: Self, sign: int = 1, gain: float = 1) -> np.ndarray:
        ours, limits = values_of(self.returned), ml_dtypes.finfo(self.returned.dtype)
        sizes = np.abs([self.values, self.values * gain])
        held = ((sizes == 0) | ((sizes >= float(limits.tiny)) & (sizes <= float(limits.max)))).all(axis=0)
        return unequal(sign * gain * ours, other.returned) & held

    def exhibit(self, elements: tuple, scale: tuple) -> Exhibit:
        return {"values": shown(self.returned[elements])}
