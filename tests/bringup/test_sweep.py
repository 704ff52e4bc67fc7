"""The exhaustive sweep and its published digests."""

import hashlib
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim.golden import digests
from fpsim.harness.runner.sweep import parse_shards
from fpsim.records.formats import LIBRARY_NAMES
from tests.bringup.support import ENVIRONMENT, ROOT, cli

CASTS = json.loads(digests.published_path().read_text())["casts"]
FN_AND_FNUZ = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"]

ONE_BAD_INPUT = """
import fpsim
FORMATS = ["e4m3fn"]
def encode(x, format):
    codes = fpsim.encode(x, format)
    codes[x.view("u4") == 0x3F8ABCDE] = 0x38
    return codes
"""
LOW_BITS_IGNORED = """
import fpsim
FORMATS = ["e4m3fn"]
def encode(x, format):
    return fpsim.encode((x.astype("f4").view("u4") & 0xFFFF0000).view("f4"), format)
"""


def digest_by_the_stated_method(cast, name, overflow, shard):
    entry, x = CASTS[f"encode/f32/{name}/nearest-even/{overflow}"], digests.floats(shard << 24, 1 << 24)
    with np.errstate(all="ignore"):
        codes = cast(x)
    is_nan = np.isnan(fpsim.decode(np.arange(1 << fpsim.FORMATS[name].bits), name))
    codes[is_nan[codes] if entry["has_nan"] else np.isnan(x)] = entry["nan_code"]
    return hashlib.sha256(codes.data).hexdigest(), entry["sha256"][shard]


def by_ml_dtypes(name, shard):
    dtype = getattr(ml_dtypes, LIBRARY_NAMES[fpsim.FORMATS[name]])
    return digest_by_the_stated_method(lambda x: x.astype(dtype).view(np.uint8), name, "nonfinite", shard)


@pytest.mark.parametrize(("name", "shard"), list(zip(FN_AND_FNUZ, [0xC3, 0xFF, 0xBA, 0x47], strict=True)))
def test_ml_dtypes_reproduces_some_digests(name, shard):
    made, published = by_ml_dtypes(name, shard)
    assert made == published


@pytest.mark.slow
@pytest.mark.parametrize("name", FN_AND_FNUZ)
def test_ml_dtypes_reproduces_every_digest(name):
    assert [shard for shard in range(digests.SHARDS) if len(set(by_ml_dtypes(name, shard))) > 1] == []


@pytest.mark.parametrize(("name", "shard"), [("e2m1", 0xFF), ("e3m4", 0x3D), ("e8m0", 0x00)])
def test_casting_each_input_reproduces_some_digests(name, shard):
    made, published = digest_by_the_stated_method(lambda x: fpsim.encode(x, name), name, "saturate", shard)
    assert made == published == digests.shard_digest(shard, fpsim.FORMATS[name], "saturate")


@pytest.mark.slow
def test_the_published_digests_are_current():
    assert digests.render_digests() == digests.published_path().read_text()


def test_shard_choices():
    assert parse_shards(["0x3F,7e-80", "3f"]) == [0x3F, 0x7E, 0x7F, 0x80]
    for choice in ("100", "4-2", "top"):
        with pytest.raises(pytest.UsageError, match=choice):
            parse_shards([choice])


def swept(tmp_path, source, *options):
    (tmp_path / "cast.py").write_text(source)
    run = cli("sweep", "--backend=cast.py", "--report=.", *options, cwd=tmp_path)
    return run, json.loads((tmp_path / "results.json").read_text())


def test_one_bad_input_is_found_across_xdist_workers(tmp_path):
    pytest.importorskip("xdist")
    run, results = swept(tmp_path, ONE_BAD_INPUT, "--shard=3f-40", "-n2")
    assert run.returncode == 1 and "1 failed, 1 passed" in run.stdout
    (verdict,) = results["verdicts"]
    assert verdict["notes"] == [
        "1 mismatches in 2 of 256 shards",
        "0x3f8abcde (1.0838888) gives 0x38 (1), not 0x39 (1.125)",
    ]
    assert results["findings"][0]["replay"].endswith("--shard=3f")


def test_a_shard_of_subnormals_gets_the_diagnosis_of_the_whole_cast(tmp_path):
    run, results = swept(tmp_path, LOW_BITS_IGNORED, "--shard=3b")
    assert run.returncode == 1 and "truncated to bfloat16" in run.stdout
    assert [finding["fault"] for finding in results["findings"]] == ["double-rounding"]


def test_the_sweep_is_no_part_of_an_ordinary_run():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "conformance",
        "--collect-only",
        "-q",
        "--backend=fpsim",
        "--format=e5m2",
    ]
    collected = subprocess.check_output(command, cwd=ROOT, env=ENVIRONMENT, text=True)
    assert "test_encode.py::" in collected and "sweep" not in collected
