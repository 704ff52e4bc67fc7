"""Cases for grouped_mm. All are summable: sums take 14 bits, an expert's global scale 3 more, and alpha 5."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

import numpy as np

from fpsim.golden.cases.products import Pair, stored_operands, widest_block
from fpsim.golden.cases.sizes import MOST_TERMS, summable_side
from fpsim.golden.grouped import GroupedProblem
from fpsim.golden.model import Case, Variant
from fpsim.golden.values import random_words
from fpsim.matmul import grouped_mm
from fpsim.matmul.rounding import lead
from fpsim.records import get_recipe
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.groups import ALONG_K, BY_ENDS, GROUPINGS

# Along K, a size below this counts blocks and not columns, so that small groups still differ.
FEW_BLOCKS = 8
# Up to this K, scales may spread over three octaves and leave the sums exact.
SHORT_K = 400
FILED_PAIRS = {
    **{name: (name, name) for name in ("nvfp4", "mxfp4", "mxfp8-e4m3", "fp8-e4m3fn-row", "fp8-e4m3fn-tensor")},
    "fp8-e4m3fn-128x128": ("fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128"),
}
FILED_MIXED_PAIR = ("fp8-e4m3fn-1x128", "mxfp4")


@dataclass(frozen=True)
class Groups:
    """Makes the problems of one pair and grouping, with N, K and the groups rounded up to what a backend takes."""

    pair: Pair
    grouping: str = BY_ENDS
    n_multiple: int = 1
    k_multiple: int = 1
    group_multiple: int = 1

    @property
    def width(self) -> int:
        return widest_block(self.pair) or 32

    def problem(
        self, name: str, catches: str, why: str, sizes: Sequence[int], n: int = 4, k: int = 0, spare: int = 0
    ) -> GroupedProblem:
        """Unless it is given, K is two blocks."""
        n, k, multiple = _up(n, self.n_multiple), _up(k or 2 * self.width, self.k_multiple), self.group_multiple
        shapes: tuple[tuple[int, ...], ...]
        if self.grouping == ALONG_K:
            step = lcm(multiple, self.k_multiple, *(recipe.scheme.block[1] or 1 for recipe in self.pair))
            sizes = [size * step if size < FEW_BLOCKS else _up(size, step) for size in sizes]
            shapes, k = ((_up(min(n - 1, 131), self.n_multiple), sum(sizes)), (n, sum(sizes))), max(sizes)
        else:
            if self.grouping == BY_ENDS:
                sizes, spare = [_up(size, multiple) for size in sizes], _up(spare, multiple)
            shapes = (sum(sizes), k), (len(sizes), n, k)
        octaves, stride = 3 if k <= SHORT_K else 2, -(-k // MOST_TERMS) + 1 | 1 if k > MOST_TERMS else 1
        a, b = (
            summable_side(recipe, side, shape, f"grouped/{name}", octaves, stride)
            for side, (recipe, shape) in enumerate(zip(self.pair, shapes, strict=True))
        )
        return GroupedProblem(name, catches, why, a, b, tuple(sizes), self.grouping, spare, multiple)

    def plainest(self) -> GroupedProblem:
        return self.problem("groups", "wrong-group", "Groups of unequal sizes, one of a single row.", (2, 3, 1))

    def with_empty_groups(self) -> GroupedProblem:
        why = "Empty groups first, in a row and last. Along K they give zeros."
        return self.problem("empty", "wrong-group", why, (0, 2, 0, 0, 3, 1, 0))

    def small(self) -> Iterator[GroupedProblem]:
        """Those that are small enough for vector files, simplest first."""
        yield self.plainest()
        yield (empty := self.with_empty_groups())
        if self.grouping != ALONG_K:
            yield self.problem("spare", "unwritten", "Rows in no group, which give zeros.", (3, 0, 2), spare=3)
        if (scaled := with_global_scales(empty)) is not empty:
            why = "Each expert has a global scale of its own."
            yield replace(scaled, name="global-scales", catches="scale-shared", why=why)
        yield with_alpha(empty)
        yield with_bias(empty)
        yield with_bias(with_alpha(empty), "bfloat16").but(out_dtype="bfloat16")

    def gate_and_up(self) -> GroupedProblem:
        why = "The gate and the up half of each expert have an alpha of their own."
        problem = self.problem("gate-up", "scale-shared", why, (2, 0, 1), n=_up(4, 2 * self.n_multiple))
        return problem.but(alpha=_alphas(6).reshape(3, 2))

    def long_alphas(self) -> GroupedProblem:
        why = "One term an output, under alphas of 16 bits, which a narrow copy would lose."
        problem = self.problem("long-alphas", "unrounded-scale", why, (1, 2, 1))
        kept = np.isin(np.arange(problem.a.shape[1]), problem.starts if problem.along_k else 2)
        problem = replace(problem, a=replace(problem.a, codes=problem.a.codes * kept))
        return problem.but(alpha=np.array([0xA57B, 0xD181, 0xF3F5], np.float32) / 2**16)

    def over_tiles(self) -> GroupedProblem:
        why = (
            "Groups that end before, on and after the edge of a tile; the last tiles of N and of the scales are short."
        )
        sizes, k = (127, 1, 130, 0, 128, 65, 3, 257, 9), min(5 * self.width, 384)
        return self.problem("tiles", "scale-index", why, sizes, 138, k, spare=70)

    def seeded(self) -> Iterator[GroupedProblem]:
        yield self.over_tiles()
        sizes = np.append(random_words("grouped/many", (255,), "uint8") % 4, 2).tolist()
        yield self.problem("256-experts", "wrong-group", "Many experts, with a few rows or none.", sizes)
        yield self.problem("thousands", "unwritten", "Thousands of rows beside one.", (1, 4133, 0, 1, 1100), n=8)

    def shapes(self) -> list[tuple[int, int, int, int]]:
        """M, N, K and E: decodes, batches and prefills."""
        width = self.width
        decode = [(8, 72, 4096 + width, 8), (48, 2056, width, 8), (13, 24, 2048 + 21, 32)]
        batch = [(300, 520, 512 + width, 6), (1031, 40, 1024 + 45, 16), (2500, 24, 2 * width, 384)]
        return [*decode, *batch, (9001, 264, 2 * width, 5), (70001, 8, width, 3)]

    def sized(self, name: str, shape: tuple[int, ...]) -> GroupedProblem:
        """Tokens go to experts unevenly, as a router sends them. The last expert always gets some."""
        m, n, k, experts = shape
        shares = (random_words(f"grouped/{shape}", (experts,), "uint8") % 8) ** 2.0
        shares[-1] += 9
        sizes = np.diff(np.ceil(m * shares.cumsum() / shares.sum()).astype(int), prepend=0).tolist()
        return self.problem(name, "wrong-group", "The sizes of real models.", sizes, n, k, spare=5)


def _up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _alphas(count: int) -> np.ndarray:
    """With an odd period, so that an index that wraps at a power of two finds another value."""
    index = np.arange(count)
    return np.ldexp(np.array([11, 13, 9, 17, 15])[index % 5], -5 - index // 5 % 3).astype(np.float32)


def with_alpha(problem: GroupedProblem) -> GroupedProblem:
    return problem.but(alpha=_alphas(len(problem.sizes)))


def with_global_scales(problem: GroupedProblem) -> GroupedProblem:
    """One for each expert, if b can have that. Divisors are powers of two, whose reciprocals are exact."""
    b, index = problem.b, np.arange(len(problem.sizes))
    if b.global_scale is None or problem.along_k or b.recipe.scheme.global_per_row:
        return problem
    factors = 2 ** (index % 7) if b.recipe.global_divides else np.array([3, 5, 7])[index % 3] << index // 3 % 3
    return replace(problem, b=replace(b, global_scale=(b.global_scale * factors).astype(np.float32)))


def with_bias(problem: GroupedProblem, dtype: str = "float32") -> GroupedProblem:
    """One for each expert, a little smaller than its outputs. It comes last, as it is fitted to them."""
    experts, n = len(problem.sizes), problem.b.shape[-2]
    peaks = np.array([np.abs(problem.wide[problem.place(expert)]).max(initial=0) or 1 for expert in range(experts)])
    steps = np.resize([101, -67, 83, 127, -113, 71, -97], experts + n)[np.add.outer(np.arange(experts), np.arange(n))]
    return problem.but(bias=np.ldexp(steps, lead(peaks)[:, None] - 9).astype(WIDE_DTYPES[dtype]))


def _filed(subject: str, pair: Sequence[str], groupings: Sequence[str], prefix: str = "") -> Iterator[Case]:
    by_name = defaultdict(list)
    for grouping in groupings:
        groups = Groups((get_recipe(pair[0]), get_recipe(pair[1])), grouping)
        for problem in [*groups.small(), groups.gate_and_up(), groups.long_alphas()]:
            if grouping == BY_ENDS or problem.name in ("empty", "spare"):
                by_name[f"{prefix}{grouping}.{problem.name}"].append(problem)
    for name, problems in by_name.items():
        first = problems[0]
        a, index, _ = first.arranged()
        arguments: list[dict[str, Any]] = [problem.options for problem in problems]
        variants = tuple(Variant(given, {"out": grouped_mm(a, first.b, **index, **given)}) for given in arguments)
        yield Case(
            f"grouped_mm/{subject}/{name}", first.catches, first.why, stored_operands(a, first.b) | index, variants
        )


def cases() -> Iterator[Case]:
    for subject, pair in FILED_PAIRS.items():
        yield from _filed(subject, pair, GROUPINGS)
    yield from _filed(FILED_MIXED_PAIR[1], FILED_MIXED_PAIR, [BY_ENDS], "mixed-widths.")
