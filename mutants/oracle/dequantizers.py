"""The dequantize law of docs/faults.md."""

from functools import cached_property
from types import ModuleType

import ml_dtypes
import numpy as np

from fpsim import Packed
from mutants.oracle import storage
from mutants.oracle.rounding import SLACK
from mutants.oracle.trial import Arrays, Trial, require, require_array

BLOCK = 32
# Scales from 2^-12 to 2^12, under which every value is zero or normal even in float16.
SCALE_CODES = (115, 140)


class Mxfp4DequantizeTrial(Trial):
    @cached_property
    def packed(self) -> Packed:
        rng = self.generator()
        codes = rng.integers(16, size=self.shape, dtype=np.uint8)
        scales_shape = (*self.shape[:-1], storage.blocks_in(self.shape[-1], BLOCK))
        scales = rng.integers(*SCALE_CODES, size=scales_shape, dtype=np.uint8)
        return Packed(storage.pack_nibbles(codes), scales, None, "mxfp4", self.shape)

    def call(self, kernel: ModuleType) -> Arrays:
        return {"values": kernel.dequantize(self.packed, self.dtype)}

    def verify(self, answer: Arrays) -> None:
        require_array(answer["values"], self.shape, self.dtype, "the output")
        columns = self.shape[-1]
        elements = storage.E2M1[storage.unpack_nibbles(self.packed.data)[..., :columns]]
        exact = elements * storage.spread(storage.E8M0[self.packed.scales], BLOCK, columns)
        half_step = float(ml_dtypes.finfo(self.dtype).eps) / 2
        require(
            np.abs(answer["values"].astype(np.float64) - exact) <= (SLACK + half_step) * np.abs(exact), "dequantize"
        )
