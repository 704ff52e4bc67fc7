"""Outside test data, which lies beside the checkout and is not part of it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = Path(os.environ.get("FPSIM_SHARED", ROOT.parent / "shared"))


def shared(relative):
    path = SHARED / relative
    if not path.exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{relative} is outside data; set FPSIM_SHARED to the folder that holds it")
    return path
