"""An audit as pytest items: `pytest conformance/audit --checkpoint=MODEL -n 8`."""

import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
if (CHECKOUT / "fpsim").is_dir():
    sys.path.insert(0, str(CHECKOUT))

from fpsim.harness.runner import audit  # noqa: E402

findings = audit.findings


def pytest_addoption(parser: pytest.Parser) -> None:
    audit.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    audit.configure(config)
