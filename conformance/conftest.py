"""Hooks the suite into pytest. It works from a checkout that was never installed, and from the installed package."""

import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parent.parent
if (CHECKOUT / "fpsim").is_dir():
    sys.path.insert(0, str(CHECKOUT))

from fpsim.harness.runner import plugin  # noqa: E402

evidence = plugin.evidence
collect_ignore = ["audit"]  # which runs by itself, on a checkpoint


def pytest_addoption(parser: pytest.Parser) -> None:
    plugin.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    plugin.configure(config)
