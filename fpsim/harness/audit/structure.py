"""What the names and shapes of a whole model's tensors show, beside its config."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from fpsim.checkpoints import Checkpoint
from fpsim.checkpoints.flaws import Flaw
from fpsim.checkpoints.names import fused_groups, is_embedding, is_router, leaf, parent, split_expert
from fpsim.harness.audit.evidence import Evidence
from fpsim.harness.audit.side_scales import kv_scale_flaws
from fpsim.harness.audit.weights import are_exponent_bytes

_BLOCK = re.compile(r"((model|language_model)\.)*(layers|blk)\.(?P<number>\d{1,9})\.")
# The axis of each projection that is as long as the model is wide.
_HIDDEN_AXES = {"o_proj": -2, "down_proj": -2, "gate_proj": -1, "up_proj": -1}
_PROJECTIONS = tuple(f"{name}_proj" for name in ("q", "k", "v", "o", "qkv", "gate", "up", "gate_up", "down"))
_STACK = re.compile(r"\.(experts|switch_mlp)\.|_exps$")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def examine_structure(checkpoint: Checkpoint) -> Evidence:
    evidence = Evidence([_by_its_values(checkpoint, flaw) for flaw in checkpoint.flaws])
    floats = {name.removesuffix(".weight"): t for name, t in checkpoint.floats.items() if len(t.shape) in (2, 3)}
    evidence.flaws += [
        *_floats_said_to_be_quantized(checkpoint, list(floats)),
        *_mixed_groups(checkpoint, list(floats)),
        *_widths(checkpoint),
        *_missing_blocks(checkpoint),
        *_missing_experts(checkpoint, list(floats)),
        *kv_scale_flaws(checkpoint),
    ]
    for name, kind in checkpoint.foreign.items():
        evidence.decline(f"in {kind}", name)
    for name, tensor in checkpoint.unrecognised.items():
        evidence.decline(f"in {tensor.dtype}, under a name that is not known here", name)
    for name in checkpoint.files.passed_over:
        evidence.decline("not among the model's shards", name)
    for name in checkpoint.layers:
        declared = checkpoint.exporter.declared(name)
        if ".experts." in name and declared and all(one.weight_only for one in declared):
            evidence.remark("weight-only experts, for which a W4A4 kernel has no input scale to read", name)
        if f"{name}.pre_quant_scale" in checkpoint.files.tensors:
            evidence.remark("a pre_quant_scale, which a loader must apply to the input; vLLM does not", name)
    return evidence


def _by_its_values(checkpoint: Checkpoint, flaw: Flaw) -> Flaw:
    """Floats in place of E8M0 scales may be their bytes, and swizzled scales have zeros where they are padded."""
    exporter = checkpoint.exporter
    codes, scales = exporter.part(flaw.name, exporter.codes), exporter.part(flaw.name, exporter.scales)
    if not (codes and scales and scales.size):
        return flaw
    if flaw.cause == "scale-dtype" and scales.is_float and are_exponent_bytes(scales.read().astype(np.float32)):
        return flaw._replace(cause="exponents-as-numbers")
    if flaw.cause == "swizzled" and exporter.shape(flaw.name, codes)[-2] % 128 and scales.read().all():
        return flaw._replace(cause="shape", detail=f"its weight is {codes}, and its scales are {scales}")
    return flaw


def _model_config(checkpoint: Checkpoint) -> dict:
    config = checkpoint.files.config
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def _floats_said_to_be_quantized(checkpoint: Checkpoint, floats: list[str]) -> Iterator[Flaw]:
    """Files do not say which matrices are linear layers, so only the usual ones and quantized ones' namesakes count."""
    exporter = checkpoint.exporter
    if not exporter.builds_from_config:
        return
    linear = {*map(leaf, checkpoint), *_PROJECTIONS}
    if not exporter.exempts_head and not checkpoint.files.config.get("tie_word_embeddings"):
        linear.add("lm_head")
    for name in floats:
        if leaf(name) not in linear or is_embedding(name) or is_router(name) or exporter.exempt.may_match(name):
            continue
        if declared := exporter.declared(name):
            yield Flaw("config", name, f"it is stored in float, and the config says {declared[0].scheme}")


def _mixed_groups(checkpoint: Checkpoint, floats: list[str]) -> Iterator[Flaw]:
    """Those that the config means to be mixed; where it does not, it is at odds with a member already."""
    exporter, flawed = checkpoint.exporter, {flaw.name for flaw in checkpoint.flaws}
    kinds = {name: "float" for name in floats if exporter.exempt.may_match(name) or not exporter.declared(name)}
    kinds |= {name: str(layer.recipe.scheme) for name, layer in checkpoint.layers.items() if name not in flawed}
    for names in fused_groups(kinds) if exporter.fuses and exporter.settings else ():
        if len({kinds[name] for name in names}) > 1:
            each = ", ".join(f"{leaf(name)} in {kinds[name]}" for name in sorted(names))
            yield Flaw("mixed-group", min(names), each)


def _widths(checkpoint: Checkpoint) -> Iterator[Flaw]:
    hidden, layers = _model_config(checkpoint).get("hidden_size"), checkpoint.layers
    for name, layer in layers.items():
        axis, in_block = _HIDDEN_AXES.get(leaf(name)), _BLOCK.match(name)
        is_plain = in_block and parent(name[in_block.end() :]) in ("self_attn", "mlp")
        if axis and is_plain and isinstance(hidden, int) and layer.shape[axis] != hidden:
            yield Flaw("shape", name, f"it is {list(layer.shape)}, and the config's hidden_size is {hidden}")
        elif leaf(name) == "down_proj" and f"{parent(name)}.gate_proj" in layers:
            up = layers.get(f"{parent(name)}.up_proj")
            if up and up.shape[-2] != layer.shape[-1]:
                yield Flaw("shape", name, f"it is {list(layer.shape)}, after an up_proj of {list(up.shape)}")


def _missing_blocks(checkpoint: Checkpoint) -> Iterator[Flaw]:
    found = {int(block["number"]) for name in checkpoint.files.tensors if (block := _BLOCK.match(name))}
    counts = [value for key, value in checkpoint.files.metadata.items() if key.endswith(".block_count")]
    count = counts[0] if counts else _model_config(checkpoint).get("num_hidden_layers")
    if found and isinstance(count, int) and (absent := count - sum(number < count for number in found)) > 0:
        first = next(number for number in range(count) if number not in found)
        yield Flaw("missing-tensor", f"block {first}", f"the config has {count} blocks, and {absent} have no tensor")


def _missing_experts(checkpoint: Checkpoint, floats: list[str]) -> Iterator[Flaw]:
    config = _model_config(checkpoint)
    numbers: dict[str, set[int]] = defaultdict(set)
    counts = [value for key, value in checkpoint.files.metadata.items() if key.endswith(".expert_count")]
    stated = next((count for count in (*map(config.get, _EXPERT_COUNTS), *counts) if isinstance(count, int)), 0)
    for name, layer in checkpoint.layers.items():
        if layer.stacked and _STACK.search(name):
            numbers[name].update(range(layer.experts))
    for name in (*checkpoint, *checkpoint.foreign, *floats):
        stack, expert = split_expert(name)
        if expert is not None:
            numbers[stack].add(expert)
    for stack, found in numbers.items():
        if len(found) < (count := max(stated, max(found) + 1)):
            first = next(number for number in range(count) if number not in found)
            yield Flaw("missing-tensor", stack, f"it has {len(found)} of {count} experts, and lacks number {first}")
