"""A converted model as a checkpoint."""

import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastpath.checkpoints.contents import Contents, Copied, Weight, sparing
from fastpath.checkpoints.streaming import fused_weights, write_checkpoint
from fastpath.checkpoints.written import Written
from fastpath.nn import operands, trained
from fastpath.nn.blockwise import BlockwiseQuantLinear
from fastpath.nn.conversion import weighted_modules
from fastpath.nn.linear import Quantizing
from fastpath.nn.packed import PackedLinear
from fastpath.operators.tracing import is_distributed
from fpsim.checkpoints.files import CONFIG, Source
from fpsim.checkpoints.folders import companions, new_folder
from fpsim.checkpoints.names import fused_groups, patterns
from fpsim.checkpoints.shards import Slot
from fpsim.checkpoints.writers import Planned, writer_for
from fpsim.records import Packed, get_recipe
from fpsim.records.arguments import to_numpy
from fpsim.records.training import FLOAT

SHARD_BYTES = 5 * 10**9
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.bool: "BOOL",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.complex64: "C64",
}


def save(
    model: nn.Module, out: Source, *, to: str | None = None, dtype: torch.dtype | None = None, tokenizer: Any = None
) -> Written:
    """Writes the model to the new folder `out`, in compressed-tensors, modelopt or fp8, and gives an account of it.

    Each layer is stored in its own recipe, and the other tensors in `dtype` if one is given. A transformers model
    brings its config, and the files of the folder that it was loaded from. It warns where the checkpoint will not
    compute what the model does.
    """
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper, whose name is in no checkpoint
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    layers = {name: layer for name, layer in model.named_modules(remove_duplicate=False) if _is_quantized(layer)}
    if not layers or "" in layers:
        raise ValueError(f"this {type(model).__name__} holds no layer that runs quantized; see fastpath.nn.convert")
    state = model.state_dict()
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta or is_distributed(tensor):
            raise ValueError(f"{name} is sharded, offloaded or no tensor; save a model whose whole state is in memory")
    weights = [_weight(name, layer) for name, layer in layers.items()]
    writer = writer_for(to, weights[0].layer.recipe)
    written = Written(Path(out).expanduser(), writer.name)
    contents = Contents(_config(model, dtype), weights, list(_copies(state, layers, dtype)))
    _account_for_floats(model, layers, contents, written)
    _account_for_groups(model, layers, weights, written)
    _share_out(contents)
    if (folder := _folder_of(model)) is not None:
        contents.companions = companions(folder)[0]

    with new_folder(written.folder) as draft:
        write_checkpoint(draft, writer, contents, written)
        trained.write(draft, {w.layer.name: trained.entry_of(layers[w.layer.name], w) for w in weights})
        for extra in (getattr(model, "generation_config", None), tokenizer):
            if extra is not None:
                extra.save_pretrained(draft)
        written.carried = [path.name for path in companions(draft)[0]]
    for sentence, names in written.cautions.items():
        warnings.warn(f"save: {patterns(names)}: {sentence}", stacklevel=2)
    return written


def _is_quantized(layer: nn.Module) -> bool:
    return layer.enabled if isinstance(layer, Quantizing) else isinstance(layer, PackedLinear | BlockwiseQuantLinear)


def _weight(name: str, layer: Any) -> Weight:
    source: Any
    if isinstance(layer, Quantizing):
        matrix = layer.matrix.detach()
        source, shape, dtype = partial(_rows, matrix), matrix.shape, matrix.dtype
    else:
        shape, dtype = (layer.out_features, layer.in_features), torch.float32
        if isinstance(layer, PackedLinear):
            parts = layer.codes, layer.stored("scales"), layer.stored("global_scale")
        else:
            parts = layer.weight.view(torch.uint8), layer.scale, None
        data, scales, global_scale = (None if part is None else to_numpy(part) for part in parts)
        source = Packed(data, scales, global_scale, get_recipe(layer.recipe), shape)
    recipe, inputs = get_recipe(layer.recipe), None if layer.input_recipe == FLOAT else get_recipe(layer.input_recipe)
    if recipe.scheme.scale_format and shape[1] % (width := recipe.scheme.block[1] or 1):
        raise ValueError(
            f"{name} has {shape[1]} inputs, and checkpoints need whole blocks of {width}; leave it in float"
        )
    scale = _input_scale(layer, dtype)
    scheme = inputs.scheme if inputs else None
    planned = Planned(name, recipe, (shape[0], shape[1]), DTYPES[dtype], scheme, scale is not None)
    return Weight(planned, source, 0, scale, bool(inputs and inputs.global_divides))


