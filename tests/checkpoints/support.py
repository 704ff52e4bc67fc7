"""The exporters' checkpoints, and copies of them with something changed."""

import json
import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from typer.testing import CliRunner

from fpsim.checkpoints.stored import read_safetensors
from fpsim.cli import build_app
from fpsim.harness.audit import Auditor, conclude
from tests.shared_data import SHARED, shared

NARROW = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_MANIFEST = SHARED / "checkpoints" / "manifest.json"
# Without the data, one name stands for all, so that a test says why it does not run.
MANIFEST = json.loads(_MANIFEST.read_text())["checkpoints"] if _MANIFEST.exists() else {"ct-nvfp4": {}}


def exported(name):
    return shared(f"checkpoints/{name}")


def original_of(name):
    exported(name)
    return exported(MANIFEST[name]["reference"])


def tensors_in(path):
    tensors, metadata = read_safetensors(path)
    arrays = {name: np.array(tensor.read()) for name, tensor in tensors.items()}
    return {name: x.view(NARROW.get(tensors[name].dtype, x.dtype)) for name, x in arrays.items()}, metadata


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def copy_of(name, folder):
    shutil.copytree(exported(name), folder / name, copy_function=shutil.copyfile)
    (folder / name).chmod(0o755)
    return folder / name


def changed(folder, change):
    """Applies `change` to the dict of a model's tensors, and keeps its index in step."""
    tensors, metadata = tensors_in(folder / "model.safetensors")
    change(tensors)
    save_file(
        {name: np.require(x, requirements="C") for name, x in tensors.items()}, folder / "model.safetensors", metadata
    )
    if (index := folder / "model.safetensors.index.json").exists():
        index.write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "model.safetensors")}))
    return folder


def float_model(folder, dtype=ml_dtypes.bfloat16, hidden=128, intermediate=256, shards=1):
    """A Llama of two blocks with random weights, which are dealt out to the shards in turn."""
    shapes = {"model.embed_tokens": (64, hidden), "lm_head": (64, hidden)}
    for block in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{block}.self_attn.{letter}_proj": (hidden, hidden) for letter in "qkvo"}
        shapes |= {f"{block}.mlp.{name}_proj": (intermediate, hidden) for name in ("gate", "up")}
        shapes |= {f"{block}.mlp.down_proj": (hidden, intermediate), f"{block}.input_layernorm": (hidden,)}
    rng = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": rng.normal(0, rng.uniform(0.02, 0.2), shape).astype(dtype) for name, shape in shapes.items()
    }
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {name: files[number % shards] for number, name in enumerate(tensors)}
    folder.mkdir()
    for file in files:
        save_file({name: x for name, x in tensors.items() if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "hidden_size": hidden, "num_hidden_layers": 2})
    )
    return tensors


def audited(model, reference=None):
    auditor = Auditor(model, reference)
    return conclude(auditor, map(auditor.examine, auditor.parts)).result


def fpsim_command(*words):
    """Its exit status and its output. Bad input raises ValueError."""
    done = CliRunner().invoke(build_app(), list(map(str, words)), catch_exceptions=False)
    return done.exit_code, done.output
