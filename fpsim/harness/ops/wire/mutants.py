"""Wrong message encoders and decoders, and wrong collectives."""

from collections.abc import Callable
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.codec import encode
from fpsim.harness.ops.mutants import Mutant, through
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.wire import BACKWARD, FORWARD, HFP8, WireFormat, wire_format
from fpsim.wire import run_collective, wire_decode, wire_encode
from fpsim.wire.messages import field

Edit = Callable[[np.ndarray, WireFormat, np.ndarray], None]


def _encoder(name: str, fault: str, bug: str, edit: Edit, subject: str = FORWARD) -> Mutant:
    """`edit(wire rows, layout, input rows)` changes the right message in place."""

    def wrong(x: np.ndarray, codec: str, *, row_dim: int) -> np.ndarray:
        layout = wire_format(codec, row_dim)
        rows = wire_encode(x, codec, row_dim=row_dim).reshape(-1, layout.row_bytes)
        edit(rows, layout, np.pad(x.ravel().astype(np.float32), (0, -x.size % row_dim)).reshape(-1, row_dim))
        return rows.ravel()

    return Mutant(name, fault, "wire_encode", subject, bug, lambda s: SimpleNamespace(CODECS=[s], wire_encode=wrong))


def _set_multipliers(rows: np.ndarray, layout: WireFormat, m: np.ndarray) -> None:
    rows[:, layout.scales] = np.ascontiguousarray(m, "<f4").view(np.uint8)


def _dirty_padding(rows: np.ndarray, layout: WireFormat, x: np.ndarray) -> None:
    rows[:, layout.codes.stop : layout.scales.start] = 0xA5


def _reciprocal(rows: np.ndarray, layout: WireFormat, x: np.ndarray) -> None:
    _set_multipliers(rows, layout, 1 / field(rows, layout.scales))


def _no_epsilon(rows: np.ndarray, layout: WireFormat, x: np.ndarray) -> None:
    _set_multipliers(rows, layout, np.float32(HFP8[FORWARD].top) / np.abs(x).max(axis=1, keepdims=True))


def _ties_away(rows: np.ndarray, layout: WireFormat, x: np.ndarray) -> None:
    rows[:, layout.codes] = encode(x * field(rows, layout.scales), HFP8[FORWARD].element, rounding="nearest-away")


def _always_forward(rows: np.ndarray, layout: WireFormat, x: np.ndarray) -> None:
    rows[:, : layout.missing.start] = wire_encode(x, row_dim=layout.row_dim).reshape(rows.shape)[:, :-4]


def _halved_zero_rows(rows: np.ndarray, layout: WireFormat, x: np.ndarray) -> None:
    _set_multipliers(rows, layout, field(rows, layout.scales) / (2 - x.any(axis=1, keepdims=True)))


def _decoder(name: str, fault: str, bug: str, decoded: Callable[..., np.ndarray], subject: str = FORWARD) -> Mutant:
    """`decoded(wire, codec, row_dim, dtype)`."""

    def wrong(wire: np.ndarray, codec: str, *, row_dim: int, output_dtype: str = "float32") -> np.ndarray:
        return decoded(wire, codec, row_dim, WIDE_DTYPES[output_dtype])

    return Mutant(name, fault, "wire_decode", subject, bug, lambda s: SimpleNamespace(CODECS=[s], wire_decode=wrong))


def _wide(wire: np.ndarray, codec: str, row_dim: int) -> np.ndarray:
    return wire_decode(wire, codec, row_dim=row_dim)


