"""`fastpath.nn.save` and `load`."""

import copy
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import fpsim
from fastpath.checkpoints import quantize_checkpoint
from tests.checkpoints.support import audited, edit_json, exported, original_of

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

import fastpath.nn as quantized  # noqa: E402
from fastpath.nn import saving  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:save")
TOKENS = torch.arange(24).reshape(2, 12)


class Tiny(nn.Module):
    def __init__(self, seed=0, dtype=torch.float32, width=128):
        super().__init__()
        torch.manual_seed(seed)
        self.embed_tokens, self.norm = nn.Embedding(32, width), nn.LayerNorm(width)
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(width, width) for _ in range(3))
        self.lm_head = nn.Linear(width, 32, bias=False)
        self.lm_head.weight = self.embed_tokens.weight
        self.up_proj.weight.data *= 1.7
        self.to(dtype)

    def forward(self, tokens):
        x = self.norm(self.embed_tokens(tokens))
        return self.lm_head(self.down_proj(self.gate_proj(x).sigmoid() * self.up_proj(x)))


def ready(recipe="nvfp4", dtype=torch.float32, **options):
    model = quantized.convert(Tiny(dtype=dtype), recipe, select=lambda name, _: name != "lm_head", **options)
    quantized.share_scales(model)
    quantized.calibrate(model, [TOKENS[:1]])
    return model


def assert_computes_the_same(loaded, model):
    assert isinstance(loaded.up_proj, quantized.PackedLinear)
    assert model(TOKENS).abs().min() > 0
    assert torch.equal(loaded(TOKENS), model(TOKENS))


@pytest.mark.parametrize(
    ("recipe", "input_recipe", "to", "dtype"),
    [
        ("nvfp4", None, None, torch.float32),
        ("nvfp4", None, "modelopt", torch.bfloat16),
        ("nvfp4:compressed-tensors", None, "modelopt", torch.float32),
        ("nvfp4", "float", None, torch.bfloat16),
        ("nvfp4", "fp8-e4m3fn-tensor", None, torch.float32),
        ("mxfp4", None, None, torch.float32),
        ("fp8-e4m3fn-tensor", None, "modelopt", torch.float32),
        ("fp8-e4m3fn-row:compressed-tensors", None, None, torch.bfloat16),
        ("fp8-e4m3fn-128x128", "fp8-e4m3fn-1x128", "fp8", torch.float32),
    ],
)
def test_a_loaded_model_computes_the_saved_ones_bits(recipe, input_recipe, to, dtype, tmp_path):
    model = ready(recipe, dtype, input_recipe=input_recipe)
    quantized.save(model, tmp_path / "out", to=to)
    assert not audited(tmp_path / "out").findings
    loaded = quantized.load(Tiny(1, dtype), tmp_path / "out")
    assert_computes_the_same(loaded, model)
    assert loaded.lm_head.weight is loaded.embed_tokens.weight
    quantized.save(loaded, tmp_path / "again", to=to)
    assert_computes_the_same(quantized.load(ready("mxfp4", dtype), tmp_path / "again"), model)


@pytest.mark.parametrize("recipe", ["nvfp4:compressed-tensors", "nvfp4:modelopt"])
def test_in_its_formats_own_dialect_the_config_says_everything(recipe, tmp_path):
    model = ready(recipe)
    quantized.save(model, tmp_path / "out")
    (tmp_path / "out/fpsim_recipes.json").unlink()
    assert_computes_the_same(quantized.load(Tiny(1), tmp_path / "out"), model)


def test_static_scales_go_the_way_of_their_format(tmp_path):
    model = ready()
    amax = model.down_proj.input_amax.item()
    for to, due in (("compressed-tensors", 2688 / amax), ("modelopt", amax / 2688)):
        quantized.save(model, tmp_path / to, to=to)
        stored = fpsim.load_checkpoint(tmp_path / to).layers["down_proj"].input_scale.read()
        assert stored.item() == pytest.approx(due, rel=2**-22)


