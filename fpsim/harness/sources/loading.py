"""From the text of `--backend` to an object with the backend's functions."""

import pkgutil
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.bare import adapt
from fpsim.harness.sources.bare.own_producer import own_producer
from fpsim.harness.sources.declarations import Pins
from fpsim.harness.sources.locating import locate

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
    module, name = locate(spec, "backend", named)
    if name:
        return adapt(module, name, pins)
    if pins.arguments:
        raise BackendError(f"--arg is for a single function, as in {spec}:FUNCTION; a whole module takes none")
    if any(":" in producer for producer in pins.producers):
        module.producer = own_producer(module, pins)
    return module
