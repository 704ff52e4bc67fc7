"""A checkpoint into a model."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastpath.nn import trained
from fastpath.nn.blockwise import BlockwiseQuantLinear
from fastpath.nn.conversion import avoid_fused_encoders, obstacle
from fastpath.nn.packed import PackedLinear
from fastpath.nn.saving import DTYPES
from fpsim.checkpoints import Checkpoint
from fpsim.checkpoints.exporters.base import Exporter
from fpsim.checkpoints.files import Source, open_files
from fpsim.checkpoints.folders import RECIPES_FILE
from fpsim.checkpoints.layers import Layer
from fpsim.checkpoints.names import leaf, parent, patterns
from fpsim.checkpoints.stored import Stored
from fpsim.checkpoints.writers import WRITERS
from fpsim.checkpoints.writers.base import usual_inputs
from fpsim.records import Recipe, RecipeLike, get_recipe
from fpsim.records.training import FLOAT

_TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}


def load(model: nn.Module, path: Source) -> nn.Module:
    """Loads a compressed-tensors, modelopt or fp8 checkpoint into `model`, in float or converted, and returns it.

    Each quantized layer becomes a `PackedLinear` that holds the file's bytes. On an error the model is as it was.
    """
    checkpoint = _sound_checkpoint(path)
    modules = dict(model.named_modules(remove_duplicate=False))
    if absent := [name for name in checkpoint if name not in modules]:
        raise ValueError(f"{path} has quantized layers that this {type(model).__name__} lacks: {patterns(absent)}")
    entries = trained.read(checkpoint.files)
    packed = {name: _packed(checkpoint, name, modules[name], entries.get(name)) for name in checkpoint}
    own = model.state_dict()
    replaced = {f"{name}.{key}" for name in checkpoint for key in modules[name].state_dict()}
    wanted = {name: tensor for name, tensor in own.items() if name not in replaced}
    wanted |= {f"{name}.bias": layer.bias for name, layer in packed.items() if layer.bias is not None}
    state = _state(checkpoint, wanted, model)

    for name, layer in packed.items():
        setattr(modules[parent(name)], leaf(name), layer.train(modules[name].training))
    model.load_state_dict(state, strict=False, assign=any(tensor.is_meta for tensor in wanted.values()))
    avoid_fused_encoders(model)
    if kv_scales := checkpoint.exporter.kv_scales():
        warnings.warn(f"load: the KV cache stays in float, without the scales of {patterns(kv_scales)}", stacklevel=2)
    return model


def _sound_checkpoint(path: Source) -> Checkpoint:
    checkpoint = Checkpoint(open_files(path))
    exporter = checkpoint.exporter
    if not checkpoint:
        raise ValueError(f"{path} has no FP4 or FP8 weights")
    if exporter.name not in WRITERS or not exporter.settings:
        raise ValueError(f"{path} has no config of {', '.join(WRITERS)}; fpsim.load_checkpoint reads its weights")
    if checkpoint.flaws:
        raise ValueError(f"{path} has flaws, which `fpsim audit` lists; the first: {checkpoint.flaws[0]}")
    if checkpoint.foreign or "AWQ" in exporter.transforms:
        raise ValueError(f"{path} has integer or reordered layers, or AWQ input scales, which no layer here can run")
    return checkpoint


def _packed(checkpoint: Checkpoint, name: str, old: Any, entry: trained.Entry | None) -> PackedLinear:
    layer, q = checkpoint.layers[name], checkpoint[name]
    if isinstance(old, nn.Linear | PackedLinear | BlockwiseQuantLinear):
        shape = old.out_features, old.in_features
    else:
        shape = getattr(old, "nf", 0), getattr(old, "nx", 0)  # Conv1D
    if not isinstance(old, PackedLinear | BlockwiseQuantLinear) and (reason := obstacle(old)):
        raise ValueError(f"cannot load {name}: {reason}")
    if shape != layer.shape:
        raise ValueError(f"cannot load {name}: it is {list(layer.shape)}, and the model's is {list(shape)}")
    if entry is None:
        entry = _as_declared(checkpoint, layer)
    elif not _describes(entry, layer):
        raise ValueError(f"{RECIPES_FILE} is at odds with {name}; remove the file to load what the config says")
    global_scale = None if entry.global_scale is None else np.asarray(entry.global_scale, np.float32)
    q = replace(q, recipe=get_recipe(entry.recipe), global_scale=global_scale)
    device = "cpu" if old.weight.is_meta else old.weight.device
    static = {"input_amax": entry.input_amax, "input_global_scale": entry.input_global_scale}
    return PackedLinear(q.to(device), old.bias, entry.input_recipe, **static)


def _describes(entry: trained.Entry, layer: Layer) -> bool:
    recipe, stored = get_recipe(entry.recipe), layer.read_global()
    if recipe.scheme != layer.recipe.scheme or stored is None or not entry.global_scale:
        return recipe.scheme == layer.recipe.scheme and stored is None
    own = np.float32(entry.global_scale)
    return bool(stored == (own if recipe.global_divides == layer.recipe.global_divides else 1 / own))


def _as_declared(checkpoint: Checkpoint, layer: Layer) -> trained.Entry:
    exporter, scheme, stored = checkpoint.exporter, layer.recipe.scheme, layer.read_global()
    entry = trained.Entry(layer.recipe.name, None if stored is None else float(stored), FLOAT)
    declared = exporter.declared(layer.name)
    said = next((one for one in declared if one.scheme == scheme.name), declared[0])
    if said.weight_only:
        return entry
    inputs = _input_recipe(exporter, said.inputs or usual_inputs(scheme) or scheme)
    entry = entry._replace(input_recipe=inputs.name)
    if not said.static_inputs:
        return entry
    if (
        layer.input_scale is None
        or layer.input_scale.size != 1
        or not 0 < (scale := float(layer.input_scale.read().item())) < np.inf
    ):
        raise ValueError(f"cannot load {layer.name}: its static input scale is missing, or is no positive number")
    if inputs.scheme.two_level:
        return entry._replace(input_global_scale=scale)
    per_tensor = _input_recipe(exporter, f"fp8-{inputs.scheme.element}-tensor")
    return entry._replace(input_recipe=per_tensor.name, input_amax=scale * inputs.element_max)


def _input_recipe(exporter: Exporter, scheme: RecipeLike) -> Recipe:
    """In the exporter's dialect, if it ships one for this scheme."""
    default = get_recipe(scheme)
    own = exporter.own_recipe(default.scheme)
    return own if own.dialect in default.scheme.dialects else default


