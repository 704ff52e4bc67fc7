"""An NVFP4 exporter with a bug that several have shipped: q, k and v each get their own global scale.

    python examples/unfused_scales.py smollm2-nvfp4 && fpsim audit smollm2-nvfp4

Every layer is right by itself. A server fuses them under one of their scales, and the model is ruined.
"""

import json
import sys
from pathlib import Path

import ml_dtypes
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

import fastpath

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
SETTINGS = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
    "ignore": ["lm_head"],
}


def export(weights, config, out):
    out.mkdir()
    tensors = load_file(weights)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        q = fastpath.quantize(tensors.pop(name), "nvfp4:compressed-tensors")
        tensors[f"{name}_packed"], tensors[f"{name}_scale"] = q.data, q.scales.view(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}_global_scale"] = q.global_scale.reshape(1)
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    settings = json.loads(Path(config).read_bytes()) | {"quantization_config": SETTINGS}
    (out / "config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    export(hf_hub_download(MODEL, "model.safetensors"), hf_hub_download(MODEL, "config.json"), Path(sys.argv[1]))
