"""Installing a library, and checking one row of the report with it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from fpsim.harness.report.document import Record, read_results
from reports.catalogue import FOLDER, Library, Row

PACKAGES = Path(os.environ.get("FPSIM_LIBRARIES", FOLDER.parent / ".venv-libraries/packages")).absolute()


def folder_of(library: Library) -> Path:
    return PACKAGES / library.name


def is_installed(library: Library) -> bool:
    found = distributions(path=[str(folder_of(library))])
    return {f"{package.name.lower().replace('_', '-')}=={package.version}" for package in found} >= {*library.packages}


def install(library: Library) -> None:
    if not is_installed(library):
        shutil.rmtree(folder_of(library), ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder_of(library), *library.packages], check=True)


def environment_of(library: Library) -> dict[str, str]:
    path = os.pathsep.join(filter(None, (str(folder_of(library)), os.environ.get("PYTHONPATH"))))
    return os.environ | library.environment | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}


def check(row: Row) -> tuple[Record, str]:
    """Its results, under its name; and the run's output, if that is not as expected."""
    with tempfile.TemporaryDirectory() as folder:
        (expected := Path(folder, "expected.toml")).write_text("".join(map(_as_toml, row.expected)))
        command = [sys.executable, "-m", "fpsim", "check", *row.check]
        command += [f"--expected-failures={expected}", f"--report={folder}"]
        run = subprocess.run(
            command, env=environment_of(row.library), cwd=FOLDER.parent, capture_output=True, text=True
        )
        if not Path(folder, "results.json").exists():
            raise RuntimeError(f"{row.name} was not checked: {run.stdout}{run.stderr}")
        document = read_results(Path(folder))
    document["backends"][0]["name"] = row.name
    for record in (*document["verdicts"], *document["findings"]):
        record["backend"] = row.name
    return document, run.stdout + run.stderr if run.returncode else ""


def _as_toml(entry: dict[str, str]) -> str:
    return "[[expected]]\n" + "".join(
        f"{key} = {json.dumps(text)}\n" for key, text in entry.items() if key != "confirm"
    )
