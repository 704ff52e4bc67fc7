"""From file.py, a module's name, or either with :function, to the module."""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.packages import import_alone
from fpsim.records.names import unknown_name


def locate(spec: str, what: str, named: Iterable[str]) -> tuple[Any, str]:
    """With the function's name, or "". For a complaint, `spec` is a `what`, of which some are `named`."""
    source, _, name = spec.rpartition(":")
    if not (source and all(part.isidentifier() for part in name.split("."))):
        source, name = spec, ""
    if source.lower().endswith(".py"):
        module = _run_file(Path(source)) if Path(source).expanduser().is_file() else import_alone(Path(source))
    elif all(part.isidentifier() for part in source.split(".")) and find_spec(source.partition(".")[0]):
        module = import_module(source)
    else:
        raise BackendError(f"{unknown_name(what, source, named)} (or give a module, file.py or file.py:function)")
    if not name:
        return module, ""
    owner = module
    for part in name.split("."):
        if not hasattr(owner, part) or (name.endswith(part) and not callable(getattr(owner, part))):
            raise BackendError(f"in {source}: {unknown_name('function', part, _own_functions(owner))}")
        owner = getattr(owner, part)
    return module, name


def _own_functions(module: Any) -> list[str]:
    return [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]


def _run_file(path: Path) -> Any:
    path = path.expanduser().resolve()
    # The file may be called torch.py, so it must not take its own name in sys.modules or come first on the path.
    spec = spec_from_file_location(f"fpsim_backend_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
