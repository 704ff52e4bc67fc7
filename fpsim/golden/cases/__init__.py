"""Each module here has a `cases()` that yields the golden cases of its operations."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module

from fpsim.golden.model import Case


def all_cases() -> Iterator[Case]:
    for module in pkgutil.iter_modules(__path__):
        yield from import_module(f"{__name__}.{module.name}").cases()
