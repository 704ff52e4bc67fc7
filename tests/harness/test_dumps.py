"""`fpsim diagnose` and `fpsim.testing.diagnose`."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import fpsim
from fpsim import cli, testing
from fpsim.golden.store import shipped
from fpsim.golden.tensors import F32, exact_ties, varied
from fpsim.harness.ops.quantize.mutants import MUTANTS
from fpsim.records.arguments import to_torch

WRONG = {mutant.name.removeprefix("quantize-"): mutant for mutant in MUTANTS}
# These need a second call, a view, or the global scale that the caller gave, none of which a dump holds.
BEYOND_ONE_CALL = {
    *("scales-cached-by-shape", "buffer-reused", "input-overwritten", "global-latched", "strides-ignored"),
    *("given-global-ignored", "largest-expert-scale", "first-expert-scale"),
}
# One global scale that is too large does not show that it is a floor.
NAMED_OTHERWISE = {"global-has-floor": "scale-misapplied"}
# The golden case, the shape or the magnitude that shows a fault, where a plain matrix does not.
SHOWN_BY = {
    "global-fixed-at-one": "small.f32",
    "subnormal-scales-flushed": "scale-ties.f32",
    "global-has-floor": "tiny.f32",
    "amax-has-floor": 2.0**-13,
    "last-lane-missed": (256, 384),
    "global-inverted-on-elements": "ties-1.f32",
    "zero-tensor": "zero-tensor.f32",
    "zero-block": "zero-block.f32",
    "reciprocal-overflows": "vanishing.f32",
    "least-scale": "least-scale.f32",
    "quotient-via-float16": "ordinary.f32",
    "subnormal-elements-flushed": "outliers.f32",
    "scale-not-clamped": "saturating.f32",
    "nan-dropped": "nan.f32",
    "fnuz-signed-zero": "outliers.f32",
    "reciprocal-for-division": "ties-0.f32",
    "scales-transposed": (256, 384),
    "offsets-15-bit": (136, 256),
    "offsets-16-bit": (264, 256),
    **dict.fromkeys(("swizzle-padding-dirty", "last-nibble-dirty", "tail-dropped", "tail-reads-on"), (130, 201)),
}
X = np.random.default_rng(0).standard_normal((128, 128), np.float32)


def faults(result):
    return [finding.fault for finding in result.findings]


def parts(x, q):
    codes = q.codes if isinstance(q, fpsim.Quantized) else q.data
    return {"x": x, "codes": codes, "scales": q.scales} | ({"g": q.global_scale} if q.recipe.scheme.two_level else {})


@pytest.mark.parametrize("name", sorted(WRONG.keys() - BEYOND_ONE_CALL - {"ties-away"}))
def test_a_wrong_quantizer_is_named_from_one_call(name):
    mutant, shown_by, given = WRONG[name], SHOWN_BY.get(name, (128, 256)), None
    scheme = fpsim.get_recipe(mutant.subject).scheme
    if isinstance(shown_by, str):
        (case,) = [case for case in shipped().cases("quantize", scheme) if case.name == shown_by]
        x, given = case.inputs["x"], case.variants[0].options.get("global_scale")
        if given is not None and fpsim.get_recipe(mutant.subject).global_divides:
            given = 1 / given
    elif isinstance(shown_by, float):
        x = varied("dump", scheme, (128, 256), F32) * shown_by
    else:
        x = varied("dump", scheme, shown_by, F32)
    with np.errstate(all="ignore"):
        q = mutant.make(mutant.subject).quantize(x, mutant.subject, global_scale=given)
    assert faults(testing.diagnose(x, q, recipe=mutant.subject)) == [NAMED_OTHERWISE.get(name, mutant.fault)]


def test_a_tie_rule_shows_in_one_call_only_against_a_dialect():
    x = exact_ties(fpsim.get_recipe("nvfp4").scheme, F32)[1]
    q = WRONG["ties-away"].make("nvfp4").quantize(x, "nvfp4", global_scale=np.float32(2))
    assert testing.diagnose(x, q, recipe="nvfp4").verdict == "lawful"
    assert testing.diagnose(x, q, recipe="nvfp4:torchao").verdict == "fail"


INPUTS = {
    "whole tiles": X,
    "widened to be saved": (X[:8] / 50).astype(ml_dtypes.bfloat16),
    "small float16": (X[:8] / 200).astype(np.float16),
    "ragged and sparse": np.maximum(X[:5, :100], 0),
    "gradient": X[:8] / 1e6,
}
SCHEMES = (
    "nvfp4",
    "nvfp4-1level",
    "nvfp4-2d",
    "mxfp4",
    "mxfp6-e3m2",
    "mxfp8-e4m3",
    "fp8-e4m3fnuz-row",
    "fp8-e5m2-tensor",
)


@pytest.mark.parametrize("recipe", [r for r in fpsim.RECIPES.values() if r.scheme.name in SCHEMES], ids=str)
def test_a_right_dump_passes_and_names_a_dialect_with_its_bits(recipe):
    for name, x in INPUTS.items():
        if name == "gradient" and recipe.scheme.name == "nvfp4-1level":
            continue  # without a global scale it is all zeros
        q = fpsim.quantize(x, recipe)
        saved = x.astype(np.float32) if name == "widened to be saved" else x
        packed = fpsim.pack(q, swizzle=recipe.scheme.scale_format is not None)
        result = testing.diagnose(
            parts(saved, packed), recipe=recipe.name if recipe.facts.narrows_elements else recipe.scheme.name
        )
        assert result.verdict == "exact", name
        named = fpsim.quantize(x, result.dialect)
        assert np.array_equal(named.codes, q.codes) and np.array_equal(named.scales, q.scales), name


def test_swizzled_scales_are_found_when_nearly_all_are_equal():
    x = np.ones((128, 128), np.float32) + X / 100 + 0.2
    x[5, 40] = 9
    x[:, 1::32] += np.linspace(0, 0.7, 512).reshape(128, 4)
    assert testing.diagnose(parts(x, fpsim.pack(fpsim.quantize(x, "mxfp4"), swizzle=True)), recipe="mxfp4").passed


def test_swapped_nibbles_are_named_among_zeros():
    x = np.maximum(X, 0)
    saved = parts(x, fpsim.pack(fpsim.quantize(x, "nvfp4")))
    saved["codes"] = saved["codes"] << 4 | saved["codes"] >> 4
    assert faults(testing.diagnose(saved, recipe="nvfp4")) == ["nibble-order"]
    assert testing.diagnose(saved, recipe="nvfp4", nibble_order="high-first").passed


def test_values_that_are_lost_outside_the_core_domain_do_not_pass():
    x = X.copy()
    x[64:] /= 1e6
    saved = parts(x, fpsim.quantize(x, "fp8-e4m3fn-row"))
    saved["codes"][64:] = 0
    assert faults(testing.diagnose(saved, recipe="fp8-e4m3fn-row")) == ["zero-collapse"]


@pytest.mark.parametrize("dialect", ["nvfp4:torchao", "nvfp4:te"])
def test_a_calibrated_global_scale_is_not_blamed(dialect):
    for multiplier in (0.004, 0.0005):
        q = fpsim.quantize(X, dialect, global_scale=1 / multiplier if dialect == "nvfp4:te" else multiplier)
        result = testing.diagnose(parts(X, q), recipe="nvfp4")
        assert result.verdict == "exact" and "taken for the caller's" in result.conventions[-1]
        assert not testing.diagnose(parts(X, q), recipe="nvfp4", scale_from="amax").passed
    q = fpsim.quantize(X, dialect, global_scale=250 if dialect == "nvfp4:te" else 0.004)
    assert faults(testing.diagnose(parts(X, q) | {"scales": q.scales.T.copy()}, recipe="nvfp4")) == ["scale-index"]


def test_experts_may_each_have_their_own_global_scale():
    x = X.reshape(2, 64, 128) * np.float32([[[1]], [[5]]])
    scales = fpsim.expert_scales(x, "nvfp4")
    for given, passes in ((scales, True), (np.full_like(scales, scales.max()), False)):
        q = fpsim.quantize(x, "nvfp4", global_scale=given)
        assert testing.diagnose(x, q, scale_from="amax").passed == passes


@pytest.fixture
def diagnose(monkeypatch, capsys, tmp_path):
    """Runs the command in a folder of its own. Tensors that are given are saved as its dump."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **tensors):
        if tensors:
            np.savez("dump.npz", **tensors)
        monkeypatch.setattr(sys, "argv", ["fpsim", "diagnose", *arguments, *(["dump.npz"] if tensors else [])])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, " ".join("".join(capsys.readouterr()).split())

    return run


