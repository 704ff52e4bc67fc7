"""The directed inputs. A module's `cases()`, if it has one, yields those that the vector files hold."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module

from fpsim.golden.model import Case


def all_cases() -> Iterator[Case]:
    for module in pkgutil.iter_modules(__path__):
        yield from getattr(import_module(f"{__name__}.{module.name}"), "cases", tuple)()
