"""`fpsim quantize`."""

import json
import os
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import fpsim
from fastpath.checkpoints import quantize_checkpoint, streaming
from fpsim.checkpoints.files import open_files
from tests.checkpoints.support import audited, changed, copy_of, exported, float_model, fpsim_command, original_of

# Each of the exporters' checkpoints that needs no calibration for its weights, with the options that repeat it.
AS_EXPORTED = {
    "ct-nvfp4": ("nvfp4", {}),
    "ct-nvfp4-moe": ("NVFP4", {"to": "Compressed-Tensors"}),
    "ct-mxfp4": ("mxfp4", {}),
    "ct-mxfp8": ("mxfp8-e4m3", {}),
    "ct-fp8-block": ("fp8-e4m3fn-128x128", {}),
    "ct-fp8-channel": ("fp8-e4m3fn-row", {}),
    "ct-fp8-tensor-kv": ("fp8-e4m3fn-tensor", {}),
    "modelopt-nvfp4": ("nvfp4", {"to": "modelopt"}),
    "modelopt-nvfp4-moe": ("nvfp4:modelopt", {}),
    "modelopt-mxfp4": ("mxfp4", {"to": "modelopt", "ignore": ["*.self_attn"]}),
    "modelopt-mxfp8": ("mxfp8-e4m3", {"to": "modelopt"}),
    "modelopt-fp8-block": ("fp8-e4m3fn-128x128", {"to": "modelopt"}),
    "hf-fp8-block": ("fp8-e4m3fn-128x128", {"to": "fp8"}),
    "hf-fp8-block-ue8m0-moe": ("fp8-e4m3fn-128x128:transformers-ue8m0", {}),
}
CALIBRATED = ("input_scale", "input_global_scale", "k_scale", "v_scale")
DOWN = "model.layers.0.mlp.down_proj"


def contents(folder):
    """A single scale has any shape."""
    tensors = {name: t for name, t in open_files(folder).tensors.items() if not name.endswith(CALIBRATED)}
    return {name: (t.dtype, t.size > 1 and t.shape, t.read().tobytes()) for name, t in tensors.items()}


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("name", AS_EXPORTED)
def test_every_tensor_is_the_real_exporters(name, tmp_path):
    recipe, options = AS_EXPORTED[name]
    quantize_checkpoint(original_of(name), tmp_path / "out", recipe, **options)
    assert contents(tmp_path / "out") == contents(exported(name))
    result = audited(tmp_path / "out", original_of(name))
    assert (result.verdict, result.findings) == ("exact", [])


@pytest.mark.parametrize("name", ["ct-fp8-block", "ct-fp8-channel", "ct-mxfp8"])
def test_the_config_says_nothing_that_the_exporters_does_not(name, tmp_path):
    quantize_checkpoint(original_of(name), tmp_path / "out", AS_EXPORTED[name][0])
    ours, theirs = (settings(folder)["config_groups"]["group_0"] for folder in (tmp_path / "out", exported(name)))
    assert (ours["format"], ours["targets"]) == (theirs["format"], theirs["targets"])
    for operand in ("weights", "input_activations"):
        assert ours[operand].items() <= theirs[operand].items()


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4:torchao", "nvfp4-2d", "mxfp4", "fp8-e4m3fn-128x128"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_bands_and_shards_change_no_bit(recipe, dtype, tmp_path, monkeypatch):
    """The members of each fused group lie in different shards."""
    monkeypatch.setattr(streaming, "BAND", 5000)
    tensors = float_model(tmp_path / "model", dtype=dtype, hidden=160, shards=3)
    written = quantize_checkpoint(tmp_path / "model", tmp_path / "out", recipe)
    checkpoint, used = fpsim.load_checkpoint(tmp_path / "out"), written.layers[0].recipe
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 3
    group = [f"model.layers.1.self_attn.{letter}_proj" for letter in "qkv"]
    shared = fpsim.quantize(np.concatenate([tensors[f"{name}.weight"] for name in group]), used).global_scale
    for name in group:
        due, got = fpsim.quantize(tensors[f"{name}.weight"], used, global_scale=shared), checkpoint[name].unpack()
        assert np.array_equal(got.codes, due.codes)
        assert np.allclose(fpsim.dequantize(got), fpsim.dequantize(due), rtol=2**-21, atol=0)
    assert not audited(tmp_path / "out", tmp_path / "model").findings


def test_the_tokenizer_goes_along_and_the_source_is_untouched(tmp_path):
    float_model(model := tmp_path / "model", shards=2)
    for name in ("tokenizer.json", "pytorch_model.bin", "onnx/model.onnx", "templates/chat.jinja", ".git/HEAD"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    before = {path: path.read_bytes() for path in model.rglob("*") if path.is_file()}
    (tmp_path / "out").mkdir()
    status, text = fpsim_command("quantize", model, tmp_path / "out", "--recipe=nvfp4")
    assert status == 0
    assert "14 layers in nvfp4:compressed-tensors, with float inputs" in text
    assert "onnx, pytorch_model.bin: other weights" in text
    assert {path.name for path in (tmp_path / "out").iterdir() if path.suffix != ".safetensors"} == {
        *("config.json", "model.safetensors.index.json", "tokenizer.json", "templates")
    }
    assert (tmp_path / "out/templates/chat.jinja").read_text() == "templates/chat.jinja"
    assert before == {path: path.read_bytes() for path in model.rglob("*") if path.is_file()}


def test_a_lone_files_neighbours_stay(tmp_path):
    save_file({"fc.weight": np.ones((4, 32), np.float32)}, tmp_path / "weights.safetensors")
    (tmp_path / "diary.txt").write_text("private")
    quantize_checkpoint(tmp_path / "weights.safetensors", tmp_path / "out", "mxfp4")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"config.json", "model.safetensors"}