def test_shared_scales_are_those_of_the_fused_weight_and_follow_training():
    model = copy.deepcopy(ready(input_recipe="float"))
    model.up_proj.weight.data *= 1.3
    x = torch.randn(5, 128)
    weight, bias = (torch.cat([getattr(model.gate_proj, n), getattr(model.up_proj, n)]) for n in ("weight", "bias"))
    fused = quantized.fake_quantize(weight, "nvfp4")[:128]
    assert torch.equal(model.gate_proj(x), nn.functional.linear(x, fused, bias[:128]))
    assert not torch.equal(fused, quantized.fake_quantize(weight[:128], "nvfp4"))


def test_unshared_scales_are_shared_in_the_file_with_a_warning(tmp_path):
    model = quantized.convert(Tiny(), input_recipe="float")
    with pytest.warns(UserWarning, match="gate_proj, up_proj: servers fuse them"):
        quantized.save(model, tmp_path / "out")
    assert not audited(tmp_path / "out").findings
    quantized.share_scales(model)
    assert_computes_the_same(quantized.load(Tiny(1), tmp_path / "out"), model)


@pytest.mark.parametrize("pretraining", [False, True])
def test_uncalibrated_nvfp4_inputs_are_declared_float(pretraining, tmp_path):
    model = quantized.convert(Tiny(), pretraining=pretraining, select=lambda name, _: name == "down_proj").eval()
    with pytest.warns(UserWarning, match="declared float, since NVFP4 inputs need a calibrated scale"):
        written = quantized.save(model, tmp_path / "out")
    assert written.in_float == {"not converted": ["gate_proj", "up_proj", "lm_head"]}
    assert not audited(tmp_path / "out").findings
    with torch.no_grad():
        assert torch.equal(quantized.load(Tiny(1), tmp_path / "out")(TOKENS), model(TOKENS))


@pytest.mark.parametrize("to", ["compressed-tensors", "modelopt"])
def test_mixed_recipes_in_several_shards(to, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 20_000)
    model = quantized.convert(ready(), "fp8-e4m3fn-row", select=lambda name, _: name == "down_proj")
    quantized.save(model, tmp_path / "out", to=to)
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    assert not audited(tmp_path / "out").findings
    with torch.device("meta"):
        empty = Tiny(1)
    assert_computes_the_same(quantized.load(empty, tmp_path / "out"), model)


def test_a_blockwise_layer_keeps_its_bytes(tmp_path):
    model = Tiny()
    model.down_proj = quantized.BlockwiseQuantLinear.from_float(model.down_proj)
    quantized.save(model, tmp_path / "out", to="fp8")
    assert torch.equal(quantized.load(Tiny(1), tmp_path / "out")(TOKENS), model(TOKENS))


def test_a_packed_layer_passes_gradients_and_survives_a_change_of_dtype(tmp_path):
    model = ready()
    quantized.save(model, tmp_path / "out")
    loaded = quantized.load(Tiny(1), tmp_path / "out")
    for one in (model, loaded):
        one(TOKENS).sum().backward()
    assert model.norm.weight.grad.abs().max() > 0
    assert torch.equal(loaded.norm.weight.grad, model.norm.weight.grad)
    before = fpsim.dequantize(loaded.up_proj.packed())
    assert np.array_equal(fpsim.dequantize(loaded.half().up_proj.packed()), before)


