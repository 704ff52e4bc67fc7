"""Orders of block scales in memory. Each module here is found by listing the folder, and gives LAYOUT or LAYOUTS."""

import pkgutil
from importlib import import_module

from fpsim.records.layouts.base import ScaleLayout
from fpsim.records.layouts.row_major import LAYOUT as ROW_MAJOR
from fpsim.records.layouts.swizzled import LAYOUT as SWIZZLED
from fpsim.records.names import choose

__all__ = ["ROW_MAJOR", "SWIZZLED", "ScaleLayout", "get_layout", "scale_layouts"]


def _found() -> dict[str, ScaleLayout]:
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    found = [module.LAYOUT for module in modules if hasattr(module, "LAYOUT")]
    found += [layout for module in modules for layout in getattr(module, "LAYOUTS", ())]
    return {layout.name: layout for layout in (ROW_MAJOR, SWIZZLED, *found)}


_LAYOUTS = _found()  # now, since torch.compile sees through a cache and cannot list a folder


def scale_layouts() -> dict[str, ScaleLayout]:
    """By name, row-major and swizzled first."""
    return _LAYOUTS


def get_layout(layout: str | ScaleLayout) -> ScaleLayout:
    if isinstance(layout, ScaleLayout):
        return layout
    return scale_layouts()[choose("scale layout", layout, scale_layouts())]
