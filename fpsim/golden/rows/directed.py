"""The golden cases of an operation, cut into rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fpsim.golden.cases import dequantize, quantize
from fpsim.golden.model import Case, Variant
from fpsim.golden.rows.blocks import Blocks
from fpsim.golden.rows.layout import Table
from fpsim.golden.rows.ops import F32, Blockwise, Decode, Dequantize, Encode, Quantize
from fpsim.golden.store import cast_cases, shipped
from fpsim.golden.tensors import exact_ties
from fpsim.golden.values import midpoints, random_words


def _piece(case: Case, inputs: Table) -> Case:
    """A case whose inputs are rows."""
    return replace(case, inputs=inputs, variants=())


def encode_pieces(op: Encode) -> Iterator[Case]:
    for case in cast_cases("encode", op.format):
        x, noise = case.inputs["x"], case.inputs.get("random_bits")
        if x.dtype != op.dtype:
            continue
        if noise is None:
            inputs = {"x": x[:, None]}
            if op.random_bits:
                inputs["random_bits"] = random_words(case.id, (x.size, 1), f"uint{op.random_bits}")
            yield _piece(case, inputs)
        elif 8 * noise.itemsize == op.random_bits:
            yield _piece(case, {"x": x[:, None], "random_bits": noise[:, None]})
    if op.random_bits and op.dtype != F32:
        yield _half_carries(op)


def _half_carries(op: Encode) -> Case:
    """The golden stochastic cases are float32; midpoints are exact in every source type."""
    ties = midpoints(op.format)
    ties = ties[(ties >= 2.0**-14) & (ties < 2.0**15)]
    half = 1 << (op.random_bits - 1)
    noise = np.resize(np.array([half - 1, half], f"uint{op.random_bits}"), (2 * ties.size, 1))
    inputs = {"x": np.repeat(ties, 2).astype(op.dtype)[:, None], "random_bits": noise}
    return Case("carries", "stochastic", "On a midpoint, the random bits sit just under and at the carry.", inputs)


def decode_pieces(op: Decode) -> Iterator[Case]:
    return (_piece(case, {"code": case.inputs["codes"][:, None]}) for case in cast_cases("decode", op.format))


def refitted(blocks: np.ndarray, lanes: int) -> np.ndarray:
    """Blocks repeated or cut to this length."""
    return blocks[:, np.arange(lanes) % blocks.shape[1]]


def _variant(op: Blockwise, case: Case) -> Variant:
    return next(variant for variant in case.variants if variant.options["recipe"] == op.recipe.name)


def _rows(op: Blockwise, name: str, tensor: np.ndarray, global_scale: np.ndarray | None) -> Table:
    blocks = Blocks(op.scheme, tensor.shape)
    table = {name: refitted(blocks.rows(tensor), op.lanes)}
    return table if global_scale is None else table | {"global_scale": blocks.per_row(global_scale)}


def quantize_pieces(op: Quantize) -> Iterator[Case]:
    for case in shipped().cases_or("quantize", op.scheme, quantize.scheme_cases):
        x = case.inputs["x"]
        if x.dtype == op.dtype and x.size:
            yield _piece(case, _rows(op, "x", x, _variant(op, case).outputs.get("global_scale")))
    why = "Elements under, at and over each midpoint, with scales that divide exactly."
    under, at, over = exact_ties(op.scheme, op.dtype)
    for side, blocks in (("under", under), ("over", over), ("at", at)):
        unit = {"global_scale": np.ones((len(blocks), 1), F32)} if op.scheme.two_level else {}
        yield Case(
            f"exact-ties-{side}", "rounding", why, {"x": refitted(blocks, op.lanes)} | unit, tags=(f"{side}-ties",)
        )


def dequantize_pieces(op: Dequantize) -> Iterator[Case]:
    for case in shipped().cases_or("dequantize", op.scheme, dequantize.scheme_cases):
        table = _rows(op, "codes", case.inputs["codes"], case.inputs.get("global_scale"))
        yield _piece(case, table | {"scale": case.inputs["scales"].reshape(-1, 1)})
