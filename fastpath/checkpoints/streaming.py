"""Quantizing a model's weights into the files of a checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event, Lock

import ml_dtypes
import numpy as np

import fastpath
from fastpath.checkpoints.contents import Contents, Copied, Weight
from fastpath.checkpoints.written import Written, inputs_in_words
from fpsim.checkpoints.files import CONFIG
from fpsim.checkpoints.folders import copy_into
from fpsim.checkpoints.names import fused_name
from fpsim.checkpoints.shards import Shards, Slot, write_json
from fpsim.checkpoints.writers import Planned, Writer
from fpsim.checkpoints.writers.base import usual_inputs
from fpsim.records import Packed

BAND = 1 << 23  # elements
WORKERS = 4  # so that some quantize while others wait for the disk

Show = Callable[[int, int], None]


def write_checkpoint(
    folder: Path, writer: Writer, contents: Contents, written: Written, show: Show = lambda done, total: None
) -> None:
    """Fills `folder`, and `written` with what it did. `show` is told of the bytes done and of the whole."""
    writer.check([weight.layer for weight in contents.weights])
    for weight in contents.weights:
        weight.layer = _as_declared(weight.layer, writer, written)
        for sentence in writer.cautions(weight.layer):
            written.caution(sentence, weight.layer.name)
    written.layers = [weight.layer for weight in contents.weights]

    by_shard: dict[int, list[Slot]] = defaultdict(list)
    for weight in contents.weights:
        by_shard[weight.shard] += filter(None, writer.slots(weight.layer))
    for copied in contents.copies:
        by_shard[copied.shard].append(copied.slot)
    shards = Shards(folder, [by_shard[number] for number in sorted(by_shard)], contents.metadata)
    _Stream(writer, shards, show).run(contents)
    shards.require_full()

    settings = writer.settings(written.layers, contents.exempt)
    documents = {CONFIG: contents.config | {"quantization_config": settings}, **writer.side_files(settings)}
    for name, document in documents.items():
        write_json(folder / name, document)
    for path in contents.companions:
        copy_into(folder, path)
    written.nbytes, written.carried = shards.nbytes, [path.name for path in contents.companions]


def _as_declared(layer: Planned, writer: Writer, written: Written) -> Planned:
    """With the nearest inputs that the format has for these weights."""
    if writer.declares_inputs(layer):
        return layer
    wanted = inputs_in_words(layer)
    for inputs in (None, usual_inputs(layer.scheme)):
        if writer.declares_inputs(other := replace(layer, inputs=inputs, static=False)):
            why = f"{writer.name} cannot give them {wanted} inputs"
            if layer.inputs and layer.inputs.two_level and not layer.static:
                why = "NVFP4 inputs need a calibrated scale"
            elif layer.inputs and layer.shape[1] % (width := layer.inputs.block[1] or 1):
                why = f"their rows are not whole blocks of {width}"
            written.caution(f"their inputs are declared {inputs_in_words(other)}, since {why}", layer.name)
            return other
    raise ValueError(
        f"{writer.name} holds {layer.scheme} weights only with calibrated inputs of that scheme, and {layer.name} has "
        f"{wanted} ones; write compressed-tensors, or calibrate the model with fastpath.nn"
    )


def fused_weights(weights: list[Weight]) -> list[list[Weight]]:
    """In groups that share a global scale, most of them alone."""
    groups = defaultdict(list)
    for weight in weights:
        layer = weight.layer
        shares = layer.recipe.scheme.two_level and not isinstance(weight.source, Packed)
        groups[fused_name(layer.name) if shares else layer.name, layer.shape[1], layer.recipe].append(weight)
    return list(groups.values())


class _Stream:
    def __init__(self, writer: Writer, shards: Shards, show: Show) -> None:
        self.writer, self.shards, self.show = writer, shards, show
        self.done, self.lock, self.stopped = 0, Lock(), Event()

    def run(self, contents: Contents) -> None:
        jobs = [partial(self._write_group, group) for group in fused_weights(contents.weights)]
        jobs += [partial(self._copy, copied) for copied in contents.copies]
        threads = ThreadPoolExecutor(WORKERS)
        try:
            list(threads.map(lambda job: job(), jobs))
        finally:
            self.stopped.set()
            threads.shutdown(cancel_futures=True)

    def _append(self, slot: Slot, array: np.ndarray) -> None:
        if self.stopped.is_set():
            raise InterruptedError
        self.shards.append(slot, array)
        with self.lock:
            self.done += array.nbytes
            self.show(self.done, self.shards.nbytes)

    def _copy(self, copied: Copied) -> None:
        for piece in copied.pieces():
            self._append(copied.slot, piece)

    def _write_group(self, group: list[Weight]) -> None:
        recipe = group[0].layer.recipe
        shared = None
        if recipe.scheme.two_level and not isinstance(group[0].source, Packed):
            largest = max(fastpath.amax(band).astype(band.dtype) for weight in group for band in _bands(weight))
            shared = fastpath.quantize(np.reshape(largest, (1, 1)), recipe).global_scale
        for weight in group:
            if isinstance(weight.source, Packed):
                self._write_weight(weight, iter([weight.source]))
            else:
                self._write_weight(weight, (fastpath.quantize(x, recipe, global_scale=shared) for x in _bands(weight)))

    def _write_weight(self, weight: Weight, bands: Iterator[Packed]) -> None:
        layer, slots = weight.layer, self.writer.slots(weight.layer)
        for q in bands:
            _require_finite(layer.name, q)
            scales = q.scales
            if layer.scheme != layer.recipe.scheme:
                scales = np.repeat(scales, layer.recipe.scheme.block[0] or 1, axis=0)[: q.shape[0]]
            self._append(slots.codes, q.data)
            self._append(slots.scales, _stored_as(slots.scales.dtype, scales))
            weight.global_scale = None if q.global_scale is None else np.float32(q.global_scale)
        if slots.global_scale:
            self._append(slots.global_scale, self._directed(weight.global_scale, layer.recipe.global_divides))
        if slots.input_scale and layer.inputs and layer.inputs.two_level:
            self._append(slots.input_scale, self._directed(weight.input_scale, weight.input_divides))
        elif slots.input_scale:
            self._append(slots.input_scale, np.asarray(weight.input_scale, np.float32))

    def _directed(self, global_scale: np.float32 | None, divides: bool) -> np.ndarray:
        scale = np.asarray(global_scale, np.float32)
        with np.errstate(over="ignore"):
            inverse = np.minimum(1 / scale, np.finfo(np.float32).max)
        return scale if divides == self.writer.global_divides else np.asarray(inverse)


def _bands(weight: Weight) -> Iterator[np.ndarray]:
    """Rows in whole blocks."""
    assert callable(weight.source)
    (rows, columns), height = weight.layer.shape, weight.layer.recipe.scheme.block[0]
    step = rows if height is None else max(BAND // (height * columns), 1) * height
    return (weight.source(slice(start, start + step)) for start in range(0, rows, step))


def _require_finite(name: str, q: Packed) -> None:
    """A block with NaN or infinity gets a NaN scale."""
    fmt, largest = q.recipe.scheme.scale_format, q.scales.max()
    if largest == fmt.nan_code if fmt else not np.isfinite(largest):
        raise ValueError(f"cannot quantize {name}: its weight holds NaN or infinity")


def _stored_as(dtype: str, scales: np.ndarray) -> np.ndarray:
    if dtype == "BF16":  # which the dialect has rounded them to, unless they would have become zero
        return np.maximum(scales, ml_dtypes.finfo(ml_dtypes.bfloat16).smallest_subnormal).astype(ml_dtypes.bfloat16)
    return scales.astype(ml_dtypes.float8_e8m0fnu) if dtype == "F8_E8M0" else scales