def _rows(matrix: Tensor, rows: slice) -> np.ndarray:
    return to_numpy(matrix[rows])


def _input_scale(layer: Any, dtype: torch.dtype) -> np.float32 | None:
    amax, scale = trained.static_inputs(layer)
    if amax is not None:
        scale = operands.quantized(torch.zeros(1, 1, dtype=dtype), layer.input_recipe, static_amax=amax)[-1]
    return None if scale is None else np.float32(scale.item())


def _copies(state: dict[str, Tensor], layers: dict[str, Any], dtype: torch.dtype | None) -> Iterator[Copied]:
    """Of tied tensors only the first, as transformers saves them."""
    owned = {f"{name}.{key}" for name, layer in layers.items() for key in layer.state_dict()}
    kept = {name: tensor for name, tensor in state.items() if name not in owned and not name.endswith(".input_amax")}
    kept |= {f"{name}.bias": layer.bias.detach() for name, layer in layers.items() if layer.bias is not None}
    seen = set()
    for name, tensor in kept.items():
        if (place := (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())) in seen and tensor.numel():
            continue
        seen.add(place)
        stored = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
        if stored not in DTYPES:
            raise ValueError(f"{name} would be stored as {stored}, which only a quantized layer's weight can be")
        yield Copied(Slot(name, DTYPES[stored], tuple(tensor.shape)), partial(_bytes, tensor, stored), 0)


def _bytes(tensor: Tensor, dtype: torch.dtype) -> list[np.ndarray]:
    return [tensor.to("cpu", dtype).contiguous().reshape(-1).view(torch.uint8).numpy()] if tensor.numel() else []


def _config(model: Any, dtype: torch.dtype | None) -> dict[str, Any]:
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": str(dtype or model.dtype).removeprefix("torch.")}
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is not None and _is_quantized(head):  # which is then stored, and no longer equals the embedding
        for place in (config, config.get("text_config") or {}):
            place["tie_word_embeddings"] = False
    return config


def _account_for_floats(model: nn.Module, layers: dict[str, Any], contents: Contents, written: Written) -> None:
    for name, module in weighted_modules(model):
        if name not in layers:
            reason = "switched off" if isinstance(module, Quantizing) else "not converted"
            written.in_float.setdefault(reason, []).append(name or "the model itself")
            contents.exempt += [name] if name else []
    contents.exempt = sparing(contents.exempt, list(layers))


def _account_for_groups(model: nn.Module, layers: dict[str, Any], weights: list[Weight], written: Written) -> None:
    for group in fused_weights(weights):
        for name in (weight.layer.name for weight in group):
            if len(group) != (len(getattr(layers[name], "fused", ())) or 1):
                written.caution(_RESCALED, name)
    kinds = {name: None for name, _ in weighted_modules(model)} | {w.layer.name: w.layer.scheme for w in weights}
    for names in fused_groups(kinds):
        if len({kinds[name] for name in names}) > 1:
            written.caution("vLLM fuses each with a layer in another format, and will refuse the model", min(names))
    for name, layer in layers.items():
        if isinstance(layer, Quantizing) and not isinstance(layer, nn.Linear):
            written.caution("they are Conv1D layers, which only fastpath.nn.load reads back", name)


_RESCALED = (
    "servers fuse them, so they are saved under one global scale and round otherwise than in this model; "
    "fastpath.nn.share_scales makes the model do the same"
)


def _share_out(contents: Contents) -> None:
    sizes: list[tuple[Weight | Copied, int]] = [(copied, copied.slot.nbytes) for copied in contents.copies]
    for weight in contents.weights:
        rows, columns = weight.layer.shape
        sizes.append((weight, rows * columns * weight.layer.scheme.element.bits // 8))
    before = 0
    for item, size in sizes:
        item.shard, before = before // SHARD_BYTES, before + size


def _folder_of(model: Any) -> Path | None:
    """Where transformers loaded it from: a folder, or the Hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    if not (source := getattr(model, "name_or_path", "")):
        return None
    if (Path(source) / CONFIG).is_file():
        return Path(source)
    with suppress(ValueError):  # a folder that is gone is no Hub id
        cached = try_to_load_from_cache(source, CONFIG, revision=getattr(model.config, "_commit_hash", None))
        return Path(cached).parent if isinstance(cached, str) else None
    return None
