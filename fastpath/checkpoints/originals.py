"""Quantizing a float checkpoint with no calibration, and with no more of the model than its names and shapes."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fastpath.checkpoints.contents import Contents, Copied, Weight, sparing
from fastpath.checkpoints.streaming import Show, write_checkpoint
from fastpath.checkpoints.written import Written
from fpsim.checkpoints import Checkpoint, names
from fpsim.checkpoints.files import Files, Source, open_files
from fpsim.checkpoints.folders import companions, new_folder, require_unused
from fpsim.checkpoints.shards import Slot
from fpsim.checkpoints.stored import Stored
from fpsim.checkpoints.writers import Planned, Writer, writer_for
from fpsim.checkpoints.writers.base import usual_inputs
from fpsim.records import RecipeLike, Scheme, get_recipe

PIECE = 16 << 20  # bytes of a tensor that is copied
# A head that is tied to the embedding is in no file, and loaders build it all the same.
_TIED_HEADS = {
    "bert": "cls.predictions.decoder",
    "distilbert": "vocab_projector",
    "roberta": "lm_head.decoder",
    "xlm-roberta": "lm_head.decoder",
    "whisper": "proj_out",
}


def quantize_checkpoint(
    original: Source,
    out: Source,
    recipe: RecipeLike,
    *,
    to: str | None = None,
    ignore: Iterable[str] = (),
    weight_only: bool = False,
    show: Show = lambda done, total: None,
) -> Written:
    """Writes the model at `original`, a folder, index, file or Hub id, to the new folder `out`.

    `ignore` has names, globs or `re:` patterns of layers to leave in float. `show` gets the bytes done and the whole.
    """
    writer, out = writer_for(to, get_recipe(recipe)), Path(out).expanduser()
    recipe, ignored = writer.recipe_of(recipe), names.Patterns(ignore)
    writer.check([Planned("", recipe, (0, 0), "")])
    require_unused(out)
    files = _float_model(original)
    written, contents = Written(out, writer.name), Contents(files.config, metadata=files.metadata)
    if files.config or Path(original).is_dir():  # a lone file's neighbours are no part of it
        if out.resolve().is_relative_to(files.folder.resolve()):
            raise ValueError(f"{out} is inside {original}, which is never changed; name a folder outside it")
        contents.companions, staying = companions(files.folder)
        read = {tensor.path for tensor in files.tensors.values()}
        written.left_behind = [path.name for path in staying if path not in read and path.suffix != ".json"]
        for path in sorted(files.folder.iterdir()):
            if not path.exists():
                written.caution("links to nothing, so it is not copied", path.name)

    reasons = _reasons_for_float(files, recipe.scheme, ignored)
    shards = {path: number for number, path in enumerate(sorted({t.path for t in files.tensors.values()}))}
    inputs = None if weight_only else usual_inputs(recipe.scheme)
    for tensor in sorted(files.tensors.values(), key=lambda tensor: names.natural(tensor.name)):
        name, shard = tensor.name.removesuffix(".weight"), shards[tensor.path]
        if (reason := reasons.get(tensor.name, "")) is None:
            layer = Planned(name, recipe, (tensor.shape[0], tensor.shape[1]), tensor.dtype, inputs)
            contents.weights.append(Weight(layer, partial(_rows, tensor), shard))
            continue
        slot = Slot(tensor.name, tensor.dtype, tensor.shape)
        contents.copies.append(Copied(slot, partial(tensor.pieces, PIECE), shard))
        if reason:
            written.in_float.setdefault(reason, []).append(name)
            contents.exempt.append(name if name != tensor.name else names.parent(name) or name)
    if not contents.weights:
        why = "; ".join(f"{names.patterns(left)}: {reason}" for reason, left in written.in_float.items())
        raise ValueError(f"{original} has no layer that can be quantized to {recipe.scheme}: {why or 'no matrix'}")
    _keep_inputs_alike(contents.weights, writer, written)
    head = _TIED_HEADS.get(str(files.config.get("model_type")), "lm_head")
    contents.exempt = sparing([head, *contents.exempt], [weight.layer.name for weight in contents.weights])
    with new_folder(out) as draft:
        write_checkpoint(draft, writer, contents, written, show)
    return written


def _keep_inputs_alike(weights: list[Weight], writer: Writer, written: Written) -> None:
    """A config for all linear layers at once depends on no loader's names for them."""
    layers = [weight.layer for weight in weights]
    width = layers[0].inputs.block[1] if layers[0].inputs else None
    if ragged := [layer for layer in layers if layer.shape[1] % (width or 1) and not writer.declares_inputs(layer)]:
        for layer in ragged:
            written.caution(f"their rows are not whole blocks of {width}, so all layers get float inputs", layer.name)
        for weight in weights:
            weight.layer = replace(weight.layer, inputs=None)


def _float_model(original: Source) -> Files:
    files = open_files(original)
    if files.is_gguf:
        raise ValueError(f"{original} is a GGUF file, and only safetensors models can be quantized")
    if files.flaws:
        raise ValueError(f"the index of {original} is at odds with its shards: {files.flaws[0]}")
    checkpoint = Checkpoint(files)
    if checkpoint.exporter.settings or any(checkpoint.exporter.part(n, checkpoint.exporter.scales) for n in checkpoint):
        raise ValueError(f"{original} is quantized already, by {checkpoint.exporter.name}; start from its float model")
    return files


def _rows(tensor: Stored, rows: slice) -> np.ndarray:
    return np.require(tensor.read()[rows], requirements="A")


def _reasons_for_float(files: Files, scheme: Scheme, ignored: names.Patterns) -> dict[str, str | None]:
    """For each tensor of two or more long axes, why it stays in float, or None."""
    matrices = [t for t in files.tensors.values() if t.dtype[0] in "FB" and t.dtype != "BOOL" and len(t.shape) > 1]
    matrices = [t for t in matrices if t.name.endswith(".weight") or sum(size > 1 for size in t.shape) > 1]
    layers = [tensor.name.removesuffix(".weight") for tensor in matrices]
    for entry in ignored.entries:
        if not any(map(names.Patterns([entry]).match, layers)):
            raise ValueError(
                f"no layer matches {entry!r}, which is to be ignored; they are {names.patterns(layers, 9)}"
            )
    reasons = {tensor.name: _reason(tensor, files, scheme, ignored) for tensor in matrices}
    for group in names.fused_groups(layers):
        members = [f"{name}.weight" for name in group]
        if any(reasons.get(member) for member in members):
            for member in (member for member in members if reasons.get(member, "") is None):
                reasons[member] = "loaders fuse them with a layer that stays in float"
    return reasons


def _reason(tensor: Stored, files: Files, scheme: Scheme, ignored: names.Patterns) -> str | None:
    name, config = tensor.name.removesuffix(".weight"), files.config
    if ignored.match(name):
        return "ignored, as asked"
    if len(tensor.shape) == 3 and "expert" in name:
        return "experts in one stack, which these formats hold only one by one"
    if len(tensor.shape) != 2 or name == tensor.name or not tensor.size or "norm" in names.leaf(name).lower():
        return "not linear layers"
    if names.is_embedding(name) or names.is_head(name) or names.is_router(name):
        return "embeddings, heads and routers are not quantized"
    if names.stores_transposed(str(config.get("model_type")), tensor.name, 2):
        return "Conv1D layers, which loaders do not quantize"
    if tensor.dtype not in ("F32", "F16", "BF16"):
        return f"stored as {tensor.dtype}"
    if scheme.scale_format and tensor.shape[1] % (width := scheme.block[1] or 1):
        return f"their rows are not whole blocks of {width}"
    return None
