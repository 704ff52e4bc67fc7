"""Scores the suite on machine-made mutants of kernels that share nothing with it: `python -m mutants --help`."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
