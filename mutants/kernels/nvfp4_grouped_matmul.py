"""A mixture of experts' NVFP4 product: groups by their ends, scales swizzled group by group, and an alpha an expert."""

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

from fpsim import Packed

RECIPES = ["nvfp4"]
LAYOUT = "swizzled"
GROUP_LAYOUTS = ["row-groups"]
GLOBAL_SCALE = "multiply"
ACCUMULATOR_BITS = 24

BLOCK = 16
TILE_ROWS = 128
TILE_COLUMNS = 256
TILE_DEPTH = 1024
DECODE_TOKENS = 64
SM_COUNT = 132
STREAM_ROWS = 2048
STREAM_TILE_ROWS = 1024

E2M1 = np.arange(16, dtype=np.uint8).view(float4_e2m1fn).astype(np.float32)
PAIRS = np.stack([np.tile(E2M1, 16), E2M1.repeat(16)], axis=1)
E4M3 = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


class Problem:
    """One expert's operands, as the pointers that a setup kernel would write."""

    def __init__(self, a: Packed, b: Packed, expert: int, start: int, end: int, scale_row: int) -> None:
        self.k = a.shape[1]
        self.scale_pitch = cdiv(self.k, 4 * BLOCK) * 4
        self.a, self.a_scales = a.data[start:end], a.scales[scale_row * self.scale_pitch :]
        self.b, self.b_scales = b.data[expert], b.scales[expert]
        self.start, self.rows = start, end - start

    def load(self, data: np.ndarray, scales: np.ndarray, top: int, height: int, first: int, stop: int) -> np.ndarray:
        codes = data[top : top + height, first // 2 : (stop + 1) // 2]
        row = top + np.arange(len(codes))[:, None]
        block = np.arange(first // BLOCK, cdiv(stop, BLOCK))
        offsets = (
            row // 128 * 128 * self.scale_pitch + row % 32 * 16 + row % 128 // 32 * 4 + block // 4 * 512 + block % 4
        )
        factors = E4M3[scales[offsets]].repeat(BLOCK, axis=1)
        return PAIRS.take(codes, axis=0).reshape(len(codes), -1)[:, : stop - first] * factors[:, : stop - first]

    def tile(self, top: int, left: int) -> np.ndarray:
        parts = []
        for first in range(0, self.k, TILE_DEPTH):
            stop = min(first + TILE_DEPTH, self.k)
            tokens = self.load(self.a, self.a_scales, top, TILE_ROWS, first, stop)
            parts.append(tokens @ self.load(self.b, self.b_scales, left, TILE_COLUMNS, first, stop).T)
        return np.sum(parts, axis=0)


def make_problems(a: Packed, b: Packed, ends: np.ndarray) -> list[Problem]:
    problems, start, scale_row = [], 0, 0
    for expert, end in enumerate(ends.tolist()):
        problems.append(Problem(a, b, expert, start, end, scale_row))
        scale_row += cdiv(end - start, 128) * 128
        start = end
    return problems


def decode_kernel(problems: list[Problem], sums: np.ndarray) -> None:
    """So few tokens that each group is one tile high. Only the experts that have any are visited."""
    for problem in [problem for problem in problems if problem.rows > 0]:
        for left in range(0, sums.shape[1], TILE_COLUMNS):
            sums[problem.start : problem.start + problem.rows, left : left + TILE_COLUMNS] = problem.tile(0, left)


def persistent_kernel(problems: list[Problem], sums: np.ndarray) -> None:
    """Each multiprocessor walks the tiles of all the groups, and finds a tile's group from the running totals."""
    across = cdiv(sums.shape[1], TILE_COLUMNS)
    totals = np.cumsum([0] + [cdiv(problem.rows, TILE_ROWS) * across for problem in problems])
    for program in range(SM_COUNT):
        for tile in range(program, totals[-1], SM_COUNT):
            expert = np.searchsorted(totals, tile, side="right") - 1
            problem, local = problems[expert], tile - totals[expert]
            top, left = local // across * TILE_ROWS, local % across * TILE_COLUMNS
            first, height = problem.start + top, min(TILE_ROWS, problem.rows - top)
            sums[first : first + height, left : left + TILE_COLUMNS] = problem.tile(top, left)


def streaming_kernel(problems: list[Problem], sums: np.ndarray) -> None:
    """For a prefill: decodes an expert's weights once, and streams its tokens past them."""
    for problem in problems:
        weights = problem.load(problem.b, problem.b_scales, 0, sums.shape[1], 0, problem.k)
        for step in range(cdiv(problem.rows, STREAM_TILE_ROWS)):
            top = step * STREAM_TILE_ROWS
            tokens = problem.load(problem.a, problem.a_scales, top, STREAM_TILE_ROWS, 0, problem.k)
            sums[problem.start + top : problem.start + top + len(tokens)] = tokens @ weights.T


def grouped_mm(
    a: Packed,
    b: Packed,
    ends: np.ndarray,
    *,
    alpha: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    out_dtype: str = "float32",
) -> np.ndarray:
    if out_dtype not in ("float32", "bfloat16"):
        raise NotImplementedError(f"{out_dtype} output")
    experts, problems = b.shape[0], make_problems(a, b, ends)
    sums = np.zeros((a.shape[0], b.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        if a.shape[0] <= DECODE_TOKENS:
            decode_kernel(problems, sums)
        elif a.shape[0] // experts >= STREAM_ROWS:
            streaming_kernel(problems, sums)
        else:
            persistent_kernel(problems, sums)
        factors = np.broadcast_to(a.global_scale * b.global_scale, experts)
        if alpha is not None:
            factors = factors * alpha
        for expert, problem in enumerate(problems):
            rows = sums[problem.start : problem.start + problem.rows]
            rows *= factors[expert]
            if bias is not None:
                rows += bias[expert].astype(np.float32)
        return sums.astype(bfloat16 if out_dtype == "bfloat16" else np.float32)
