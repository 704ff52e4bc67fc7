"""The trials that each kernel faces: real sizes, aligned and not, with every dtype and option that it takes."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle, product

from mutants.oracle.dequantizers import Mxfp4DequantizeTrial
from mutants.oracle.fused import ROW_SIZES, AddRmsnormTrial, FusedTrial, SwigluTrial
from mutants.oracle.grouped import Nvfp4GroupedTrial
from mutants.oracle.products import Fp8BlockProductTrial, Nvfp4ProductTrial
from mutants.oracle.quantizers import Fp8RowTrial, Mxfp8Trial, Nvfp4Trial, QuantizeTrial
from mutants.oracle.trial import Trial

DTYPES = ("float32", "bfloat16", "float16")

SMALL_MATRICES = [
    (1, 32),
    (2, 7),
    (3, 100),
    (8, 512),
    (16, 48),
    (32, 160),
    (33, 64),
    (128, 128),
    (130, 273),
    (512, 512),
]
LARGE_MATRICES = [
    *[(1, 2880), (1, 14336), (4, 4096), (7, 7168), (8, 14336), (16, 11008), (3, 8201), (32, 28672), (2, 50257)],
    *[(64, 2880), (129, 4096), (200, 1061), (40, 14336), (300, 7168), (1000, 520)],
    *[(1024, 128), (1030, 2085), (2048, 256), (2100, 1088), (4096, 64), (4100, 45), (4300, 608), (8200, 160)],
    *[(2, 16385), (1025, 129), (4097, 33)],
    *[(65536, 16), (70001, 32), (66000, 21), (131100, 8)],
]
STACKS = [(64,), (2, 3, 96), (3, 5, 41)]

SMALL_PRODUCTS = [
    *[(1, 8, 128), (2, 3, 16), (5, 130, 400), (16, 256, 512), (17, 40, 77)],
    *[(64, 300, 256), (128, 128, 128), (130, 260, 272), (300, 512, 496)],
]
LARGE_PRODUCTS = [
    *[(1, 128, 4096), (4, 300, 2880), (8, 136, 7168), (16, 64, 14336), (3, 260, 4241), (32, 48, 2048), (64, 24, 11008)],
    *[(8, 14336, 256), (1, 2880, 384), (48, 4096, 144), (130, 140, 2880), (100, 40, 14336), (700, 700, 160)],
    *[(1024, 128, 128), (1100, 1100, 256), (2400, 400, 272), (4100, 64, 256), (4096, 16, 1040)],
    *[(2, 129, 4097), (1025, 129, 129), (8193, 9, 65), (4, 16, 28672)],
    *[(8192, 32, 64), (8300, 300, 144), (70000, 8, 64)],
]

# M, N, K and the experts.
SMALL_GROUPED = [
    (1, 8, 64, 4),
    (7, 3, 77, 3),
    (40, 130, 160, 8),
    (64, 300, 48, 64),
    (300, 260, 272, 5),
    (512, 16, 96, 2),
]
LARGE_GROUPED = [
    *[
        (8, 40, 7168, 16),
        (32, 24, 2880, 32),
        (5, 16, 4241, 4),
        (16, 2880, 64, 8),
        (200, 24, 2100, 8),
        (100, 1100, 48, 4),
    ],
    *[(1024, 16, 64, 256), (3000, 520, 80, 64), (4100, 20, 1040, 8), (4096, 64, 32, 2), (8300, 300, 144, 3)],
    *[(6200, 9, 1061, 3), (70000, 8, 64, 8), (40000, 8, 32, 128)],
]


def quantizing(kind: type[QuantizeTrial], multiple_of: int = 1) -> Iterator[Trial]:
    def fitted(shape: tuple[int, int]) -> tuple[int, int]:
        return shape[0], math.ceil(shape[1] / multiple_of) * multiple_of

    for shape, dtype in product(SMALL_MATRICES, DTYPES):
        yield kind(fitted(shape), dtype, "gaussian")
    for shape, dtype in zip(LARGE_MATRICES, cycle(DTYPES)):
        yield kind(fitted(shape), dtype, "gaussian")
    for dtype in DTYPES:
        yield kind((4, 64), dtype, "zeros")
    for dtype in ("float32", "bfloat16"):
        yield kind((256, 256), dtype, "wide")
    yield kind((40, 128), "float32", "boundaries")


def nvfp4_quantizing() -> Iterator[Trial]:
    yield from quantizing(Nvfp4Trial, multiple_of=16)
    yield Nvfp4Trial((40, 128), "float32", "boundaries", {"global_scale": 0.25})
    # A calibrated scale may be too small for the data, or too large.
    for shape, scale in product([(4, 256), (130, 272), (2100, 64)], [0.003, 0.7]):
        yield Nvfp4Trial(shape, "bfloat16", "gaussian", {"global_scale": scale})


def fp8_row_quantizing() -> Iterator[Trial]:
    yield from quantizing(Fp8RowTrial)
    for shape, dtype in zip(STACKS, DTYPES, strict=True):
        yield Fp8RowTrial(shape, dtype, "gaussian")


def fusing(kind: type[FusedTrial]) -> Iterator[Trial]:
    """Of the tallest matrices it takes one, since a block's width makes them several times as large."""

    def fitted(shape: tuple[int, int]) -> tuple[int, int]:
        return shape[0], math.ceil(shape[1] / kind.block) * kind.block

    for shape, (data, dtype) in product(SMALL_MATRICES, zip(ROW_SIZES, cycle(DTYPES))):
        yield kind(fitted(shape), dtype, data)
    for shape, (data, dtype) in zip(LARGE_MATRICES[:-2], cycle(product(("gaussian", "small", "large"), DTYPES))):
        if shape[0] != 65536:
            yield kind(fitted(shape), dtype, data)


