"""`--backend=exec:COMMAND` on programs that list nothing, or misbehave."""

import os
import shlex
from contextlib import closing

import numpy as np
import pytest

from fpsim.harness.core.errors import BackendError
from fpsim.harness.ops import run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import Pins
from tests.bringup.support import build_c, faults, needs_cc

E4M3 = Pins(formats=("e4m3fn",))
ONES = np.ones(5, np.float32)
# Answers 1.0 to every row.
ANSWER = "sed -n '/^[0-9a-f]/s/$/ 38/p'"


def shell(script, pins=E4M3, **options):
    return closing(Backend.open(f"exec:sh -c {shlex.quote(script)}", pins, **{"in_process": True} | options))


def test_a_plain_filter_answers():
    with shell(ANSWER) as backend:
        assert backend.request("encode", ONES, "e4m3fn").value.tolist() == [0x38] * 5


@needs_cc
def test_a_program_that_lists_nothing_is_recognised_as_a_cast(tmp_path):
    with shell(f"grep -v // | {shlex.quote(str(build_c(tmp_path)))} | grep -v //", Pins()) as backend:
        assert "e4m3fn/nearest-even/saturate" in backend.declared.constants["CONVENTIONS"][0]
        assert run_check(backend, "encode", "e4m3fn").verdict == "exact"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (f"{ANSWER} | head -3", "short output: the output ends at line 3, with 3 of 5 rows"),
        (f"{ANSWER} | sed p", "line 6 is an extra row"),
        ("cat", r"line \d+, '3f800000', has 1 word"),
        (f"{ANSWER} | head -2; kill -SEGV $$", r"after line 2 \(2 rows\), the program crashed with signal 11"),
        (f"{ANSWER}; echo no licence >&2; exit 3", "exit status 3: no licence"),
    ],
)
def test_bad_output_and_crashes_name_the_cause(script, cause):
    with shell(script) as backend, pytest.raises(BackendError, match=cause):
        backend.request("encode", ONES, "e4m3fn")


def test_a_hang_is_named_and_the_program_stopped(tmp_path):
    script = f"read first || exit; echo $$ > {tmp_path}/pid; {ANSWER} | head -2; exec sleep 600"
    with shell(script, in_process=False, timeout=2) as backend:
        for _ in range(2):
            with pytest.raises(BackendError, match=r"after line 2 .* timed out"):
                backend.request("encode", ONES, "e4m3fn")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_unknown_digits_are_a_finding():
    with shell(ANSWER.replace("38", "3x")) as backend:
        result = run_check(backend, "encode", "e4m3fn")
    assert (result.verdict, faults(result)) == ("fail", ["unwritten"])


@needs_cc
def test_another_dialect_of_the_scheme_still_gets_the_directed_rows(tmp_path):
    program = shlex.quote(str(build_c(tmp_path)))
    script = f"{program} | sed '/supports.*quantize/{{/torchao/!d}}'"
    with shell(script, Pins(recipes=("nvfp4",))) as backend:
        result = run_check(backend, "quantize", "nvfp4", Settings(cases=("quantize/nvfp4/rows",)))
    assert result.checked and result.verdict == "exact"


@pytest.mark.parametrize(
    ("command", "cause"),
    [("", "needs a command"), ("./absent", "cannot run ./absent"), ("echo // supports: encode/f32/e4m3", "ambiguous")],
)
def test_a_program_that_cannot_be_used(command, cause):
    with pytest.raises(BackendError, match=cause):
        Backend.open(f"exec:{command}", in_process=True)
