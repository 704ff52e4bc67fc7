"""Makes a backend of one plain function, by finding out its conventions."""

from types import SimpleNamespace
from typing import Any

from fpsim.harness.backend.declarations import Pins, read_declarations
from fpsim.harness.backend.protocol import BackendError
from fpsim.harness.bare.calling import Caller
from fpsim.harness.bare.casts import BareCast
from fpsim.harness.bare.dequantizer import BareDequantizer
from fpsim.harness.bare.quantizer import BareQuantizer


def adapt(module: Any, name: str, pins: Pins) -> Any:
    """With recipes it is a quantizer and with formats an encoder, unless its name says that it goes the other way."""
    declared = read_declarations(module, pins)
    backend = SimpleNamespace(**declared.constants, BARE=True, CONVENTIONS=[])
    caller = Caller(getattr(module, name), module, pins.arrays)
    widens = any(word in name.lower() for word in ("dequant", "decode", "upcast"))
    casts = bool(declared.formats) and not pins.recipes and (bool(pins.formats) or not declared.recipes)
    if len(declared.formats if casts else declared.recipes) != 1:
        raise BackendError(
            f"say what {name} computes, with one --recipe (such as nvfp4) or one --format (such as e4m3fn)"
        )
    adapter: BareCast | BareQuantizer | BareDequantizer
    if casts:
        backend.FORMATS, backend.RECIPES = declared.formats, ()
        adapter = BareCast(caller, declared, pins, decodes=widens)
        setattr(backend, *(("decode", adapter.decode) if widens else ("encode", adapter.encode)))
    else:
        backend.FORMATS, backend.RECIPES = (), declared.recipes
        layout = declared.layout if pins.layout or hasattr(module, "LAYOUT") else None
        adapter = (BareDequantizer if widens else BareQuantizer)(caller, declared, layout, pins.nibble_order)
        backend.LAYOUT = adapter.layout
        setattr(backend, "dequantize" if widens else "quantize", adapter.__call__)
    backend.CONVENTIONS = [caller.convention, *adapter.conventions]
    return backend
