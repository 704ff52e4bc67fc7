"""Installed packages: which one a module belongs to, and importing one module without the rest."""

import sys
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType
from typing import Any

from fpsim.harness.core.errors import BackendError


def import_alone(file: Path) -> ModuleType:
    """A file on the import path, without running the `__init__` of its packages, which may need a GPU."""
    root = next((Path(entry) for entry in sys.path if (Path(entry) / file).is_file()), None)
    if root is None:
        raise BackendError(f"no such file: {file.expanduser().resolve()}")
    for folder in reversed(file.parents[:-1]):
        package = ModuleType(".".join(folder.parts))
        package.__path__ = [str(root / folder)]
        sys.modules.setdefault(package.__name__, package)
    return import_module(".".join(file.with_suffix("").parts))


def installed_versions(module: Any) -> dict[str, str]:
    """Of the package whose record lists the module's file; empty for a file of the user's own."""
    if not (file := getattr(module, "__file__", None)):
        return {}
    for folder in Path(file).parents:
        entry = f"{Path(file).relative_to(folder).as_posix()},"
        for package in distributions(path=[str(folder)]):
            if f"\n{entry}" in f"\n{package.read_text('RECORD')}":
                return {package.name: package.version}
    return {}