RIGHT = parts(X, fpsim.pack(fpsim.quantize(X, "nvfp4:te")))


def test_a_finding_exits_with_1_and_is_reported(diagnose, tmp_path):
    status, output = diagnose("--recipe=nvfp4", "--nibble-order=high-first", "--report=out", **RIGHT)
    (finding,) = json.loads((tmp_path / "out" / "results.json").read_text())["findings"]
    assert (status, finding["fault"], finding["sentence"] in output) == (1, "nibble-order", True)
    assert finding["replay"].startswith("fpsim diagnose --recipe=nvfp4")


@pytest.mark.parametrize(
    "changes",
    [
        {"codes": RIGHT["codes"].view(np.int32)},
        {"codes": RIGHT["codes"].astype(np.int64)},
        {"codes": fpsim.decode(fpsim.quantize(X, "nvfp4:te").codes, "e2m1")},
        {"scales": RIGHT["scales"].view(ml_dtypes.float8_e4m3fn)},
        {"scales": RIGHT["scales"].view(ml_dtypes.float8_e5m2)},
        {"x": X.astype(">f4"), "out": X},
    ],
)
def test_parts_may_come_in_any_dtype(diagnose, changes):
    status, output = diagnose("--recipe=nvfp4", **RIGHT | changes)
    assert (status, "(is nvfp4:te)" in output) == (0, True), output


