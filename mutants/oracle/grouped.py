"""What docs/matmul.md asks of a grouped product: each group's own product, exact on summable data, and zeros after."""

from functools import cached_property
from types import ModuleType

import numpy as np

from fpsim import GroupLayout, Packed
from mutants.oracle import storage
from mutants.oracle.storage import E2M1, E4M3
from mutants.oracle.trial import Arrays, Trial, require, require_array

BLOCK = 16
SCALES = storage.e4m3_codes(np.array([1.0, 2.0, 3.0]))
A_GLOBAL_SCALE = np.array(2, np.float32)


class Nvfp4GroupedTrial(Trial):
    """The shape is M, N, K and E. `data` routes the tokens: "even", "skewed", or "spare", which drops some.

    Sums are whole numbers of quarters below 2^22, and all outer scales are powers of two, so every order is exact.
    """

    @cached_property
    def ends(self) -> np.ndarray:
        (m, _, _, experts), rng = self.shape, self.generator()
        if self.data == "even":
            return (m * np.arange(1, experts + 1) // experts).astype(np.int32)
        shares = rng.dirichlet(np.full(experts, 0.4))
        return rng.multinomial(m - (self.data == "spare") * (m // 7), shares).cumsum().astype(np.int32)

    @property
    def spans(self) -> list[slice]:
        return [slice(start, end) for start, end in zip([0, *self.ends[:-1]], self.ends, strict=True)]

    @cached_property
    def arrays(self) -> Arrays:
        (m, n, k, experts), rng = self.shape, self.generator()
        blocks, per_expert = storage.blocks_in(k, BLOCK), self.options.get("global_scales", False)
        return {
            "a": rng.integers(16, size=(m, k), dtype=np.uint8),
            "b": rng.integers(16, size=(experts, n, k), dtype=np.uint8),
            "a_scales": rng.choice(SCALES, (m, blocks)),
            "b_scales": rng.choice(SCALES, (experts, n, blocks)),
            "global_scale": np.asarray(np.exp2(rng.integers(-3, 0, experts if per_expert else ())), np.float32),
            "alpha": np.exp2(rng.integers(-2, 2, experts)).astype(np.float32),
            "bias": rng.integers(-99, 99, (experts, n)).astype(self.dtype),
        }

    @cached_property
    def operands(self) -> tuple[Packed, Packed]:
        x = self.arrays
        groups = np.concatenate([storage.swizzle(x["a_scales"][span]) for span in self.spans])
        pitch = storage.swizzled_size(128, x["a_scales"].shape[1]) // 128
        stored = np.pad(groups, (0, (self.shape[0] + 128 * self.shape[3]) * pitch - groups.size))
        layout, stack = GroupLayout("row-groups", self.ends), np.stack(list(map(storage.swizzle, x["b_scales"])))
        a = Packed(storage.pack_nibbles(x["a"]), stored, A_GLOBAL_SCALE, "nvfp4", x["a"].shape, other_layout=layout)
        return a, Packed(storage.pack_nibbles(x["b"]), stack, x["global_scale"], "nvfp4", x["b"].shape, swizzled=True)

    @property
    def epilogue(self) -> Arrays:
        return {name: self.arrays[name] for name in ("alpha", "bias") if self.options.get(name)}

    def call(self, kernel: ModuleType) -> Arrays:
        return {"out": kernel.grouped_mm(*self.operands, self.ends, out_dtype=self.dtype, **self.epilogue)}

    def verify(self, answer: Arrays) -> None:
        (m, n, k, experts), x = self.shape, self.arrays
        require_array(answer["out"], (m, n), self.dtype, "the output")
        a, b = (E2M1[x[side]] * storage.spread(E4M3[x[f"{side}_scales"]], BLOCK, k) for side in "ab")
        factors = A_GLOBAL_SCALE * x["global_scale"] * self.epilogue.get("alpha", np.ones(experts))
        bias, exact = self.epilogue.get("bias", np.zeros(experts)).astype(np.float64), np.zeros((m, n))
        for expert, span in enumerate(self.spans):
            exact[span] = a[span] @ b[expert].T * factors[expert] + bias[expert]
        require(answer["out"] == exact.astype(np.float32).astype(self.dtype), "each group's own product")
