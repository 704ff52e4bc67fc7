"""What docs/matmul.md asks of a product: exact on summable data, and inside the derived bound elsewhere."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np

from fpsim import Packed, Quantized
from mutants.oracle import storage
from mutants.oracle.storage import E2M1, E4M3
from mutants.oracle.trial import Arrays, Trial, require, require_array

# Both product kernels declare a 24-bit accumulator.
UNIT = 2.0**-23
EPILOGUE_ERROR = 12 * 2.0**-24


@dataclass(frozen=True)
class Operand:
    record: Quantized | Packed
    codes: np.ndarray
    scales: np.ndarray  # for each row and block, with any global scale in it


class ProductTrial(Trial):
    """Summable data is small multiples of one power of two, so that float32 holds every partial sum exactly."""

    table: np.ndarray
    least_normal: float
    block: int

    @abstractmethod
    def operand(self, rng: np.random.Generator, rows: int, second: bool) -> Operand: ...

    @property
    def summable(self) -> bool:
        return self.data == "summable"

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        rng = self.generator()
        return self.operand(rng, self.shape[0], False), self.operand(rng, self.shape[1], True)

    @cached_property
    def bias(self) -> np.ndarray | None:
        if "bias" not in self.options:
            return None
        values = 16 * self.generator().standard_normal(self.shape[1])
        return (values.round() if self.summable else values).astype(self.options["bias"])

    def call(self, kernel: ModuleType) -> Arrays:
        a, b = self.operands
        options = {} if self.bias is None else {"bias": self.bias}
        return {"out": kernel.scaled_mm(a.record, b.record, out_dtype=self.dtype, **options)}

    def product(self, table: np.ndarray) -> np.ndarray:
        a, b = (table[side.codes] * storage.spread(side.scales, self.block, self.shape[2]) for side in self.operands)
        return a @ b.T

    def verify(self, answer: Arrays) -> None:
        require_array(answer["out"], self.shape[:2], self.dtype, "the output")
        bias = 0 if self.bias is None else self.bias.astype(np.float64)
        exact, out = self.product(self.table) + bias, answer["out"].astype(np.float64)
        if self.summable:
            require(out == self.rounded(exact), "exact on summable data")
            return
        magnitudes = self.product(np.where(self.table == 0, 0, np.maximum(np.abs(self.table), self.least_normal)))
        cuts = 3 * self.shape[2] * UNIT
        room = cuts / (1 - cuts) * magnitudes + EPILOGUE_ERROR * (magnitudes + np.abs(bias))
        require((self.rounded(exact - room) <= out) & (out <= self.rounded(exact + room)), "derived bound")

    def rounded(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32).astype(self.dtype).astype(np.float64)


class Fp8BlockProductTrial(ProductTrial):
    table = E4M3
    least_normal = 2.0**-6
    block = 128

    def operand(self, rng: np.random.Generator, rows: int, second: bool) -> Operand:
        depth = self.shape[2]
        height = self.block if second else 1
        scales_shape = (storage.blocks_in(rows, height), storage.blocks_in(depth, self.block))
        if self.summable:
            codes = rng.choice(storage.e4m3_codes(np.arange(-3.0, 4.0)), (rows, depth))
            scales = rng.integers(1, 8, scales_shape).astype(np.float32) / 4
        else:
            codes = rng.choice(np.flatnonzero(np.isfinite(E4M3)).astype(np.uint8), (rows, depth))
            scales = np.exp2(rng.uniform(-10, -4, scales_shape)).astype(np.float32)
        record = Quantized(codes, scales, None, f"fp8-e4m3fn-{height}x128")
        return Operand(record, codes, scales.repeat(height, axis=0)[:rows])


class Nvfp4ProductTrial(ProductTrial):
    table = E2M1
    least_normal = 1.0
    block = 16

    def operand(self, rng: np.random.Generator, rows: int, second: bool) -> Operand:
        depth = self.shape[2]
        codes = rng.integers(16, size=(rows, depth), dtype=np.uint8)
        scales_shape = (rows, storage.blocks_in(depth, self.block))
        if self.summable:
            scales = rng.choice(storage.e4m3_codes(np.array([1.0, 2.0, 3.0])), scales_shape)
            global_scale = np.float32(0.25 if second else 2)
        else:
            scales = rng.integers(1, 0x7F, scales_shape, dtype=np.uint8)
            global_scale = np.float32(rng.uniform(0.002, 0.02))
        data, stored = storage.pack_nibbles(codes), storage.swizzle(scales)
        record = Packed(data, stored, np.asarray(global_scale), "nvfp4", codes.shape, swizzled=True)
        return Operand(record, codes, E4M3[scales] * float(global_scale))
