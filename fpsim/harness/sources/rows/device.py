"""A device that answers rows, as the functions and declarations of a backend."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.blocks import padded
from fpsim.codec import encode
from fpsim.golden.rows.blocks import Blocks
from fpsim.golden.rows.layout import Table
from fpsim.golden.rows.ops import Blockwise, Decode, Dequantize, Dot, Encode, Op, Quantize
from fpsim.harness.sources.declarations import subject_name
from fpsim.records import Packed, Quantized, Recipe, get_format, get_recipe, get_unit
from fpsim.records.arguments import wide_dtype
from fpsim.records.dots import Dots, check_dots

# Given an operation and at least one row of inputs, the output columns.
Device = Callable[[Op, Table], Table]


class _Calls:
    def __init__(self, ops: Sequence[Op], device: Device) -> None:
        self.ops, self.device = ops, device

    def _run(self, op: Op, inputs: Table) -> Table:
        if not inputs[op.inputs[0].name].size:
            raise NotImplementedError("empty tensors, which make no rows")
        return self.device(op, inputs)

    def _listed(self, op: Encode | Decode) -> Op:
        if op not in self.ops:
            raise NotImplementedError(f"{op.name} with formats or policies that the program does not list")
        return op

    def encode(
        self,
        x: np.ndarray,
        format: str,
        *,
        rounding: str = "nearest-even",
        overflow: str = "saturate",
        random_bits: np.ndarray | None = None,
    ) -> np.ndarray:
        noise = {} if random_bits is None else {"random_bits": random_bits.reshape(-1, 1)}
        op = Encode(
            x.dtype, get_format(format), rounding, overflow, 0 if random_bits is None else 8 * random_bits.itemsize
        )
        return self._run(self._listed(op), {"x": x.reshape(-1, 1)} | noise)["code"].reshape(x.shape)

    def decode(self, codes: np.ndarray, format: str) -> np.ndarray:
        op = self._listed(Decode(get_format(format)))
        return self._run(op, {"code": codes.reshape(-1, 1)})["value"].reshape(codes.shape)

    def _for_blocks(self, kind: type, recipe: str | Recipe, dtype: np.dtype, blocks: Blocks) -> Any:
        """The listed operation for this recipe. Another dialect stands in only for one that the user alone names."""
        ops = [op for op in self.ops if isinstance(op, Blockwise) and op.scheme == blocks.scheme]
        same_bits = [op for op in ops if op.recipe == get_recipe(recipe)]
        same_name = [op for op in ops if isinstance(recipe, str) and subject_name(op.subject) == subject_name(recipe)]
        ops = [op for op in same_name or same_bits or ops if isinstance(op, kind) and op.dtype == dtype]
        if not ops:
            raise NotImplementedError(f"{dtype} with a recipe for which the program does not list it")
        if not (ops := [op for op in ops if op.lanes >= blocks.size]):
            raise NotImplementedError("blocks that are longer than the program's rows")
        return min(ops, key=lambda op: (":" not in op.subject, op.lanes))

    def quantize(self, x: np.ndarray, recipe: str, *, global_scale: np.ndarray | None = None) -> Quantized:
        blocks = Blocks(scheme := get_recipe(recipe).scheme, x.shape)
        op = self._for_blocks(Quantize, recipe, x.dtype, blocks)
        if scheme.two_level and global_scale is None:
            raise NotImplementedError("a row carries its global scale, so the caller must give one")
        rows = blocks.rows(x)
        given = {} if global_scale is None else {"global_scale": blocks.per_row(global_scale)}
        got = self._run(op, {"x": padded(rows, (len(rows), op.lanes))} | given)
        scales = got["scale"].reshape(scheme.scales_shape(x.shape))
        return Quantized(blocks.tensor(got["codes"]), scales, global_scale, recipe)

    def dequantize(self, q: Quantized | Packed, dtype: str = "float32") -> np.ndarray:
        q = q.unpack() if isinstance(q, Packed) else q
        blocks = Blocks(q.recipe.scheme, q.shape)
        op = self._for_blocks(Dequantize, q.recipe, wide_dtype(dtype), blocks)
        rows = blocks.rows(q.codes)
        given = {} if q.global_scale is None else {"global_scale": blocks.per_row(q.global_scale)}
        inputs = {"codes": padded(rows, (len(rows), op.lanes)), "scale": q.scales.reshape(-1, 1)} | given
        return blocks.tensor(self._run(op, inputs)["values"])

    def dot(
        self,
        a: np.ndarray,
        b: np.ndarray,
        a_format: str,
        b_format: str,
        *,
        c: np.ndarray | None = None,
        unit: str | None = None,
        accumulator: str = "float32",
        a_scales: np.ndarray | None = None,
        b_scales: np.ndarray | None = None,
        scale_format: str | None = None,
    ) -> np.ndarray:
        """A sum longer than a row is a chain of rows, each taking the last one's result as its addend."""
        dots = check_dots(a, b, a_format, b_format, c, None, accumulator, a_scales, b_scales, scale_format)
        op, k = self._for_dots(dots, unit), dots.a.shape[-1]
        if unit and (record := get_unit(unit)) and k > op.lanes and op.lanes % record.group:
            raise NotImplementedError("sums that are longer than a row, where a chain of rows would split a group")
        steps, total = -(-k // op.lanes), dots.c.reshape(-1, 1)
        inputs = {
            side: _filled(codes, total.size, steps * op.lanes, 0) for side, codes in (("a", dots.a), ("b", dots.b))
        }
        for name, scales in (("a_scales", dots.a_scales), ("b_scales", dots.b_scales)) if op.scale_format else ():
            inputs[name] = _filled(scales, total.size, steps * op.lanes // op.block, encode(1.0, op.scale_format))
        for step in range(steps):
            part = {name: array.reshape(total.size, steps, -1)[:, step] for name, array in inputs.items()}
            total = self._run(op, part | {"c": total})["out"]
        return total.reshape(dots.shape)

    def _for_dots(self, dots: Dots, unit: str | None) -> Dot:
        """A device with scales also does unscaled sums, under scales of 1."""
        ops = []
        for op in self.ops:
            if isinstance(op, Dot) and unit in (None, op.unit):
                scaled = {} if dots.a_scales is None else {"scale_format": dots.scale_format, "block": dots.block}
                asked = replace(op, a_format=dots.a_format, b_format=dots.b_format, dtype=dots.c.dtype, **scaled)  # type: ignore[arg-type]
                if asked == op:
                    ops.append(op)
        if not ops:
            raise NotImplementedError("dot with formats, scales or an accumulator that the program does not list")
        return min(ops, key=lambda op: op.block)


def _filled(array: np.ndarray | None, rows: int, columns: int, filler: Any) -> np.ndarray:
    whole = np.full((rows, columns), filler, np.uint8)
    if array is not None:
        whole[:, : array.shape[-1]] = array.reshape(rows, -1)
    return whole


def _is_a_function(op: Op) -> bool:
    """Whether it does what a function of a backend does. The others are checked on their rows alone."""
    if isinstance(op, Dot):
        return op.addend and not (op.ftz or op.daz) and isinstance(op.unit, str)
    return isinstance(op, Encode | Decode | Blockwise)


def row_backend(listed: Sequence[Op], device: Device) -> SimpleNamespace:
    calls = _Calls(ops := list(filter(_is_a_function, listed)), device)
    casts = [op.format for op in ops if isinstance(op, Encode | Decode)]
    dots, blockwise = [op for op in ops if isinstance(op, Dot)], [op for op in ops if isinstance(op, Blockwise)]
    backend = SimpleNamespace(
        FORMATS=casts + [op.a_format for op in dots],
        RECIPES=[op.subject for op in blockwise],
        DTYPES=list(dict.fromkeys(op.dtype.name for op in ops if isinstance(op, Encode | Quantize))),
        MATRIX_UNITS=list(dict.fromkeys(op.unit for op in dots if op.unit != "exact")),
        ROW_OPS=list(listed),
        answer_rows=device,
        DEVICE="an external program",
        MAX_ELEMENTS=1 << 16,  # a row is one block, whatever the tensor's shape, and simulators are slow
        **{op.name: getattr(calls, op.name) for op in ops},
    )
    if any(op.scheme.two_level for op in blockwise) and len({op.recipe.global_divides for op in blockwise}) == 1:
        backend.GLOBAL_SCALE = "divide" if blockwise[0].recipe.global_divides else "multiply"
    return backend
