"""From the text of `--backend` to an object with the backend's functions."""

import pkgutil
import sys
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.bare import adapt
from fpsim.harness.sources.declarations import Pins
from fpsim.harness.sources.packages import import_alone
from fpsim.records.names import unknown_name

# Both the entry-point group and the package of built-in adapters, which the harness knows only by name.
ADAPTERS = "fpsim.backends"
DEFAULT_BACKENDS = ("fastpath-cpu", "triton")


def named_backends() -> dict[str, str]:
    """Each built-in or registered name, with its module. Nothing is imported."""
    folder = Path(__file__).parents[2] / "backends"
    modules = (module.name for module in pkgutil.iter_modules([str(folder)]) if not module.name.startswith("_"))
    built_in = {name.replace("_", "-"): f"{ADAPTERS}.{name}" for name in modules}
    return {point.name: point.value for point in entry_points(group=ADAPTERS)} | built_in | {"fpsim": "fpsim"}


def load(spec: str, pins: Pins) -> Any:
    if spec.startswith("exec:"):
        return import_module(f"{ADAPTERS}._external").connect(spec.removeprefix("exec:"), pins)
    named = named_backends()
    if target := named.get(spec) or named.get(spec.lower().replace("_", "-")):
        return pkgutil.resolve_name(target)
    source, _, name = spec.rpartition(":")
    if not (source and all(part.isidentifier() for part in name.split("."))):
        source, name = spec, ""
    if source.lower().endswith(".py"):
        module = _run_file(Path(source)) if Path(source).expanduser().is_file() else import_alone(Path(source))
    elif all(part.isidentifier() for part in source.split(".")) and find_spec(source.partition(".")[0]):
        module = import_module(source)
    else:
        raise BackendError(f"{unknown_name('backend', source, named)} (or give a module, file.py or file.py:function)")
    if not name:
        return module
    owner = module
    for part in name.split("."):
        if not hasattr(owner, part) or (name.endswith(part) and not callable(getattr(owner, part))):
            raise BackendError(f"in {source}: {unknown_name('function', part, _own_functions(owner))}")
        owner = getattr(owner, part)
    return adapt(module, name, pins)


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
