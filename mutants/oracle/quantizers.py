"""The laws of docs/faults.md that one call to a quantizer can break."""

from functools import cached_property
from types import ModuleType
from typing import ClassVar

import numpy as np

from mutants.oracle import storage, tensors
from mutants.oracle.rounding import SCALE_SLACK, SLACK, is_nearest, tie_rules
from mutants.oracle.storage import E2M1, E4M3, E8M0
from mutants.oracle.trial import Arrays, Trial, require, require_array

# How far block sizes range on either side of 1, and the least block maximum that is ordinary and in the core domain.
OCTAVES = {"gaussian": 3, "wide": 9}
LEAST_AMAX = {"float32": 2.0**-12, "bfloat16": 2.0**-12, "float16": 2.0**-5}
NVFP4_MAX = 6 * 448


class QuantizeTrial(Trial):
    recipe: ClassVar[str]
    table: ClassVar[np.ndarray]
    element_slack: ClassVar[float] = SLACK
    lawful_ties: ClassVar[frozenset[str]] = frozenset({"even"})

    @property
    def block(self) -> int:
        return self.shape[-1]

    @cached_property
    def x(self) -> np.ndarray:
        if self.data == "zeros":
            return np.zeros(self.shape, self.dtype)
        if self.data == "boundaries":
            return tensors.boundaries(self.shape, self.block, self.table)
        return tensors.activations(self.generator(), self.shape, self.block, OCTAVES[self.data]).astype(self.dtype)

    def block_amax(self) -> np.ndarray:
        starts = np.arange(0, self.shape[-1], self.block)
        return np.maximum.reduceat(np.abs(self.x.astype(np.float64)), starts, axis=-1)

    def binds(self, amax: np.ndarray) -> np.ndarray:
        return amax >= LEAST_AMAX[self.dtype]

    def verify_elements(self, codes: np.ndarray, scales: np.ndarray, amax: np.ndarray) -> None:
        """`scales` are each block's whole multiplier."""
        x, elements = self.x.astype(np.float64), self.table[codes]
        require(np.isfinite(elements).all() and np.isfinite(scales).all(), "finite")
        steps = storage.spread(scales, self.block, self.shape[-1])
        require((x != 0) | (elements * steps == 0), "zero stays zero")
        judged = storage.spread(self.binds(amax) & (scales != 0), self.block, self.shape[-1])
        codes, ideal = codes[judged], x[judged] / steps[judged]
        require(is_nearest(codes, ideal, self.table, self.element_slack), "nearest codes")
        if self.data == "boundaries":
            exact = np.frexp(steps[judged])[0] == 0.5
            if is_nearest(codes[exact], ideal[exact], self.table, 0).all():
                require(bool(tie_rules(codes[exact], ideal[exact], self.table) & self.lawful_ties), "ties")


class Nvfp4Trial(QuantizeTrial):
    recipe = "nvfp4"
    table = E2M1
    block = 16

    def call(self, kernel: ModuleType) -> Arrays:
        options = {name: np.float32(value) for name, value in self.options.items()}
        q = kernel.quantize(self.x, self.recipe, **options)
        return {"data": q.data, "scales": q.scales, "global_scale": q.global_scale, "swizzled": np.array(q.swizzled)}

    def verify(self, answer: Arrays) -> None:
        rows, columns = self.shape
        require(not answer["swizzled"], "layout")
        require_array(answer["data"], (rows, columns // 2), np.uint8, "the codes")
        require_array(answer["scales"], (rows, columns // self.block), np.uint8, "the scales")
        require_array(answer["global_scale"], (), np.float32, "the global scale")
        amax, slack = self.block_amax(), SCALE_SLACK[self.dtype]
        multiplier = float(answer["global_scale"])
        require(np.isfinite(multiplier), "finite")
        if "global_scale" in self.options:
            require(multiplier == np.float32(self.options["global_scale"]), "global scale")
        elif amax.any():
            require(abs(multiplier * NVFP4_MAX / amax.max() - 1) <= 2 * slack, "global scale")

        codes, scales = storage.unpack_nibbles(answer["data"]), E4M3[answer["scales"]]
        ideal = amax / (6 * multiplier)
        nearest = is_nearest(answer["scales"], ideal, E4M3, slack)
        floored = (ideal < 2.0**-6) & (scales == 2.0**-6)
        require(nearest | floored | (ideal <= 2.0**-10) | ~self.binds(amax), "block scale")
        self.verify_elements(codes, scales * multiplier, amax)

        values = E2M1[codes] * storage.spread(scales * multiplier, self.block, columns)
        error = np.abs(values - self.x.astype(np.float64)).reshape(rows, -1, self.block).max(axis=-1)
        bound = np.maximum(np.maximum(3 * amax / 17, multiplier / 64), amax - NVFP4_MAX * multiplier)
        require((error <= bound + slack * amax) | ~self.binds(amax), "error bound")


class Mxfp8Trial(QuantizeTrial):
    recipe = "mxfp8-e4m3"
    table = E4M3
    block = 32
    element_slack = 0
    lawful_ties = frozenset({"even", "toward", "away"})

    def call(self, kernel: ModuleType) -> Arrays:
        q = kernel.quantize(self.x, self.recipe)
        return {"data": q.data, "scales": q.scales, "swizzled": np.array(q.swizzled)}

    def verify(self, answer: Arrays) -> None:
        amax = self.block_amax()
        require(answer["swizzled"], "layout")
        require_array(answer["data"], self.shape, np.uint8, "the codes")
        require_array(answer["scales"], (storage.swizzled_size(*amax.shape),), np.uint8, "the scales")
        scale_codes = answer["scales"][storage.swizzled_places(*amax.shape)]
        scales = E8M0[scale_codes]
        # 256 is the largest power of two that e4m3fn holds.
        require(((amax > 128 * scales) & (amax < 512 * scales)) | ~self.binds(amax), "block scale")
        self.verify_elements(answer["data"], scales, amax)
        require(storage.swizzle(scale_codes) == answer["scales"], "zero padding")


class Fp8RowTrial(QuantizeTrial):
    recipe = "fp8-e4m3fn-row"
    table = E4M3

    def call(self, kernel: ModuleType) -> Arrays:
        q = kernel.quantize(self.x, self.recipe)
        return {"codes": q.codes, "scales": q.scales}

    def verify(self, answer: Arrays) -> None:
        amax = self.block_amax()
        require_array(answer["codes"], self.shape, np.uint8, "the codes")
        require_array(answer["scales"], amax.shape, np.float32, "the scales")
        scales = answer["scales"].astype(np.float64)
        require((np.abs(448 * scales - amax) <= SCALE_SLACK[self.dtype] * amax) | ~self.binds(amax), "block scale")
        self.verify_elements(answer["codes"], scales, amax)
