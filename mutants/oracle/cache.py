"""Rulings kept on disk, under a hash of the mutant, its kernel and the oracle."""

import hashlib
import json
from dataclasses import asdict
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

from mutants import ROOT, kernels, limits
from mutants.files import write_atomically
from mutants.oracle.judge import Judge, Ruling
from mutants.oracle.plans import trials_of

FOLDER = ROOT / ".cache" / "mutants"


@cache
def oracle_version() -> str:
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(limits.__file__)]
    return "".join([np.__version__, ml_dtypes.__version__, *(path.read_text() for path in files)])


@cache
def judge_of(kernel: str) -> Judge:
    return Judge(kernel, trials_of(kernel))


def ruling_on(kernel: str, source: str, folder: Path = FOLDER) -> Ruling:
    key = hashlib.sha256((oracle_version() + kernels.source_of(kernel) + source).encode()).hexdigest()
    path = folder / f"{key}.json"
    if path.exists():
        return Ruling(**json.loads(path.read_text()))
    ruling = judge_of(kernel).rule(source)
    write_atomically(path, json.dumps(asdict(ruling)))
    return ruling