def test_parts_are_found_by_shape_or_by_flags(diagnose):
    renamed = dict(zip("abcd", RIGHT.values(), strict=True))
    save_file(renamed, "dump.safetensors")
    assert diagnose("dump.safetensors", "--recipe=nvfp4")[0] == 0
    status, output = diagnose("--recipe=nvfp4", e=-X, **renamed)
    assert (status, "say which with --x=NAME" in output) == (2, True)
    flags = ["--recipe=nvfp4", "--codes=b", "--scales=c", f"--global={float(RIGHT['g'])!r}"]
    assert [diagnose(*flags, f"--x={name}", e=-X, **renamed)[0] for name in "ae"] == [0, 1]


def test_pt_files_are_read_for_their_tensors_alone(diagnose):
    torch = pytest.importorskip("torch")
    tensors = {name: to_torch(array) for name, array in RIGHT.items()}
    torch.save({"layer": tensors | {"scales": tensors["scales"].view(torch.float8_e4m3fn)}, "step": 3}, "dump.pt")
    assert diagnose("dump.pt", "--recipe=nvfp4")[0] == 0
    torch.save(tensors | {"more": np.ones(3)}, "dump.pt")
    status, output = diagnose("dump.pt", "--recipe=nvfp4")
    assert (status, "objects besides tensors" in output) == (2, True)


WITH_NAN = X.copy()
WITH_NAN[1, 2] = np.nan


@pytest.mark.parametrize(
    ("flags", "tensors", "cause"),
    [
        (["--recipe=nvfp4", "absent.npz"], {}, "No such file"),
        (["--recipe=mxfp4"], RIGHT, "scales of the wrong shape"),
        (["--recipe=nvfp4", "--layout=unpacked"], RIGHT, "codes of the wrong shape"),
        (["--recipe=nvfp4:te", "--global-scale=multiply"], RIGHT, "does not multiply"),
        (["--recipe=nvfp4"], RIGHT | {"x": X[:0]}, "must be a tensor of floats"),
        (["--recipe=nvfp4"], RIGHT | {"codes": np.full(X.shape, 17, np.uint8)}, "0x11, which does not fit"),
        (["--recipe=nvfp4"], {name: RIGHT[name] for name in ("x", "codes", "scales")}, "try nvfp4-1level"),
        (["--recipe=nvfp4"], parts(0 * X, fpsim.quantize(0 * X, "nvfp4")), "all zeros"),
        (["--recipe=nvfp4"], RIGHT | {"x": WITH_NAN, "g": np.float32("nan")}, "NaN or infinity at [1, 2]"),
    ],
)
def test_what_cannot_be_judged_exits_with_2(diagnose, flags, tensors, cause):
    status, output = diagnose(*flags, **tensors)
    assert (status, cause in output) == (2, True), output
