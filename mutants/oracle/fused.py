"""The rule of docs/fused.md: each output lies in an interval, which bounds its scale and its code."""

from functools import cached_property
from types import ModuleType

import numpy as np

from mutants.oracle import storage, tensors
from mutants.oracle.rounding import SLACK, cells
from mutants.oracle.storage import E4M3, E8M0
from mutants.oracle.trial import Arrays, Trial, require, require_array

# Four roundings to bfloat16, and float32's error in the longest sum of squares.
ROUNDINGS = (1 + 2.0**-8) ** 4 - 1 + 2.0**-9
APPROXIMATE_TANH = 2.0**-12
# Below this a block's scale may be a floor's, and its elements float16's subnormals.
LEAST_AMAX = 2.0**-8
LIMIT = 10
# The size of a row's values beside that of eps's root, or of the clamp.
ROW_SIZES = {"gaussian": 1, "small": 2.0**-10, "large": 4, "zeros": 0}


class FusedTrial(Trial):
    block: int

    def rows(self, count: int) -> list[np.ndarray]:
        rng, size = self.generator(), np.float32(ROW_SIZES[self.data])
        return [(tensors.activations(rng, self.shape, self.block, 2) * size).astype(self.dtype) for _ in range(count)]

    def maxima(self, y: np.ndarray, room: np.ndarray) -> list[np.ndarray]:
        """The least and the most that each block's amax can be."""
        return [(np.abs(y) + side * room).reshape(len(y), -1, self.block).max(axis=-1) for side in (-1, 1)]

    def verify_codes(self, codes: np.ndarray, scales: np.ndarray, y: np.ndarray, room: np.ndarray) -> None:
        require(np.isfinite(E4M3[codes]).all() and np.isfinite(scales).all(), "finite")
        steps, (low, high) = storage.spread(scales, self.block, y.shape[-1]), cells(E4M3)
        room = room + SLACK * np.abs(y) + 2.0**-20
        require((steps == 0) | ((y + room >= low[codes] * steps) & (y - room <= high[codes] * steps)), "nearest codes")


class AddRmsnormTrial(FusedTrial):
    block = 128

    @cached_property
    def operands(self) -> dict:
        x, residual = self.rows(2)
        weight = self.generator().normal(1, 0.5, self.shape[-1]).astype(self.dtype)
        return {"x": x, "residual": residual, "weight": weight, "eps": 1e-6}

    def call(self, kernel: ModuleType) -> Arrays:
        q, summed = kernel.fused_quantize(recipe="fp8-e4m3fn-1x128", producer="add-rmsnorm", **self.operands)
        return {"codes": q.codes, "scales": q.scales, "sum": summed}

    def verify(self, answer: Arrays) -> None:
        x, residual, weight, eps = (np.asarray(value, np.float64) for value in self.operands.values())
        h = x + residual
        y = h / np.sqrt((h * h).mean(axis=-1, keepdims=True) + eps) * weight
        room = ROUNDINGS * np.abs(y)
        least, most = self.maxima(y, room)
        require_array(answer["codes"], self.shape, np.uint8, "the codes")
        require_array(answer["scales"], most.shape, np.float32, "the scales")
        require_array(answer["sum"], self.shape, self.dtype, "the sum")
        require(answer["sum"] == h.astype(np.float32).astype(self.dtype), "residual")
        scales = answer["scales"].astype(np.float64)
        require(((least <= 448 * scales) & (448 * scales <= most)) | (least < LEAST_AMAX), "block scale")
        self.verify_codes(answer["codes"], scales, y, room)


class SwigluTrial(FusedTrial):
    block = 32

    @cached_property
    def x(self) -> np.ndarray:
        return np.concatenate(self.rows(2), axis=-1)

    def call(self, kernel: ModuleType) -> Arrays:
        q = kernel.fused_quantize(self.x, "mxfp8-e4m3", f"silu-mul+limit={LIMIT}")
        return {"codes": q.codes, "scales": q.scales}

    def verify(self, answer: Arrays) -> None:
        gate, up = np.split(self.x.astype(np.float64), 2, axis=-1)
        gate, up = np.minimum(gate, LIMIT), np.clip(up, -LIMIT, LIMIT)
        y = gate * up / (1 + np.exp(-gate))
        room = ROUNDINGS * np.abs(y) + APPROXIMATE_TANH * np.abs(gate * up)
        least, most = self.maxima(y, room)
        require_array(answer["codes"], self.shape, np.uint8, "the codes")
        require_array(answer["scales"], most.shape, np.uint8, "the scales")
        scales = E8M0[answer["scales"]]
        require(((most > 128 * scales) & (least < 512 * scales)) | (least < LEAST_AMAX), "block scale")
        self.verify_codes(answer["codes"], scales, y, room)