def dequantizing() -> Iterator[Trial]:
    for shape, dtype in [*product([*SMALL_MATRICES, *STACKS], DTYPES), *zip(LARGE_MATRICES, cycle(DTYPES))]:
        yield Mxfp4DequantizeTrial(shape, dtype, "random")


def multiplying(kind: type[Trial], settings: list[tuple[str, dict[str, str]]]) -> Iterator[Trial]:
    for shape, data, (dtype, options) in product(SMALL_PRODUCTS, ["summable", "random"], settings):
        yield kind(shape, dtype, data, options)
    # The derived bound widens with K until it hides a lost term, so large shapes get summable data.
    for shape, (dtype, options) in zip(LARGE_PRODUCTS, cycle(settings)):
        yield kind(shape, dtype, "summable", options)


def grouping() -> Iterator[Trial]:
    everything = dict.fromkeys(("global_scales", "alpha", "bias"), True)
    settings = [("float32", {}), ("bfloat16", everything), ("float32", everything), ("float32", {"alpha": True})]
    routings = ["skewed", "even", "spare"]
    for shape, routing, (dtype, options) in product(SMALL_GROUPED, routings, settings):
        yield Nvfp4GroupedTrial(shape, dtype, routing, options)
    for shape, routing, (dtype, options) in zip(LARGE_GROUPED, cycle(routings), cycle(settings)):
        yield Nvfp4GroupedTrial(shape, dtype, routing, options)


PLANS: dict[str, Callable[[], Iterator[Trial]]] = {
    "nvfp4_quantize": nvfp4_quantizing,
    "mxfp8_quantize": lambda: quantizing(Mxfp8Trial),
    "fp8_row_quantize": fp8_row_quantizing,
    "add_rmsnorm_quantize": lambda: fusing(AddRmsnormTrial),
    "swiglu_quantize": lambda: fusing(SwigluTrial),
    "mxfp4_dequantize": dequantizing,
    "fp8_block_matmul": lambda: multiplying(Fp8BlockProductTrial, [("float32", {}), ("bfloat16", {})]),
    "nvfp4_grouped_matmul": grouping,
    "nvfp4_matmul": lambda: multiplying(
        Nvfp4ProductTrial,
        [
            ("float32", {}),
            ("bfloat16", {"bias": "bfloat16"}),
            ("float32", {"bias": "float32"}),
            ("float16", {"bias": "float16"}),
            ("bfloat16", {}),
        ],
    ),
}


def trials_of(kernel: str) -> list[Trial]:
    """Small shapes come first, so a large witness means that no small one was found."""
    return sorted(PLANS[kernel](), key=lambda trial: (trial.large, math.prod(trial.shape)))
