"""`fpsim.load_checkpoint`."""

import hashlib
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import fpsim
from tests.checkpoints.support import MANIFEST, changed, copy_of, edit_json, exported

pytestmark = pytest.mark.filterwarnings("ignore:.*are left out")
LAYER = "model.layers.0.self_attn.k_proj"
SHARDED, INDEX, SHARD = "ct-nvfp4a16-sharded", "model.safetensors.index.json", "model-00002-of-00004.safetensors"


def digest(x):
    return hashlib.sha256(x.astype("<f4").tobytes()).hexdigest()


def digests(checkpoint):
    return {name: digest(fpsim.dequantize(q)) for name, q in checkpoint.items()}


@pytest.mark.parametrize("name", MANIFEST)
def test_the_weights_are_those_that_the_exporters_loader_gives(name):
    checkpoint, entry = fpsim.load_checkpoint(exported(name)), MANIFEST[name]
    assert len(checkpoint) == entry["quantized_layers"]
    for layer, due in entry["digests"].items():
        x = fpsim.dequantize(checkpoint[layer])
        assert list(x.shape) == due["shape"]
        assert digest(x) == due.get("sha256_of_float32_product", due["sha256"])
        if "bfloat16" in entry["loader_arithmetic"]:
            assert digest(x.astype(ml_dtypes.bfloat16)) == due["sha256"]


@pytest.mark.parametrize("name", [name for name in MANIFEST if name.count("gguf") + name.count("sharded") == 0])
def test_a_file_without_its_config_reads_the_same(name, tmp_path):
    (tmp_path / "alone.safetensors").write_bytes((exported(name) / "model.safetensors").read_bytes())
    alone = fpsim.load_checkpoint(tmp_path / "alone.safetensors")
    assert digests(alone) == digests(fpsim.load_checkpoint(exported(name)))


def test_a_folder_its_index_and_any_shard_are_one_model(tmp_path):
    folder = copy_of(SHARDED, tmp_path)
    whole = digests(fpsim.load_checkpoint(folder))
    assert digests(fpsim.load_checkpoint(folder / INDEX)) == digests(fpsim.load_checkpoint(folder / SHARD)) == whole
    (folder / "config.json").write_bytes(
        b"\xef\xbb\xbf" + (folder / "config.json").read_bytes().replace(b"\n", b"\r\n")
    )
    (folder / INDEX).unlink()
    assert digests(fpsim.load_checkpoint(str(folder))) == whole


def test_a_hub_id_is_downloaded_and_a_mistyped_path_is_not(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda repo, **options: asked.append((repo, options["revision"])) or exported("gguf-nvfp4"),
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert len(fpsim.load_checkpoint("owner/repo@v1")) == len(fpsim.load_checkpoint("owner/repo/model.gguf")) == 14
    for path in ("models/mistyped", "absent/model.safetensors", "/absent/model", "absent"):
        with pytest.raises(ValueError, match="No such file"):
            fpsim.load_checkpoint(path)
    assert asked == [("owner/repo", "v1"), ("owner/repo", None)]


def test_reading_needs_no_torch():
    program = "import fpsim, sys; [dict(fpsim.load_checkpoint(p)) for p in sys.argv[1:]]; exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", program, exported("ct-nvfp4"), exported("gguf-nvfp4")]) == 0


@pytest.mark.parametrize(("name", "file"), [(SHARDED, SHARD), ("gguf-nvfp4", "model.gguf")])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:40], "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (lambda data: b"<!doctype html><p>Not found", "does not start as"),
    ],
)
def test_a_damaged_file_is_named(name, file, spoil, cause, tmp_path):
    path = copy_of(name, tmp_path) / file
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{file}.*{cause}"):
        fpsim.load_checkpoint(path.parent)


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard_is_refused(with_index, tmp_path):
    folder = copy_of(SHARDED, tmp_path)
    for name in [SHARD] if with_index else [SHARD, INDEX]:
        (folder / name).unlink()
    with pytest.raises(ValueError, match=r"shard.*missing"):
        fpsim.load_checkpoint(folder)


@pytest.mark.parametrize("place", ["../other.safetensors", "{}/other.safetensors", "a/../../other.safetensors"])
def test_an_index_cannot_point_outside_its_folder(place, tmp_path):
    save_file({"w": np.ones(2, np.float32)}, tmp_path / "other.safetensors")
    (tmp_path / "model" / "a").mkdir(parents=True)
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": {"w": place.format(tmp_path)}}))
    with pytest.raises(ValueError, match="points outside its folder"):
        fpsim.load_checkpoint(tmp_path / "model")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "integer-quantized"),
        ({"quant_method": "newfangled"}, "unknown exporter, 'newfangled'"),
        ({"quant_method": "compressed-tensors", "config_groups": [1]}, "config .* is malformed"),
        ("nvfp4", "config .* is malformed"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"}}},
            },
            "quantized to 4-bit integers",
        ),
    ],
)
def test_what_cannot_be_read_is_named(settings, cause, tmp_path):
    tensors = {"l.weight_packed": np.ones((8, 4), np.int32), "l.weight_scale": np.ones((8, 1), np.float16)}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with pytest.raises(ValueError, match=cause):
        fpsim.load_checkpoint(tmp_path)


def test_a_broken_layer_raises_only_when_it_is_asked_for(tmp_path):
    folder = changed(copy_of("ct-nvfp4", tmp_path), lambda tensors: tensors.pop(f"{LAYER}.weight_global_scale"))
    with pytest.warns(UserWarning, match="fpsim audit"):
        checkpoint = fpsim.load_checkpoint(folder)
    assert LAYER in checkpoint
    assert checkpoint["model.layers.1.mlp.up_proj"].shape == (256, 128)
    with pytest.raises(ValueError, match="global scale is missing"):
        checkpoint[LAYER]


def test_integer_layers_among_others_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="8-bit affine integers are left out"):
        assert list(fpsim.load_checkpoint(exported("mlx-nvfp4-moe")).foreign) == ["model.layers.0.mlp.gate"]


def test_the_config_settles_a_ragged_tile(tmp_path):
    """192 rows under two scales split at 128, not at 96."""
    codes = np.full((192, 128), 1, ml_dtypes.float8_e4m3fn)
    save_file({"l.weight": codes, "l.weight_scale_inv": np.float32([[2], [3]])}, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert fpsim.dequantize(fpsim.load_checkpoint(tmp_path)["l"])[:, 0].tolist() == [2] * 128 + [3] * 64
    edit_json(tmp_path / "config.json", lambda c: c["quantization_config"].update(weight_block_size=[96, 128]))
    assert fpsim.dequantize(fpsim.load_checkpoint(tmp_path)["l"])[:, 0].tolist() == [2] * 96 + [3] * 96
