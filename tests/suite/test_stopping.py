"""A run that is stopped, or cannot write its report, never looks like a pass."""

import signal
import subprocess
import sys
import time

import pytest

from tests.suite.running import results, run, write

SLOW = """
    import pathlib, time
    FORMATS = ["e2m1"]
    def decode(codes, format):
        pathlib.Path(__file__).with_name("started").touch()
        time.sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_and_marks_its_report(tmp_path, number):
    command = [sys.executable, "-m", "fpsim", "check", write(tmp_path / "slow.py", SLOW), "--report", tmp_path]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while not (tmp_path / "started").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(number)
        assert process.wait(50) != 0  # sooner than the call's own limit
    assert [(verdict["subject"], verdict["verdict"]) for verdict in results(tmp_path)["verdicts"]] == [
        ("incomplete", "error")
    ]


def test_an_unwritable_report_is_refused_before_any_call(tmp_path):
    kernel = write(tmp_path / "slow.py", SLOW)
    status, output = run("fpsim", "check", kernel, "--report", tmp_path / "slow.py" / "report")
    assert (status != 0, "report" in output, (tmp_path / "started").exists()) == (True, True, False)
