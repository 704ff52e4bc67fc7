"""The suite as a user runs it, in a process of its own."""

import shlex

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.shared_data import ROOT
from tests.suite.running import results, run, write

JAX_BUG = ["examples/jax_30467.py:quantize", "--recipe", "nvfp4", "--examples=2", "--max-elements=1"]
EXCUSE = '[[expected]]\nfault = "{}"\nreason = "known"\n'


def test_the_jax_bug_is_named_and_replays(tmp_path):
    status, output = run("fpsim", "check", *JAX_BUG, "--report", tmp_path)
    (finding,) = results(tmp_path)["findings"]
    assert (status, finding["fault"], finding["got"]["codes"]["values"]) == (1, "zero-collapse", " ".join("0" * 16))
    readme = " ".join((ROOT / "README.md").read_text().split())
    assert finding["sentence"] in output
    assert finding["sentence"] in readme
    status, replayed = run(*shlex.split(finding["replay"]))
    assert (status, finding["sentence"] in replayed) == (1, True)


def test_expected_failures_are_strict(tmp_path):
    (excuses := tmp_path / "known.toml").write_text(EXCUSE.format("zero-collapse"))
    status, output = run("fpsim", "check", *JAX_BUG, f"--expected-failures={excuses}")
    assert (status, "fail: zero-collapse (expected)" in output) == (0, True)
    status, output = run(
        "fpsim", "check", "examples/jax_30467.py:fixed", *JAX_BUG[1:], f"--expected-failures={excuses}"
    )
    assert (status, "expects zero-collapse, which does not fail" in output) == (1, True)


def test_pytest_takes_several_backends_and_the_users_tensors(tmp_path):
    special = np.full((2, 32), 0.3, ml_dtypes.bfloat16)
    save_file(
        {"layer.weight": special, "ids": np.arange(4), "zeros": np.zeros(5, np.float32)}, tmp_path / "w.safetensors"
    )
    np.save(tmp_path / "a.npy", np.linspace(-1, 1, 64))
    picky = """
        RECIPES = ["mxfp4"]
        def quantize(x, recipe):
            return fpsim.quantize(x * 0 if x.shape == (2, 32) and (x == x.flat[0]).all() else x, recipe)
    """
    backends = [f"--backend={write(tmp_path / 'picky.py', picky)}", "--backend=examples/numpy_backend.py"]
    tensors = [f"--tensors={tmp_path / name}" for name in ("w.safetensors", "a.npy")]
    status, _ = run(
        "pytest", "conformance/", *backends, *tensors, "--examples=1", "--max-elements=1", f"--report={tmp_path}"
    )
    report = results(tmp_path)
    assert status == 1
    assert [f["cases"] for f in report["findings"]] == [["quantize/mxfp4/tensors/w.safetensors/layer.weight"]]
    passing = {v["operation"]: (v["verdict"], v["dialect"]) for v in report["verdicts"] if "numpy_" in v["backend"]}
    assert passing == {"encode": ("exact", None), "decode": ("exact", None), "quantize": ("exact", "mxfp8-e4m3:ocp")}
    assert (report["schema_version"], len(report["vectors"]["sha256"])) == (1, 64)


def test_each_way_of_going_wrong_is_an_error_with_its_cause(tmp_path):
    bodies = {
        "raised ZeroDivisionError": "1 / 0",
        "crashed with signal 11": "os.kill(os.getpid(), 11)",
        "crashed with exit status 3: last words": "print('last words', flush=True); os._exit(3)",
        "timed out": "time.sleep(60)",
        "wrong shape": "return fpsim.decode(codes, format)[1:]",
        "wrong dtype": "return fpsim.decode(codes, format).astype(float)",
    }
    source = "FORMATS = ['e2m1']\ndef decode(codes, format):\n    {}"
    files = [write(tmp_path / f"b{number}.py", source.format(body)) for number, body in enumerate(bodies.values())]
    causes = [*bodies, "SyntaxError", "nothing to check", "did you mean fastpath-cpu"]
    files += [write(tmp_path / "broken.py", "def ("), write(tmp_path / "empty.py", ""), "fastpath-cpi"]
    status, _ = run("fpsim", "check", *files, "--call-timeout=2", "--case=decode/e2m1/every-code", "--report", tmp_path)
    verdicts = {verdict["backend"]: verdict for verdict in results(tmp_path)["verdicts"]}
    assert status == 1
    for file, cause in zip(files, causes, strict=True):
        assert verdicts[str(file)]["verdict"] == "error"
        assert cause in verdicts[str(file)]["errors"][0]["cause"]


def test_a_run_that_checked_nothing_fails(tmp_path):
    declines = write(
        tmp_path / "no.py", "FORMATS = ['e2m1']\ndef encode(x, format, **_):\n    raise NotImplementedError"
    )
    missing = write(
        tmp_path / "far.py", "from fpsim.harness.backend import require\nrequire('absent', install='pip install it')"
    )
    status, output = run("fpsim", "check", declines, missing, cwd=tmp_path)
    assert (status, "nothing was checked" in output, "needs absent: pip install it" in output) == (1, True, True)
    assert {path.name for path in tmp_path.iterdir()} <= {"no.py", "far.py", "__pycache__"}


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["explain", "0.3", "e4m3fn"], 0, "below 0x29 0 0101 001 0.28125 above 0x2a 0 0101 010 0.3125"),
        (["explain", "-2.5", "e2m1"], 0, "a tie result 0x0c 1 10 0 -2.0"),
        (["explain", "0,3", "e2m1"], 2, "cannot read '0,3' as a number"),
        (["check", "fpsim", "--recipe=nvfp"], 4, "did you mean nvfp4"),
        (["check", "fpsim", "--tensors=README.md"], 4, "cannot read README.md as a safetensors file"),
        (["vectors", "verify", "docs"], 2, "manifest.json: No such file"),
    ],
)
def test_messages(arguments, status, text):
    got, output = run("fpsim", *arguments)
    assert (got, text in output, "Traceback" in output) == (status, True, False), output


def test_torchao_is_identified_and_its_zero_tensor_reported(tmp_path):
    pytest.importorskip("torchao", reason="pip install torchao==0.18.0")
    run(
        "fpsim",
        "check",
        "examples/torchao_nvfp4.py:quantize",
        "--recipe=nvfp4",
        "--examples=5",
        "--max-elements=1",
        "--report",
        tmp_path,
    )
    report = results(tmp_path)
    assert [(v["dialect"], v["errors"]) for v in report["verdicts"]] == [("nvfp4:torchao", [])]
    found = [(finding["fault"], finding["case"].rpartition("/")[2]) for finding in report["findings"]]
    assert found == [("zero-amax", "zero-tensor.f32"), ("zero-amax", "vanishing.f32")]
