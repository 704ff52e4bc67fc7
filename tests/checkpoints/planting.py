"""The faults of public reports, each planted in a copy of an exporter's checkpoint.

A fault takes a `Copy` and one of its layers. `FAULTS` has the cause that an audit must name, the layers that can have
the fault, and whether it shows only beside the reference.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import fpsim
from fpsim.checkpoints import Checkpoint
from fpsim.checkpoints.files import open_files
from fpsim.checkpoints.names import fused_name, parent
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED
from tests.checkpoints.support import tensors_in

E4M3 = ml_dtypes.float8_e4m3fn


class Copy:
    """A checkpoint's tensors as arrays that can be changed. A GGUF's are maps of its file, so none can go."""

    def __init__(self, folder):
        self.folder, self.read = folder, Checkpoint(open_files(folder))
        self.exporter, stored = self.read.exporter, self.read.files.tensors
        self.is_gguf, self.places = self.read.files.is_gguf, {name: t.path for name, t in stored.items()}
        self.tensors, self.metadata, self.unlisted = {}, {}, set()
        if self.is_gguf:
            for name, t in stored.items():
                self.tensors[name] = np.memmap(t.path, t.read().dtype, "r+", t.offset, t.read().shape or (1,))
        else:
            for path in set(self.places.values()):
                arrays, self.metadata[path] = tensors_in(path)
                self.tensors |= arrays

    def __getitem__(self, stored):
        return self.tensors[stored.name]

    def __setitem__(self, stored, array):
        self.tensors[stored.name] = array

    def drop(self, stored):
        if self.is_gguf:  # under another name of the same length, which no loader asks for
            with stored.path.open("r+b") as file:
                file.seek(stored.path.read_bytes().index(stored.name.encode()) + len(stored.name) - 1)
                file.write(b"_")
        self.tensors.pop(stored.name, None)

    def _runs(self, layer):
        count, width = (4, 36) if layer.recipe.scheme.family == "nvfp4" else (1, 17)
        runs = self[layer.codes].reshape(-1, width)
        return runs[:, :count], runs[:, count:]

    def scales(self, layer):
        """A view with two axes, of bytes unless they are floats."""
        if self.is_gguf:
            return self._runs(layer)[0]
        scales = self[layer.scales].reshape(-1, 1)
        return scales if layer.scales.is_float else scales.view(np.uint8)

    def codes(self, layer):
        return self._runs(layer)[1] if self.is_gguf else self[layer.codes].view(np.uint8).reshape(-1, 8)

    def save(self):
        for path, metadata in self.metadata.items():
            own = {
                name: np.require(x, requirements="C") for name, x in self.tensors.items() if self.places[name] == path
            }
            save_file(own, path, metadata)
        if self.unlisted or (self.folder / "model.safetensors.index.json").exists():
            places = {name: self.places[name].name for name in self.tensors if name not in self.unlisted}
            (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def _nan(layer):
    return np.nan if layer.scales.is_float else 0x7F if layer.recipe.scheme.family == "nvfp4" else 0xFF


def nan_scales(copy, layer):
    copy.scales(layer)[::37] = _nan(layer)


def nan_scale_of_a_zero_block(copy, layer):
    copy.codes(layer)[
        : 1 if copy.is_gguf else layer.recipe.scheme.block[1] * layer.recipe.scheme.element.bits // 64
    ] = 0
    copy.scales(layer)[0, 0] = _nan(layer)


def own_global_scale(copy, layer):
    """1.25 times its siblings', under block scales that make up for it."""
    copy[layer.global_scale][...] *= 0.8 if layer.recipe.global_divides else 1.25
    copy[layer.scales] = (copy[layer.scales].astype(np.float32) * 0.8).astype(E4M3)


def scales_half_as_wide(copy, layer):
    copy[layer.scales] = copy[layer.scales][..., ::2]


