"""The fault catalogue: small wrong variants of the reference. Each module here lists its own in FAULTS.

A module may also give USUAL: by operation, a function of a backend object and a subject that returns the backend's
values and the reference's on Gaussian data, for the comparison with the checks that projects usually write.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Fault:
    """`make(subject)` gives a backend object with this bug; `subject` is the one that it is scored on."""

    name: str
    fault: str
    operation: str
    subject: str
    sentence: str
    make: Callable[[str], Any]
    withheld: bool = False


def _modules() -> list[ModuleType]:
    return [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]


@cache
def catalogue() -> tuple[Fault, ...]:
    """Every third fault of a module is withheld: diagnosis never consults it, and must name it by the evidence."""
    listed = (getattr(module, "FAULTS", ()) for module in _modules())
    return tuple(replace(fault, withheld=place % 3 == 1) for faults in listed for place, fault in enumerate(faults))


def usual_trials() -> dict[str, Callable[[Any, str], tuple[Any, Any]]]:
    return {operation: trial for module in _modules() for operation, trial in getattr(module, "USUAL", {}).items()}


def lawful_variants() -> list[Fault]:
    """Correct implementations that are not the reference, from each module's LAWFUL."""
    return [variant for module in _modules() for variant in getattr(module, "LAWFUL", ())]