def _under(wire: np.ndarray, codec: str, row_dim: int, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Decoded with other multipliers."""
    layout = wire_format(codec, row_dim)
    rows = wire.reshape(layout.rows_in(wire), layout.row_bytes).copy()
    _set_multipliers(rows, layout, change(field(rows, layout.scales)))
    return _wide(rows, codec, row_dim)


def _whole_rows(wire: np.ndarray, codec: str, row_dim: int, dtype: np.dtype) -> np.ndarray:
    values = _wide(wire, codec, row_dim)
    return np.pad(values, (0, -values.size % row_dim)).astype(dtype)


def _forgiving(wire: np.ndarray, codec: str, row_dim: int, dtype: np.dtype) -> np.ndarray:
    return _wide(wire[: wire.size - wire.size % wire_format(codec, row_dim).row_bytes], codec, row_dim).astype(dtype)


def _collective(name: str, fault: str, subject: str, bug: str, run: Callable[..., list[Any]]) -> Mutant:
    """`run(inputs, send, right results)`, in float32. `send(x, like)` decodes x with the scale of `like`."""

    def wrong(which: str, inputs: list[Any], codec: str, *, row_dim: int, output_dtype: str = "float32") -> list[Any]:
        def send(x: np.ndarray, like: np.ndarray | None = None) -> np.ndarray:
            wire = wire_encode(x, codec, row_dim=row_dim)
            if like is None or not like.size:
                return _wide(wire, codec, row_dim)
            first = field(wire_encode(like, codec, row_dim=row_dim)[None], wire_format(codec, row_dim).scales)
            return _under(wire, codec, row_dim, lambda m: np.full_like(m, first.item()))

        ranks = run(inputs, send, run_collective(which, inputs, codec, row_dim=row_dim))
        dtype = WIDE_DTYPES["float32" if fault == "wrong-format" else output_dtype]
        return [[x.astype(dtype) for x in held] if isinstance(held, list) else held.astype(dtype) for held in ranks]

    backend = SimpleNamespace(CODECS=[FORWARD], run_collective=wrong)
    return Mutant(name, fault, "run_collective", subject, bug, lambda _: backend)


def _gathered_with_first_scale(inputs: list[Any], send: Any, right: Any) -> list[Any]:
    return [np.concatenate([send(x, inputs[0]) for x in inputs])] * len(inputs)


def _gathered_with_own_scale(inputs: list[Any], send: Any, right: Any) -> list[Any]:
    return [np.concatenate([send(x, own) for x in inputs]) for own in inputs]


def _own_shard_unsent(inputs: list[Any], send: Any, right: Any) -> list[Any]:
    return [np.concatenate([x if x is own else send(x) for x in inputs]) for own in inputs]


def _receivers_scale(inputs: list[Any], send: Any, right: Any) -> list[Any]:
    return [[send(parts[rank], own[rank]) for parts in inputs] for rank, own in enumerate(inputs)]


def _summed_codes(inputs: list[Any], send: Any, right: Any) -> list[Any]:
    shards = zip(*(np.array_split(x, len(inputs)) for x in inputs), strict=True)
    return [reduce(np.add, (send(part, parts[0]) for part in parts)) for parts in shards]


def _owner_keeps_sum(inputs: list[Any], send: Any, right: list[Any]) -> list[Any]:
    total, owners = reduce(np.add, map(send, inputs)), np.arange(right[0].size) * len(inputs) // right[0].size
    return [np.where(owners == rank, total, x) for rank, x in enumerate(right)]


def _even_shards(inputs: list[Any], send: Any, right: Any) -> list[Any]:
    return [np.concatenate([send(np.resize(x, inputs[0].shape)) for x in inputs])] * len(inputs)


MUTANTS = [
    _collective(
        "first-ranks-scale", "rank-scale", "all_gather", "All shards get rank 0's scale.", _gathered_with_first_scale
    ),
    _collective(
        "own-scale", "rank-scale", "all_gather", "A rank reads all shards with its own scale.", _gathered_with_own_scale
    ),
    _collective("owner-keeps-sum", "rank-scale", "all_reduce", "A shard's owner skips its rounding.", _owner_keeps_sum),
    _collective("own-shard-unsent", "rank-scale", "all_gather", "A rank keeps its own wide shard.", _own_shard_unsent),
    _collective("receivers-scale", "rank-scale", "all_to_all", "The scales are not exchanged.", _receivers_scale),
    _collective("summed-codes", "rank-scale", "reduce_scatter", "Codes are summed under one scale.", _summed_codes),
    _collective("even-shards-only", "ragged", "all_gather", "Shards are taken to be of one size.", _even_shards),
    _collective(
        "collective-dtype-ignored",
        "wrong-format",
        "all_reduce",
        "The result is always float32.",
        lambda inputs, send, right: right,
    ),
    _encoder("uninitialised-row-padding", "padding", "The padding keeps old bytes.", _dirty_padding),
    _encoder("stored-reciprocal", "scale-misapplied", "The row holds 1/m.", _reciprocal),
    _encoder("no-epsilon", "zero-amax", "A zero row divides by zero.", _no_epsilon),
    _encoder("hfp8-ties-away", "rounding", "Ties go away from zero.", _ties_away),
    _encoder("direction-ignored", "wrong-format", "Gradients go in the forward format.", _always_forward, BACKWARD),
    _decoder(
        "decoded-as-forward",
        "wrong-format",
        "E5M2 gradients are read as E4M3.",
        lambda w, c, n, d: _wide(w, FORWARD, n).astype(d),
        BACKWARD,
    ),
    _decoder(
        "output-dtype-ignored", "wrong-format", "The result is always float32.", lambda w, c, n, d: _wide(w, c, n)
    ),
    _decoder(
        "decoded-through-bfloat16",
        "double-rounding",
        "Values pass through bfloat16.",
        lambda w, c, n, d: through(_wide(w, c, n)).astype(d),
    ),
    _decoder(
        "multiplier-multiplies",
        "scale-misapplied",
        "The multiplier is applied again.",
        lambda w, c, n, d: _under(w, c, n, np.reciprocal).astype(d),
    ),
    _decoder("whole-rows-only", "ragged", "A short row comes back filled out.", _whole_rows),
    _decoder("truncation-accepted", "ragged", "A part of a row is dropped in silence.", _forgiving),
]
LAWFUL = [_encoder("fbgemm-zero-rows", "", "", _halved_zero_rows)]
