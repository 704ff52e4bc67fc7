"""`fpsim audit`: faults beyond the public reports, the command, its page and its pytest items."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastpath
import fpsim
from fastpath.checkpoints import quantize_checkpoint
from tests.checkpoints import planting
from tests.checkpoints.support import (
    audited,
    changed,
    copy_of,
    edit_json,
    exported,
    float_model,
    fpsim_command,
    tensors_in,
)

UP, GATE = "model.layers.1.mlp.up_proj", "model.layers.1.mlp.gate_proj"
DOWN = "model.layers.1.mlp.down_proj"
ITEMS = Path(__file__).parents[2] / "conformance" / "audit"


@pytest.fixture
def models(tmp_path):
    """An NVFP4 model and its original."""
    float_model(tmp_path / "original")
    quantize_checkpoint(tmp_path / "original", tmp_path / "model", "nvfp4")
    return tmp_path / "model", tmp_path / "original"


def planted(folder, fault, name=UP):
    copy = planting.Copy(folder)
    fault(copy, copy.read.layers[name])
    copy.save()
    return folder


def exchange(tensors):
    tensors[f"{UP}.weight"], tensors[f"{GATE}.weight"] = tensors[f"{GATE}.weight"], tensors[f"{UP}.weight"]


def of_the_weight(change, name=UP):
    return lambda tensors: tensors.update({f"{name}.weight": change(tensors[f"{name}.weight"])})


@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        (exchange, "exchanged", f"matches the reference's {UP}"),
        (of_the_weight(np.transpose, "model.layers.0.self_attn.o_proj"), "transposed", "columns"),
        (of_the_weight(lambda x: x[::-1]), "row-order", "its row 128 is the reference's row 127"),
        (of_the_weight(lambda x: x * x.dtype.type(0.5)), "constant-factor", "dividing by 1.99"),
        (of_the_weight(lambda x: np.random.default_rng(0).permuted(x)), "unexplained", "its SQNR is -3"),
        (of_the_weight(lambda x: x[:128]), "shape", "the reference's [128, 128]"),
    ],
)
def test_what_only_the_reference_shows(change, cause, words, models):
    assert not audited(models[0]).findings
    (finding,) = audited(models[0], changed(models[1], change)).findings
    assert finding.topic == cause
    assert words in " ".join(finding.got.values())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda config: config["quantization_config"]["ignore"].append(UP), "config"),
        (
            lambda config: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(group_size=32),
            "config",
        ),
        (lambda config: config.pop("quantization_config"), "config"),
        (lambda config: config.update(hidden_size=256), "shape"),
        (lambda config: config.update(num_hidden_layers=3), "missing-tensor"),
    ],
)
def test_a_config_at_odds_with_the_tensors(change, cause, models):
    edit_json(models[0] / "config.json", change)
    assert [finding.topic for finding in audited(models[0]).findings] == [cause]


def mask_codes(mask):
    return lambda copy, layer: np.bitwise_and(copy.codes(layer), mask, out=copy.codes(layer))


def shift_scales(copy, layer):
    np.copyto(copy.scales(layer), np.roll(copy.scales(layer), 1))


def tenth_too_small(copy, layer):
    copy[layer.global_scale][...] *= 1.1


def last_row_unwritten(copy, layer):
    copy[layer.codes][-1] = 0


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("ct-nvfp4", mask_codes(0x0F), "unused-bits"),
        ("ct-nvfp4", mask_codes(0xEE), "unused-bits"),
        ("ct-nvfp4", mask_codes(0x77), "unexplained"),
        ("ct-nvfp4", shift_scales, "unexplained"),
        ("ct-fp8-channel", shift_scales, "unexplained"),
        ("ct-nvfp4", tenth_too_small, "constant-factor"),
        ("ct-fp8-tensor-kv", last_row_unwritten, "unexplained"),
        ("ct-nvfp4", lambda copy, layer: copy.__setitem__(layer.codes, copy[layer.codes][:-1]), "shape"),
    ],
)
def test_a_slight_fault_neither_passes_nor_gets_anothers_name(name, fault, cause, tmp_path):
    folder = planted(copy_of(name, tmp_path), fault, "model.layers.1.mlp.down_proj")
    assert [finding.topic for finding in audited(folder, exported("original-llama")).findings] == [cause]


def test_rows_that_are_right_do_not_excuse_the_others(tmp_path):
    float_model(tmp_path / "original", intermediate=1024)
    quantize_checkpoint(tmp_path / "original", tmp_path / "model", "fp8-e4m3fn-tensor")
    folder = planted(tmp_path / "model", last_row_unwritten)
    assert [finding.cases for finding in audited(folder, tmp_path / "original").findings] == [[UP]]


def test_two_faults_are_two_findings_with_their_own_layers(models):
    planted(planted(models[0], planting.nan_scales), planting.scales_zeroed, GATE)
    found = {finding.topic: finding.cases for finding in audited(*models).findings}
    assert found == {"nan-scales": [UP], "zero-scales": [GATE]}


def test_a_swizzle_is_found_under_smoothing_and_one_expert_of_a_stack_is_named(tmp_path):
    smoothed = planted(copy_of("ct-nvfp4-smoothed", tmp_path), planting.swizzled_as_plain)
    assert [f.cases for f in audited(smoothed, exported("original-llama")).findings] == [[UP]]
    stack = "model.layers.0.mlp.experts.down_proj"
    folder = changed(copy_of("gptoss-mxfp4", tmp_path), lambda tensors: tensors[f"{stack}_scales"][2].fill(0))
    assert [f.cases for f in audited(folder).findings] == [[f"{stack}[2]"]]


def test_the_command_says_what_it_is_what_is_wrong_and_what_it_cannot_show(models):
    status, text = fpsim_command("audit", models[0], "--reference", models[1], "--layers")
    assert status == 0
    for words in ("14 layers in nvfp4: code * scale / global scale", "lm_head, model.embed_tokens", "not shown"):
        assert words in text
    assert text.count("nvfp4:compressed-tensors") == 15
    status, text = fpsim_command("audit", planted(models[0], planting.own_global_scale))
    assert status == 1
    assert "fused-scales (major)" in text
    assert "a ratio of 1.25" in " ".join(text.split())  # it wraps at the terminal's width


def test_the_examples_exporter_is_caught_with_every_member_named(models, tmp_path):
    export = runpy.run_path(ITEMS.parents[1] / "examples/unfused_scales.py")["export"]
    export(models[1] / "model.safetensors", models[1] / "config.json", tmp_path / "unfused")
    (finding,) = audited(tmp_path / "unfused", models[1]).findings
    assert (finding.fault, len(finding.cases)) == ("fused-scales", 10)
    assert "model.layers.0.self_attn.qkv_proj" in finding.got


def test_a_minor_finding_passes_fail_on_major(tmp_path):
    folder = changed(
        copy_of("ct-fp8-tensor-kv", tmp_path), lambda t: [t.pop(f"model.layers.0.self_attn.{x}_scale") for x in "kv"]
    )
    assert [fpsim_command("audit", folder, f"--fail-on={least}")[0] for least in ("minor", "Major")] == [1, 0]


def test_what_cannot_be_audited_never_passes(models, tmp_path):
    with pytest.raises(ValueError, match="has no FP4 or FP8 weights"):
        audited(models[1])
    changed(models[1], lambda tensors: [tensors.update({f"x.{name}": tensors.pop(name)}) for name in list(tensors)])
    with pytest.raises(ValueError, match="has none of the model's quantized layers"):
        audited(*models)


def test_the_page_has_the_picture_and_names_stay_text(models, tmp_path):
    name = "<script>\x1b[2J\nno findings"
    for folder in (planted(models[0], planting.exponents_too_low), models[1]):
        changed(
            folder, lambda t: [t.update({key.replace("up_proj", name): t.pop(key)}) for key in list(t) if UP in key]
        )
    status, text = fpsim_command("audit", models[0], "--reference", models[1], "--report", tmp_path / "report")
    page = (tmp_path / "report/index.html").read_text()
    assert status == 1
    assert "\x1b" not in text + page
    assert "\nno findings" not in text
    assert "<script" not in page
    assert (page.count('<rect class="sound"'), page.count('<rect class="nan"')) == (26, 2)
    assert fpsim_command("report", tmp_path / "report/results.json", "--out", tmp_path / "again")[0] == 0
    assert (tmp_path / "again/index.html").read_text().count("<rect") == 28


def test_as_pytest_items_on_several_workers(models, tmp_path):
    planted(models[0], planting.nibbles_swapped)
    command = [sys.executable, "-m", "pytest", ITEMS, f"--checkpoint={models[0]}", f"--reference={models[1]}"]
    done = subprocess.run([*command, "-n2", f"--report={tmp_path}"], capture_output=True, text=True)
    assert "1 failed, 3 passed" in done.stdout
    document = json.loads((tmp_path / "results.json").read_text())
    assert [(finding["fault"], finding["cases"]) for finding in document["findings"]] == [("nibble-order", [UP])]
    assert document["verdicts"][0]["observed"] == audited(*models).observed
    done = subprocess.run([*command, "-k", "structure"], capture_output=True, text=True)
    assert "3 of 4 parts were not examined" in done.stdout


def topics(*folders):
    return [finding.topic for finding in audited(*folders).findings]


def test_a_layer_of_zeros_with_no_global_scale_is_a_note(tmp_path):
    float_model(tmp_path / "original")
    changed(tmp_path / "original", lambda t: t.update({"model.projector.weight": 0 * t[f"{UP}.weight"]}))
    quantize_checkpoint(tmp_path / "original", tmp_path / "model", "fp8-e4m3fn-row")
    result = audited(tmp_path / "model")
    assert not result.findings
    assert "all zero" in result.notes[0]


def test_every_row_of_a_float_matrix_is_compared(tmp_path):
    name, rows = "model.embed_tokens.weight", np.random.default_rng(0).normal(0, 0.02, (4096, 128)).astype(np.float16)
    float_model(tmp_path / "original")
    changed(tmp_path / "original", lambda tensors: tensors.update({name: rows}))
    quantize_checkpoint(tmp_path / "original", tmp_path / "model", "nvfp4")
    changed(tmp_path / "model", lambda tensors: tensors[name][2048:].fill(0))
    (finding,) = audited(tmp_path / "model", tmp_path / "original").findings
    assert (finding.topic, finding.cases) == ("unexplained", [name])
    assert "2,048" in finding.got[name]


def test_a_float_with_its_axes_in_another_order_is_not_passed_over(models):
    changed(models[0], of_the_weight(np.transpose, "lm_head"))
    assert any(note.startswith("unchecked") and "lm_head" in note for note in audited(*models).notes)


@pytest.mark.parametrize(
    ("name", "shape", "value", "causes"),
    [
        (f"{UP}.bias", (256,), np.inf, ["nan-codes"]),
        ("model.layers.1.input_layernorm.bias", (128,), -np.inf, ["nan-codes"]),
        ("model.layers.1.mlp.experts.down_proj", (2, 8, 8), np.inf, ["nan-codes"]),
        (f"{UP}.pre_quant_scale", (128,), np.nan, ["input-scale-invalid"]),
        (f"{UP}.pre_quant_scale", (128,), 0.5, []),
        ("model.layers.1.self_attn.bias", (1, 1, 8, 8), -np.inf, []),
    ],
)
def test_only_a_buffer_may_be_infinite(name, shape, value, causes, tmp_path):
    float_model(tmp_path / "original")
    quantize_checkpoint(tmp_path / "original", tmp_path / "model", "nvfp4:modelopt", ignore=["*.1.mlp.down_proj"])
    changed(tmp_path / "model", lambda tensors: tensors.update({name: np.full(shape, value, np.float16)}))
    edit_json(tmp_path / "model/config.json", lambda config: config["quantization_config"]["ignore"].append("*experts"))
    assert topics(tmp_path / "model") == causes


def test_codes_under_an_unknown_name_are_listed_as_unchecked(models):
    stack = "model.layers.1.mlp.experts.gate_up_proj"
    changed(models[0], lambda tensors: tensors.update({stack: np.full((2, 16, 16), np.nan, planting.E4M3)}))
    changed(models[1], lambda tensors: tensors.update({stack: np.ones((2, 16, 16), np.float32)}))
    result = audited(*models)
    assert any(note.startswith("unchecked") and stack in note for note in result.notes)
    assert not result.findings
    with pytest.warns(UserWarning, match="left out"):
        fpsim.load_checkpoint(models[0])


def test_groups_in_another_order_are_not_read_as_plain(models):
    groups = np.arange(128, dtype=np.int32) // 16
    changed(models[0], lambda t: t.update({f"{UP}.weight_g_idx": groups[::-1], f"{GATE}.weight_g_idx": groups}))
    with pytest.warns(UserWarning, match="left out"):
        checkpoint = fpsim.load_checkpoint(models[0])
    assert (list(checkpoint.foreign), GATE in checkpoint) == ([UP], True)


@pytest.mark.parametrize(
    ("fault", "cause"), [(planting.nibbles_swapped, "nibble-order"), (mask_codes(0x77), "unexplained")]
)
def test_a_minor_finding_hides_no_major_one(fault, cause, tmp_path):
    float_model(tmp_path / "original")
    changed(tmp_path / "original", of_the_weight(lambda x: (x / np.abs(x).max() / 40).astype(x.dtype), DOWN))
    quantize_checkpoint(tmp_path / "original", tmp_path / "model", "nvfp4")

    weight = tensors_in(tmp_path / "original/model.safetensors")[0][f"{DOWN}.weight"]

    def in_one_level(tensors):
        q = fastpath.quantize(weight, "nvfp4:compressed-tensors", global_scale=np.float32(1))
        tensors[f"{DOWN}.weight_packed"], tensors[f"{DOWN}.weight_scale"] = q.data, q.scales.view(planting.E4M3)
        tensors[f"{DOWN}.weight_global_scale"][...] = 1

    folders = changed(tmp_path / "model", in_one_level), tmp_path / "original"
    assert topics(*folders) == ["scales-underflow"]
    planted(folders[0], fault, DOWN)
    assert topics(*folders) == [cause]
    planted(folders[0], mask_codes(0x0F), DOWN)
    assert topics(folders[0]) == ["unused-bits"]


def test_a_quantized_reference_with_the_same_fault_does_not_excuse_it(models):
    planted(models[0], planting.global_scale_inverted, DOWN)
    assert topics(models[0], models[0]) == ["global-inverted"]


@pytest.mark.parametrize("rows", [slice(0, 100), slice(-1, None)])
def test_smoothing_excuses_no_row_outside_the_sample(rows, tmp_path):
    float_model(tmp_path / "original", intermediate=1024)
    shutil.copytree(tmp_path / "original", tmp_path / "smoothed")
    factors = np.random.default_rng(0).uniform(0.3, 3, 128)

    def smooth(tensors):
        for name, by in ((UP, factors), (GATE, factors), ("model.layers.1.input_layernorm", 1 / factors)):
            of_the_weight(lambda x, by=by: (x * by).astype(x.dtype), name)(tensors)

    quantize_checkpoint(changed(tmp_path / "smoothed", smooth), tmp_path / "model", "nvfp4")
    assert not topics(tmp_path / "model", tmp_path / "original")
    changed(tmp_path / "model", lambda t: np.bitwise_and(x := t[f"{UP}.weight_packed"][rows], 0x77, out=x))
    assert [f.cases for f in audited(tmp_path / "model", tmp_path / "original").findings] == [[UP]]


def test_a_group_that_names_a_layer_comes_before_one_for_its_class(models):
    def with_static_inputs(config):
        groups = config["quantization_config"]["config_groups"]
        inputs = groups["group_0"]["weights"] | {"dynamic": "local"}
        groups["group_1"] = groups["group_0"] | {"targets": ["re:.*down_proj"], "input_activations": inputs}

    edit_json(models[0] / "config.json", with_static_inputs)
    assert topics(models[0]) == ["input-scale-missing"]


def test_an_input_scale_under_another_formats_name_is_missing(tmp_path):
    rename = lambda t: t.update({f"{UP}.input_scale": t.pop(f"{UP}.input_global_scale")})  # noqa: E731
    assert topics(changed(copy_of("ct-nvfp4", tmp_path), rename)) == ["input-scale-missing"]


def test_each_expert_of_a_float_stack_is_compared(tmp_path):
    name, stack = "model.layers.1.mlp.experts.down_proj", np.random.default_rng(0).normal(0, 0.1, (3, 16, 16))
    float_model(tmp_path / "original")
    edit_json(tmp_path / "original/config.json", lambda config: config.update(model_type="llama4"))
    quantize_checkpoint(changed(tmp_path / "original", lambda t: t.update({name: stack})), tmp_path / "model", "nvfp4")
    assert not topics(tmp_path / "model", tmp_path / "original")
    changed(tmp_path / "model", lambda tensors: tensors.update({name: stack[[0, 1, 1]]}))
    assert [f.cases for f in audited(tmp_path / "model", tmp_path / "original").findings] == [[f"{name}[2]"]]


def test_a_stack_that_lacks_an_expert(tmp_path):
    names = [f"model.layers.0.mlp.experts.down_proj_{part}" for part in ("blocks", "scales")]
    folder = changed(copy_of("gptoss-mxfp4", tmp_path), lambda t: t.update({name: t[name][:-1] for name in names}))
    assert topics(folder) == ["missing-tensor"]