def _state(checkpoint: Checkpoint, wanted: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """The other tensors. One that is tied to another in the model need not be stored."""
    used = {part.name for name in checkpoint for part in checkpoint.exporter.parts_of(name)}
    used |= {tensor.name for pair in checkpoint.exporter.kv_scales().values() for tensor in pair.values()}
    stored = {name: tensor for name, tensor in checkpoint.files.tensors.items() if name not in used}
    source, kind = checkpoint.files.source, type(model).__name__
    if extra := [name for name, tensor in stored.items() if name not in wanted or tensor.dtype not in _TORCH_DTYPES]:
        raise ValueError(f"{source} has tensors that this {kind} has no place for: {patterns(extra)}")
    identities = {name: id(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    twins = {identities[name]: tensor for name, tensor in stored.items() if name in identities}
    stored = {name: found for name in wanted if (found := stored.get(name) or twins.get(identities.get(name, 0)))}
    if missing := [name for name in wanted if name not in stored and not name.endswith(".input_amax")]:
        raise ValueError(f"{source} lacks tensors of this {kind}: {patterns(missing)}")
    for name, tensor in stored.items():
        if tensor.shape != wanted[name].shape:
            raise ValueError(f"cannot load {name}: it is {tensor}, and the model's is {list(wanted[name].shape)}")
    return {name: _tensor(tensor).to(wanted[name].dtype) for name, tensor in stored.items()}


def _tensor(stored: Stored) -> Tensor:
    dtype = _TORCH_DTYPES[stored.dtype]
    if not stored.size:
        return torch.empty(stored.shape, dtype=dtype)
    return torch.from_numpy(np.array(stored.read()).reshape(-1).view(np.uint8)).view(dtype).reshape(stored.shape)
