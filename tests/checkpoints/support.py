"""The exporters' checkpoints, and copies of them with something changed."""

import json
import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from fpsim.checkpoints.stored import read_safetensors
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
