"""Makes a backend of one plain function, by finding out its conventions."""

import re
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.bare.calling import Caller
from fpsim.harness.sources.bare.casts import BareCast
from fpsim.harness.sources.bare.dequantizer import BareDequantizer
from fpsim.harness.sources.bare.quantizer import BareQuantizer
from fpsim.harness.sources.declarations import Pins, read_declarations


def adapt(module: Any, name: str, pins: Pins) -> Any:
    """With recipes it is a quantizer and with formats an encoder, unless its name says that it goes the other way."""
    declared = read_declarations(module, pins)
    caller = Caller(getattr(module, name), module, pins.arrays)
    widens = any(word in name.lower() for word in ("dequant", "decode", "upcast"))
    casts = bool(declared.formats) and not pins.recipes and (bool(pins.formats) or not declared.recipes)
    if len(declared.formats if casts else declared.recipes) != 1:
        raise BackendError(
            f"say what {name} computes, with one --recipe (such as nvfp4) or one --format (such as e4m3fn)"
        )
    if hasattr(module, "LAYOUT"):
        pins = replace(pins, layout=declared.layout)
    adapter: BareCast | BareQuantizer | BareDequantizer
    if casts:
        adapter = BareCast(caller, declared, pins, decodes=widens)
    elif widens and not _is_round_trip(name, caller):
        adapter = BareDequantizer(caller, declared, pins)
    else:
        adapter = BareQuantizer(caller, declared, pins)
    subjects = {"FORMATS": declared.formats, "RECIPES": ()} if casts else {"FORMATS": (), "RECIPES": declared.recipes}
    about = {"BARE": True, "CONVENTIONS": [caller.convention, *adapter.conventions]}
    unread = {other: getattr(module, other) for other in declared.unread if other.isupper()}
    return SimpleNamespace(**unread | declared.constants | subjects | about | adapter.members, _unread=list(unread))


def _is_round_trip(name: str, caller: Caller) -> bool:
    """A dequantizer needs codes and scales, and `quant_dequant` quantizes first."""
    return len(caller.parameters) == 1 or bool(re.search(r"(?<!de)quant\w*dequant|fake", name.lower()))
