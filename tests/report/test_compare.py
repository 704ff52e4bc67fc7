"""`fpsim compare`."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import fpsim
from fpsim.fidelity import compare_recipes, loss
from tests.report.support import fpsim_command


def gaussian(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_a_block_worked_by_hand():
    """Under scale 1, 7 clips to 6, 0.2 is flushed, and 1 is kept."""
    figures = loss(np.float32([[7, 0.2, 1, 1] + [0] * 28]), fpsim.get_recipe("mxfp4")).figures()
    assert figures == {
        "sqnr_db": pytest.approx(10 * np.log10(51.04 / 1.04)),
        "flushed": 0.25,
        "saturated": 0.25,
        "bits_per_element": 4.25,
    }


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4:te", "nvfp4-2d", "mxfp6-e3m2", "fp8-e5m2-tensor", "fp8-e4m3fn-row"])
@pytest.mark.parametrize("shape", [(3, 21, 50), (2, 70_000)])
def test_the_figures_are_those_of_a_round_trip(recipe, shape):
    x = gaussian(*shape).astype(ml_dtypes.bfloat16)
    wide, y = x.astype(np.float64), fpsim.dequantize(fpsim.quantize(x, recipe))
    figures = loss(x, fpsim.get_recipe(recipe)).figures()
    assert figures["sqnr_db"] == pytest.approx(10 * np.log10(np.sum(wide**2) / np.sum((wide - y) ** 2)), abs=1e-4)
    assert figures["flushed"] == np.mean(y[wide != 0] == 0)


@pytest.mark.parametrize(
    ("recipe", "clips"), [("mxfp4:ocp", True), ("mxfp4:round-up", False), ("fp8-e4m3fn-row", False)]
)
def test_reaching_the_largest_code_is_not_saturating(recipe, clips):
    assert bool(loss(gaussian(64, 64), fpsim.get_recipe(recipe)).saturated) == clips


def test_awkward_tensors_are_measured_and_integers_passed_over(tmp_path):
    tensors = {
        "zeros": np.zeros((2, 32), np.float32),
        "empty": np.zeros((0, 4), np.float16),
        "scalar": np.array(2.5),
        "huge": gaussian(2, 32) * np.float32(1e37),
        "[red]spoiled\x1b": np.float16([7, np.nan, np.inf]),
        "steps": np.arange(3),
    }
    save_file(tensors, path := tmp_path / "model.safetensors")
    found = {
        tensor["name"]: tensor for tensor in json.loads(fpsim_command("compare", path, "--json").stdout)["tensors"]
    }
    assert found.keys() == tensors.keys() - {"steps"}
    assert found["zeros"]["recipes"]["nvfp4:torchao"]["sqnr_db"] is None
    assert 15 < found["huge"]["recipes"]["nvfp4:torchao"]["sqnr_db"] < 25
    table = fpsim_command("compare", path, "--recipe", "MXFP4").stdout.splitlines()
    row = table[table.index(r"[red]spoiled\x1b  float16 [3], 2 NaN or infinite taken as 0") + 1]
    assert row.split() == ["mxfp4:ocp", "16.90", "0.000%", "100.000%", "6.67"]


def test_bad_input_is_named_before_any_work(tmp_path):
    (path := tmp_path / "cut.safetensors").write_bytes(b"\x40" + bytes(20))
    with pytest.raises(ValueError, match=r"cannot read .*cut\.safetensors"):
        fpsim_command("compare", path)
    with pytest.raises(ValueError, match="did you mean mxfp4"):
        fpsim_command("compare", path, "--recipe", "mxfp44")


def test_one_tensor_is_in_memory_at_a_time(tmp_path):
    x, steps = gaussian(2048, 1024), []
    save_file({f"layer{n}": x for n in range(4)}, path := tmp_path / "model.safetensors")
    tracemalloc.start()
    compare_recipes([path], [fpsim.get_recipe("mxfp4")], lambda: steps.append(1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(steps) == 4
    assert peak < 2 * x.nbytes


def test_a_quantized_weight_and_its_scales_are_passed_over_with_a_word(tmp_path):
    tensors = {
        "embed.weight": gaussian(2, 32),
        "norm.scale": gaussian(32),
        "attention.k_scale": np.ones(1, np.float32),
        "attention.k.weight": np.ones((2, 32), ml_dtypes.float8_e4m3fn),
        "attention.k.weight_scale_inv": np.ones((1, 1), np.float32),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    comparison = json.loads(fpsim_command("compare", tmp_path, "--recipe=mxfp4", "--json").stdout)
    assert [tensor["name"] for tensor in comparison["tensors"]] == ["embed.weight", "norm.scale"]
    assert fpsim_command("compare", tmp_path, "--recipe=mxfp4").stdout.splitlines()[-2:] == [
        f"{tmp_path}: passed over 1 tensor in F8_E4M3, such as attention.k.weight",
        f"{tmp_path}: passed over 2 tensors of scales, such as attention.k.weight_scale_inv",
    ]


def test_npz_and_pt_files_give_the_figures_of_their_tensors(tmp_path):
    torch, x = pytest.importorskip("torch"), gaussian(4, 32)
    np.savez(tmp_path / "w.npz", w=x, steps=np.arange(3))
    torch.save({"model": {"w": torch.from_numpy(x)}, "steps": torch.arange(3)}, tmp_path / "w.pt")
    recipe = fpsim.get_recipe("mxfp4")
    for name in ("w.npz", "w.pt"):
        comparison = compare_recipes([tmp_path / name], [recipe], lambda: None)
        assert comparison["overall"] == {recipe.name: loss(x, recipe).figures()}
        assert "1 tensor in int64" in comparison["passed_over"][0]
