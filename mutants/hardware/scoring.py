"""Puts each mutant on the pipe of `fpsim verify`, and asks the oracle about those that pass."""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from mutants import suite
from mutants.hardware import oracle
from mutants.hardware.examples import EXAMPLES, Example
from mutants.hardware.mutations import Mutant, draw, population
from mutants.limits import CALL_SECONDS, cpu_limit
from mutants.scoring import CannotScore, show_progress, workers

FORMAT_VERSION = 1
TOOLS = {"cc": "gcc", "iverilog": "iverilog", "yosys": "yosys", "yosys-abc": "yosys"}
FPSIM = (sys.executable, "-m", "fpsim")
PASSED, KILLED, CRASHED, UNBUILT = "passed", "killed", "crashed", "unbuilt"

Record = dict[str, Any]


def _rows_of(op: str, rows: Path) -> Path:
    return rows / op.replace("/", "_")


def _verify(command: list[str], op: str, rows: Path, folder: Path) -> Record:
    """A hang is counted in processor time, so that a busy machine kills nothing."""
    (results := folder / "results.json").unlink(missing_ok=True)
    options = ["--timeout=0", "--max-errors=1", f"--report={folder}"]
    with (
        _rows_of(op, rows).open() as given,
        subprocess.Popen(
            command, stdin=given, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, preexec_fn=cpu_limit(CALL_SECONDS)
        ) as device,
    ):
        run = subprocess.run(
            [*FPSIM, "verify", op, *options], stdin=device.stdout, capture_output=True, env=suite.environment()
        )
        device.kill()
    if not results.exists():
        raise CannotScore(f"fpsim verify {op} gave no verdict: {run.stderr.decode()[-suite.OUTPUT_KEPT :]}")
    faults = [finding["fault"] for finding in json.loads(results.read_text())["findings"]]
    return {"verdict": KILLED if faults else CRASHED if run.returncode else PASSED, "op": op, "faults": faults}


def verdict_on(example: Example, source: str, rows: Path, folder: Path) -> Record:
    if (command := example.build(source, folder)) is None:
        return {"verdict": UNBUILT}
    verdicts = (_verify(command, op, rows, folder) for op in example.ops)
    return next((found for found in verdicts if found["verdict"] != PASSED), {"verdict": PASSED})


def _examine(rows: Path, mutant: Mutant) -> Record:
    record = {key: value for key, value in asdict(mutant).items() if key != "source"}
    with tempfile.TemporaryDirectory(dir=rows) as name:
        record |= verdict_on(EXAMPLES[mutant.file], mutant.source, rows, Path(name))
        return record | (asdict(oracle.cached_ruling(mutant, Path(name))) if record["verdict"] == PASSED else {})


def require_tools() -> None:
    if missing := sorted({package for tool, package in TOOLS.items() if not shutil.which(tool)}):
        raise CannotScore(f"the C and Verilog mutants need: apt-get install {' '.join(missing)}")


def prepare(files: list[str], rows: Path) -> None:
    """Writes the rows. Each example must pass them, since a verify that failed everything would score 100%."""
    for example in (EXAMPLES[file] for file in files):
        for op in example.ops:
            subprocess.run([*FPSIM, "gen", op, "--out", _rows_of(op, rows)], env=suite.environment(), check=True)
        if (found := verdict_on(example, example.source, rows, rows))["verdict"] != PASSED:
            raise CannotScore(f"fpsim verify does not pass {example.path.name} as it is: {found}")


def score(files: list[str], seed: int, count: int, jobs: int) -> Record:
    """The content of mutants-hardware.json."""
    everyone, records = population(files), []
    drawn = draw(everyone, seed, count)
    with tempfile.TemporaryDirectory(prefix="fpsim-mutant-") as name, workers(jobs) as pool:
        prepare(files, Path(name))
        for mutant, record in zip(drawn, pool.imap(partial(_examine, Path(name)), drawn), strict=True):
            records.append(record)
            show_progress(f"rows {len(records)}/{len(drawn)}  {record.get('outcome', record['verdict']):9} {mutant.id}")
    return {"format_version": FORMAT_VERSION, "seed": seed, "population": len(everyone), "mutants": records}
