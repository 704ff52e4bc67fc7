"""The sweep takes minutes, so it runs only when this folder is named: `pytest conformance/sweep --backend=B`."""

from pathlib import Path

import pytest

from fpsim.harness.runner import sweep

FOLDER = Path(__file__).parent


def pytest_addoption(parser: pytest.Parser) -> None:
    sweep.add_options(parser)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    sweep.configure(config, FOLDER)


def pytest_ignore_collect(config: pytest.Config) -> bool | None:
    return None if sweep.is_named(config, FOLDER) else True