def test_what_stays_in_float_is_named_and_exempt(tmp_path):
    float_model(tmp_path / "model", intermediate=72)
    written = quantize_checkpoint(tmp_path / "model", tmp_path / "out", "nvfp4", ignore=["re:.*0.self_attn.k_proj"])
    assert written.in_float["their rows are not whole blocks of 16"] == [DOWN, DOWN.replace("0", "1")]
    assert len(written.in_float["loaders fuse them with a layer that stays in float"]) == 2
    assert set(settings(tmp_path / "out")["ignore"]) == {name for names in written.in_float.values() for name in names}
    assert not audited(tmp_path / "out", tmp_path / "model").findings


def test_stacked_experts_are_named(tmp_path):
    written = quantize_checkpoint(exported("original-gptoss"), tmp_path / "out", "mxfp4")
    assert "experts.down_proj, model.layers.0.mlp.experts.gate_up_proj: experts in one stack" in str(written)
    assert not audited(tmp_path / "out", exported("original-gptoss")).findings


def test_ragged_tiles_draw_a_caution(tmp_path):
    float_model(tmp_path / "model", hidden=192)
    written = quantize_checkpoint(tmp_path / "model", tmp_path / "fp8", "fp8-e4m3fn-128x128", to="fp8")
    assert "transformers cannot dequantize" in str(written)
    written = quantize_checkpoint(tmp_path / "model", tmp_path / "ct", "fp8-e4m3fn-128x128")
    assert "not whole blocks of 128, so all layers get float inputs" in str(written)
    assert list(settings(tmp_path / "ct")["config_groups"]) == ["group_0"]
    assert not audited(tmp_path / "fp8").findings + audited(tmp_path / "ct").findings


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["out", "--recipe=mxfp6-e2m3"], "compressed-tensors cannot hold mxfp6-e2m3"),
        (["out", "--recipe=nvfp4", "--to=fp8"], "fp8 cannot hold nvfp4"),
        (["out", "--recipe=nvfp4", "--to=gguf"], "checkpoint format"),
        (["out", "--recipe=fp8-e4m3fn-tensor", "--to=modelopt"], "only with calibrated inputs"),
        (["out", "--recipe=nvfp4", "--ignore=visual"], "no layer matches 'visual'"),
        (["out", "--recipe=nvfp4", "--ignore=model.layers"], "no layer that can be quantized"),
        (["model/out", "--recipe=nvfp4"], "is inside model"),
        (["model", "--recipe=nvfp4"], "nothing is overwritten"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_left(arguments, cause, tmp_path, monkeypatch):
    float_model(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=cause):
        fpsim_command("quantize", "model", *arguments)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", ["ct-nvfp4", "hf-fp8-block", "mlx-mxfp4", "gguf-nvfp4"])
def test_a_quantized_model_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"quantized already|is a GGUF"):
        quantize_checkpoint(exported(name), tmp_path / "out", "nvfp4")


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4", "fp8-e4m3fn-row"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_no_number_leaves_no_folder(recipe, value, tmp_path):
    model = copy_of("original-llama", tmp_path)
    changed(model, lambda tensors: np.put(tensors[f"{DOWN}.weight"], 300, ml_dtypes.bfloat16(value)))
    with pytest.raises(ValueError, match=f"{DOWN}: its weight holds NaN or infinity"):
        quantize_checkpoint(model, tmp_path / "out", recipe)
    assert list(tmp_path.iterdir()) == [model]


def test_termination_leaves_no_folder(tmp_path, monkeypatch):
    float_model(tmp_path / "model")
    monkeypatch.setattr(streaming, "write_json", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    assert fpsim_command("quantize", tmp_path / "model", tmp_path / "out", "--recipe=nvfp4")[0] == 130
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


def test_quantizing_needs_no_torch(tmp_path):
    float_model(tmp_path / "model")
    program = (
        "import sys, fastpath; fastpath.checkpoints.quantize_checkpoint(*sys.argv[1:]); exit('torch' in sys.modules)"
    )
    assert subprocess.call([sys.executable, "-c", program, tmp_path / "model", tmp_path / "out", "nvfp4"]) == 0


def test_the_headers_metadata_goes_along_and_a_broken_link_is_named(tmp_path):
    tensors = float_model(tmp_path / "original")
    save_file(tensors, tmp_path / "original/model.safetensors", {"format": "np", "license": "MIT"})
    (tmp_path / "original/tokenizer.json").symlink_to("nowhere")
    written = quantize_checkpoint(tmp_path / "original", tmp_path / "model", "nvfp4")
    assert open_files(tmp_path / "model").metadata == {"format": "pt", "license": "MIT"}
    assert "tokenizer.json: links to nothing" in str(written)
