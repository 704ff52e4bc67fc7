"""Checks one file with the suite, through its command line and results.json alone."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mutants import ROOT
from mutants.limits import CALL_SECONDS

RUN_SECONDS = 600
OUTPUT_KEPT = 2000


@dataclass(frozen=True)
class Check:
    status: int | None  # None: the run itself did not end
    verdicts: list[str]
    findings: list[dict[str, Any]]
    errors: list[Any]
    seconds: float
    output: str  # its end, kept only where there are no results to read

    @property
    def verdict(self) -> str:
        """A run that crashed or checked nothing has neither killed a mutant nor passed it."""
        if self.status == 1 and {"fail", "error"} & set(self.verdicts):
            return "killed"
        return "passed" if self.status == 0 and self.verdicts else "no-verdict"


def environment() -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
        # Without bytecode, every run would compile the same imports again.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(ROOT / ".cache" / "bytecode"),
    }


def run(command: list[str], folder: Path) -> tuple[int | None, str]:
    log = folder / "output.txt"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment(), stdout=output, stderr=output, start_new_session=True
        )
    try:
        status = process.wait(RUN_SECONDS)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        # The suite's own workers may still be inside a mutant that hangs.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return status, log.read_text(errors="replace")


def check(kernel: str, source: str) -> Check:
    """Each run has a folder of its own, so that none learns from another's saved examples."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="fpsim-mutant-") as name:
        folder = Path(name)
        (folder / f"{kernel}.py").write_text(source)
        arguments = [f"{kernel}.py", "--report=report", f"--call-timeout={CALL_SECONDS}", "-x"]
        status, output = run([sys.executable, "-m", "fpsim", "check", *arguments], folder)
        seconds = round(time.monotonic() - start, 1)
        path = folder / "report" / "results.json"
        if not path.exists():
            return Check(status, [], [], [], seconds, output[-OUTPUT_KEPT:])
        results = json.loads(path.read_text())
    findings = [{key: finding[key] for key in finding if key != "mismatch_map"} for finding in results["findings"]]
    errors = [error for verdict in results["verdicts"] for error in verdict["errors"]]
    return Check(status, [verdict["verdict"] for verdict in results["verdicts"]], findings, errors, seconds, "")