def swizzled_as_plain(copy, layer):
    """In the plain tensor's shape if they fill it."""
    plain = np.stack([layer.read_scales(expert) for expert in range(layer.experts)])
    swizzled = np.stack([SWIZZLED.store(scales) for scales in plain])
    if swizzled.size == plain.size:
        copy.scales(layer)[...] = swizzled.reshape(copy.scales(layer).shape)
    else:
        padded = *layer.shape[:-2], -(-layer.shape[-2] // 128) * 128, -1
        copy[layer.scales] = swizzled.reshape(padded).view(copy[layer.scales].dtype)


def plain_as_swizzled(copy, layer):
    copy.scales(layer)[...] = layer.read_scales(0).reshape(-1, 1)


def layer_left_out(copy, layer):
    for part in copy.exporter.parts_of(layer.name):
        copy.drop(part)


def input_scale_dropped(copy, layer):
    copy.drop(layer.input_scale)


def input_scale_denormal(copy, layer):
    copy[layer.input_scale][...] = 1e-39


def input_scale_infinite(copy, layer):
    copy[layer.input_scale][...] = np.inf


def nibbles_swapped(copy, layer):
    codes = copy.codes(layer)
    codes[...] = codes << 4 | codes >> 4


def exponents_too_low(copy, layer):
    copy.scales(layer)[...] -= 2


def codes_collapsed(copy, layer):
    codes = copy.codes(layer)
    codes &= 0x88 if layer.recipe.scheme.element.bits == 4 else 0x80


def scales_underflow(copy, layer):
    """Far smaller weights, with no global scale to lift them."""
    scales = copy.scales(layer)
    scales[...] = (scales.view(E4M3).astype(np.float32) / 32).astype(E4M3).view(np.uint8)


def left_in_float(copy, layer):
    weight = fpsim.dequantize(layer.packed()).astype(ml_dtypes.bfloat16)
    name = layer.name if copy.exporter.name == "gpt-oss" else f"{layer.name}.weight"
    weight = weight.swapaxes(1, 2) if copy.exporter.name == "gpt-oss" else weight  # its float stacks are [in, out]
    layer_left_out(copy, layer)
    copy.tensors[name], copy.places[name] = weight, layer.codes.path


def index_omits(copy, layer):
    copy.unlisted.add(layer.scales.name)


def _kv_scales(copy, layer):
    return copy.exporter.kv_scales().get(parent(layer.name))


def lone_v_scale(copy, layer):
    copy.drop(_kv_scales(copy, layer)["k"])


def nan_kv_scale(copy, layer):
    copy[_kv_scales(copy, layer)["v"]][...] = np.nan


def _one(copy):
    """MLX stores the amax."""
    return 2688 if copy.exporter.name == "mlx" else 1


def global_scale_inverted(copy, layer):
    copy[layer.global_scale][...] = _one(copy) ** 2 / copy[layer.global_scale]


def global_scale_dropped(copy, layer):
    copy.drop(layer.global_scale)


def global_scale_of_one(copy, layer):
    copy[layer.global_scale][...] = _one(copy)


def scales_dropped(copy, layer):
    copy.drop(layer.scales)


def scales_inverted(copy, layer):
    copy.scales(layer)[...] = 1 / copy.scales(layer)


def scales_zeroed(copy, layer):
    copy.scales(layer)[...] = 0


def exponents_as_numbers(copy, layer):
    copy[layer.scales] = copy[layer.scales].view(np.uint8).astype(np.float32)


def fn_labelled_fnuz(copy, layer):
    copy.codes(layer)[5, 5] = 0x80
    copy[layer.codes] = copy[layer.codes].view(ml_dtypes.float8_e4m3fnuz)


def fnuz_scales_not_doubled(copy, layer):
    codes = copy.codes(layer)
    codes[codes == 0x80] = 0
    copy[layer.codes] = copy[layer.codes].view(ml_dtypes.float8_e4m3fnuz)


def _any(copy, layer):
    return True


def _apart(copy, layer):
    return not copy.is_gguf


def _in_blocks(copy, layer):
    return layer.recipe.scheme.scale_format is not None


def _has_global(copy, layer):
    return layer.global_scale is not None


def _has_input(copy, layer):
    return layer.input_scale is not None


def _has_exponents(copy, layer):
    return layer.recipe.scheme.family == "mx" or layer.scales.dtype == "F8_E8M0"


def _is_fp8(copy, layer):
    return layer.codes.dtype == "F8_E4M3"


def _is_first_of_a_fused_group(copy, layer):
    is_member = fused_name(layer.name) != layer.name and layer.name.endswith(("up_proj", "k_proj"))
    return copy.exporter.fuses and _has_global(copy, layer) and is_member


def _can_be_swizzled(copy, layer):
    whole_tiles = layer.shape[-2] % 128 == 0 and layer.shape[-1] // (layer.recipe.scheme.block[1] or 1) % 4 == 0
    return _in_blocks(copy, layer) and layer.layout == ROW_MAJOR and (whole_tiles or not copy.is_gguf)


class Fault(NamedTuple):
    plant: Callable
    causes: str
    suits: Callable = _any
    needs_reference: bool = False
    in_all: Callable = lambda copy: True  # whether it is still this fault when every layer has it
    with_reference: str = ""  # a cause that the unchanged reference may show as well


FAULTS = {
    "Model-Optimizer#1633": Fault(nan_scales, "nan-scales"),
    "Model-Optimizer#1397": Fault(nan_scale_of_a_zero_block, "nan-scales", _in_blocks),
    "Model-Optimizer#1411, TensorRT-LLM#14199, vllm#47515": Fault(
        own_global_scale, "fused-scales", _is_first_of_a_fused_group
    ),
    "Model-Optimizer#2038": Fault(scales_half_as_wide, "shape", lambda c, x: _apart(c, x) and _in_blocks(c, x)),
    "Model-Optimizer#2038, swizzled": Fault(swizzled_as_plain, "swizzled", _can_be_swizzled),
    "modular#6600, layout": Fault(plain_as_swizzled, "scale-order", lambda c, x: x.layout == SWIZZLED),
    "Model-Optimizer#2427": Fault(layer_left_out, "missing-tensor", _any, True, lambda copy: False),
    "vllm#45212, FreeToken#462, sglang#23625": Fault(
        input_scale_dropped, "input-scale-missing", _has_input, in_all=lambda copy: not copy.is_gguf
    ),
    "vllm#42601": Fault(input_scale_denormal, "input-scale-invalid", _has_input),
    "compressed-tensors#595": Fault(input_scale_infinite, "input-scale-invalid", _has_input),
    "ao#3123, sglang#23625": Fault(
        nibbles_swapped, "nibble-order", lambda c, x: x.recipe.scheme.element.bits == 4, True
    ),
    "compressed-tensors#538": Fault(exponents_too_low, "constant-factor", _has_exponents, True),
    "jax#30467": Fault(codes_collapsed, "zero-collapse"),
    "mlx-lm#1836": Fault(
        scales_underflow,
        "scales-underflow zero-scales",
        lambda c, x: x.recipe.scheme.name == "nvfp4-1level",
        with_reference="constant-factor",
    ),
    "vllm#43893": Fault(left_in_float, "config", lambda c, x: c.exporter.builds_from_config),
    "vmlx-swift#388": Fault(index_omits, "index", _apart),
    "vllm#46264": Fault(lone_v_scale, "kv-scale-lone", _kv_scales),
    "sglang#40243": Fault(nan_kv_scale, "kv-scale-invalid", _kv_scales),
    "modular#6600": Fault(global_scale_inverted, "global-inverted", _has_global),
    "transformers#48371": Fault(global_scale_dropped, "global-dropped", _has_global),
    "transformers#48371, as 1": Fault(global_scale_of_one, "global-dropped", _has_global),
    "unsloth#6200": Fault(scales_dropped, "missing-scales", _apart),
    "unsloth#6200, inverted": Fault(scales_inverted, "scales-inverted", lambda c, x: x.scales.is_float),
    "sglang#33541": Fault(scales_zeroed, "zero-scales"),
    "omlx#2159": Fault(
        exponents_as_numbers, "exponents-as-numbers", lambda c, x: _apart(c, x) and _has_exponents(c, x)
    ),
    "vllm#12134": Fault(fn_labelled_fnuz, "fn-as-fnuz", _is_fp8),
    "sglang#35111": Fault(fnuz_scales_not_doubled, "fn-as-fnuz", _is_fp8, True),
}