def test_what_cannot_be_saved_is_named(tmp_path):
    broken = ready()
    broken.down_proj.weight.data[3, 3] = torch.nan
    for model, cause in (
        (Tiny(), "holds no layer that runs quantized"),
        (quantized.convert(Tiny(width=72)), "need whole blocks of 16"),
        (ready("mxfp6-e2m3"), "cannot hold mxfp6-e2m3"),
        (ready().to("meta"), "offloaded"),
        (broken, "down_proj: its weight holds NaN"),
    ):
        with pytest.raises(ValueError, match=cause):
            quantized.save(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_a_checkpoint_that_does_not_fit_leaves_the_model_as_it_was(tmp_path):
    quantized.save(ready(), tmp_path / "out")
    larger, smaller = Tiny(1), Tiny(1)
    larger.extra, smaller.norm = nn.LayerNorm(4), nn.Identity()
    for model, cause in (
        (larger, "lacks tensors .* extra.weight"),
        (smaller, "no place for: norm"),
        (Tiny(width=64), "64"),
    ):
        with pytest.raises(ValueError, match=cause):
            quantized.load(model, tmp_path / "out")
        assert type(model.up_proj) is nn.Linear
    recipes = tmp_path / "out/fpsim_recipes.json"
    edit_json(recipes, lambda document: document["layers"]["up_proj"].update(global_scale=0.5))
    with pytest.raises(ValueError, match="at odds with up_proj"):
        quantized.load(Tiny(), tmp_path / "out")
    edit_json(recipes, lambda document: document.update(format_version=2))
    with pytest.raises(ValueError, match="format_version 2"):
        quantized.load(Tiny(), tmp_path / "out")


def llama():
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModelForCausalLM.from_pretrained(original_of("ct-nvfp4"))


@pytest.mark.parametrize("name", ["ct-nvfp4", "ct-mixed", "ct-fp8-tensor-kv", "modelopt-fp8", "hf-fp8-block"])
def test_the_exporters_checkpoints_load_and_run(name):
    model = llama()
    due = model(TOKENS).logits.float()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "load: the KV cache")
        got = quantized.load(model, exported(name))(TOKENS).logits.float()
    assert 0 < (got - due).norm() < 0.3 * due.norm()


def test_experts_that_transformers_stacks_are_not_taken_for_missing(tmp_path):
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(exported("original-moe"))
    quantized.convert(model, "mxfp4", select=lambda name, _: "attn" in name)
    assert "model.layers.0.mlp.experts" in quantized.save(model, tmp_path / "out").in_float["not converted"]
    result = audited(tmp_path / "out", exported("original-moe"))
    assert (result.findings, result.unchecked) == ([], {"not in the reference": 1})


def test_a_transformers_model_brings_its_config_and_its_files(tmp_path):
    model = llama()
    model.config.tie_word_embeddings = True
    model.tie_weights()
    quantized.share_scales(quantized.convert(model, input_recipe="float"))
    written = quantized.save(model, tmp_path / "out", dtype=torch.float32)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["model_type"], config["dtype"], config["tie_word_embeddings"]) == ("llama", "float32", False)
    assert "generation_config.json" in written.carried
    assert not audited(tmp_path / "out").findings
    assert torch.equal(quantized.load(llama(), tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(
    ("recipe", "to"), [("nvfp4", None), ("mxfp4", None), ("fp8-e4m3fn-128x128", None), ("fp8-e4m3fn-64x64", "fp8")]
)
def test_transformers_gives_the_logits_of_the_dequantized_weights(recipe, to, tmp_path):
    pytest.importorskip("compressed_tensors")
    assert_transformers_agrees(original_of("ct-nvfp4"), tmp_path / "out", recipe, to)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8-e4m3fn-128x128"])
def test_so_it_does_for_smollm2(recipe, tmp_path):
    pytest.importorskip("compressed_tensors")
    assert_transformers_agrees("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out", recipe, None)


def assert_transformers_agrees(original, out, recipe, to):
    from_pretrained = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained
    quantize_checkpoint(original, out, recipe, to=to, weight_only=to is None)
    model = from_pretrained(original)
    in_float = model(TOKENS).logits
    for name, q in fpsim.load_checkpoint(out).items():
        model.get_submodule(name).weight.data = torch.from_numpy(fpsim.dequantize(q)).bfloat16()
    assert not torch.equal(model(TOKENS).logits, in_float)
    assert torch.equal(from_pretrained(out)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.slow
def test_the_example_ends_with_a_checkpoint_that_passes(tmp_path):
    pytest.importorskip("transformers")
    example = Path(__file__).parents[2] / "examples/ship_smollm2.py"
    output = subprocess.check_output([sys.executable, example, tmp_path / "out", "--steps=2"], text=True)
    perplexity = {line.split()[0]: line.split()[-1] for line in output.splitlines() if "perplexity" in line}
    assert perplexity["loaded"] == perplexity["trained"] != perplexity["calibrated"] != perplexity["float"]
    assert "no findings in 210 quantized matrices" in output
