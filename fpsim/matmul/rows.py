"""The operands of a batch of dot products."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fpsim.codec import code_values
from fpsim.records import Format


@dataclass(frozen=True)
class Rows:
    """Codes [..., K], and any scales [..., blocks] that vary along K: codes of `scale_format`, or float32."""

    codes: np.ndarray
    format: Format
    scales: np.ndarray | None = None
    scale_format: Format | None = None
    block: int = 1

    def __getitem__(self, index: Any) -> "Rows":
        return replace(self, codes=self.codes[index], scales=None if self.scales is None else self.scales[index])

    @property
    def k(self) -> int:
        return self.codes.shape[-1]

    def values(self) -> np.ndarray:
        """Each element times its scale, which float64 holds exactly."""
        values = code_values(self.format).astype(np.float64).take(self.codes)
        if self.scales is not None:
            scales = self.scales if self.scale_format is None else code_values(self.scale_format).take(self.scales)
            values *= scales.repeat(self.block, axis=-1)[..., : self.k]
        return values
