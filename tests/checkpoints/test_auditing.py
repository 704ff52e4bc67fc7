"""`fpsim audit`: faults beyond the public reports, the command, its page and its pytest items."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fastpath.checkpoints import quantize_checkpoint
from tests.checkpoints import planting
from tests.checkpoints.support import audited, changed, copy_of, edit_json, exported, float_model, fpsim_command

UP, GATE = "model.layers.1.mlp.up_proj", "model.layers.1.mlp.gate_proj"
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
