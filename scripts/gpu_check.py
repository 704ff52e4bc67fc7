"""Runs everything that needs a GPU, and writes the results to a folder. It installs nothing.

The exit status is 0 if every step passed, 1 if one failed or had nothing to run, and 2 if it could not start.
"""

import argparse
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
PASSED = "passed"
_FIND_GPU = "import torch; print(torch.cuda.get_device_name())"


@dataclass(frozen=True)
class Step:
    """`arguments` are pytest's, and {folder} is the step's own. Most of a `parallel` step's time is compilation."""

    arguments: tuple[str, ...]
    parallel: bool = False


def _suite(backend: str, *more: str, parallel: bool = False) -> Step:
    return Step(("conformance", f"--backend={backend}", "--report={folder}", *more), parallel)


# The quick ones come first, in case time on the GPU runs out.
STEPS = {
    "units": Step(("tests/gpu/test_units.py::test_the_model_has_the_gpus_bits",)),
    "offsets": Step(("tests/gpu/test_quantize.py::test_offsets_past_two_to_the_31", "-m", "slow")),
    **{backend: _suite(backend) for backend in ("torch", "triton-native", "cuda")},
    "triton": _suite("triton", parallel=True),
    "tests": Step(("tests/gpu", "--ignore=tests/gpu/test_units.py"), parallel=True),
    "benchmarks": Step(("benchmarks/test_gpu.py", "--benchmark-quiet", "--bench-report={folder}")),
}


def python(*arguments: str, **options: object) -> subprocess.CompletedProcess:
    """On this checkout, and never in Triton's interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, check=False, **options)


def run_step(step: Step, folder: Path, jobs: int) -> str:
    """Its outcome, a colon, and the counts."""
    folder.mkdir(parents=True, exist_ok=True)
    (junit := folder / "junit.xml").unlink(missing_ok=True)
    arguments = [argument.replace("{folder}", str(folder)) for argument in step.arguments]
    if step.parallel and jobs > 1 and find_spec("xdist"):
        arguments.append(f"--numprocesses={jobs}")
    with (folder / "log.txt").open("wb") as log:
        status = python(
            "-m", "pytest", "-q", "-ra", f"--junitxml={junit}", *arguments, stdout=log, stderr=log
        ).returncode
    if not junit.exists():
        return f"failed: pytest ended with status {status}"
    counts = ElementTree.parse(junit).getroot()[0].attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    passed = int(counts["tests"]) - failed - skipped
    outcome = "failed" if status else PASSED if passed else "nothing ran"
    return f"{outcome}: {passed} passed, {failed} failed, {skipped} skipped"


def run_steps(steps: dict[str, Step], out: Path, jobs: int, device: str) -> bool:
    """The summary is rewritten after each, so that a run which is cut short says how far it came."""
    outcomes = dict.fromkeys(steps, "not run")

    def save() -> None:
        lines = [device, *(f"{name:14} {outcome}" for name, outcome in outcomes.items())]
        (partial := out / ".summary.partial").write_text("\n".join(lines) + "\n", encoding="utf-8")
        partial.replace(out / "summary.txt")

    save()
    for name, step in steps.items():
        print(f"{name:14} ", end="", flush=True)
        start = time.monotonic()
        outcomes[name] = f"{run_step(step, out / name, jobs)}, in {time.monotonic() - start:.0f} s"
        print(outcomes[name], flush=True)
        save()
    return all(outcome.startswith(PASSED) for outcome in outcomes.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="gets summary.txt, and a folder with each step's log and results")
    parser.add_argument("--only", action="append", choices=STEPS, type=str.lower, help="run this step; repeatable")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes, with pytest-xdist")
    options = parser.parse_args()
    if (gpu := python("-c", _FIND_GPU, capture_output=True, text=True)).returncode:
        parser.error(f"this needs a GPU that torch can see: {gpu.stderr.strip().rpartition(chr(10))[2]}")
    try:
        (out := options.out.expanduser().resolve()).mkdir(parents=True, exist_ok=True)
        steps = {name: STEPS[name] for name in options.only or STEPS}
        passed = run_steps(steps, out, options.jobs, gpu.stdout.strip())
    except OSError as error:
        parser.error(f"cannot write to {options.out}: {error}")
    print(f"wrote {out / 'summary.txt'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
