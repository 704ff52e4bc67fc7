"""Makes a backend of one plain function, by finding out its conventions."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.emulator import KernelFault
from fpsim.harness.core.errors import BackendError, Faulted, Unavailable
from fpsim.harness.sources.bare.binding import Unbound
from fpsim.harness.sources.bare.calling import Caller
from fpsim.harness.sources.bare.casts import BareDecoder, BareEncoder
from fpsim.harness.sources.bare.dequantizer import BareDequantizer
from fpsim.harness.sources.bare.fused import FusedCaller
from fpsim.harness.sources.bare.identifying import SAY_WHAT, infer, is_product, is_round_trip, widens
from fpsim.harness.sources.bare.limits import Limits
from fpsim.harness.sources.bare.own_producer import own_producer
from fpsim.harness.sources.bare.product import BareProduct
from fpsim.harness.sources.bare.quantizer import BareQuantizer
from fpsim.harness.sources.bare.static import BareStatic, WritesScales
from fpsim.harness.sources.bare.values import parsed_arguments
from fpsim.harness.sources.bare.wrappers import wrapper_for
from fpsim.harness.sources.declarations import Pins, read_declarations
from fpsim.harness.sources.emulation import mended_interpreter
from fpsim.harness.sources.packages import installed_versions
from fpsim.records import get_recipe
from fpsim.records.producers import OWN_PRODUCER, get_producer

_NEEDS_A_GPU = re.compile(r"cuda|gpu|active drivers", re.IGNORECASE)
Bare = BareQuantizer | BareDequantizer | BareProduct | BareEncoder | BareDecoder


def function_named(module: Any, name: str) -> Any:
    """`Class.method` is that of an instance made with no arguments, if it needs one."""
    *path, last = name.split(".")
    owner = reduce(getattr, path, module)
    function = getattr(owner, last)
    needs_instance = isinstance(owner, type) and getattr(function, "__code__", None) is not None
    return getattr(owner(), last) if needs_instance and function.__code__.co_varnames[:1] == ("self",) else function


def adapt(module: Any, name: str, pins: Pins, function: Any = None, fixed: Mapping[str, Any] | None = None) -> Any:
    """`function` stands in for the module's own, and `fixed` are arguments that need no parsing."""
    declared = read_declarations(module, pins)
    arguments = parsed_arguments(pins.arguments, vars(module)) | dict(fixed or {})
    calling = FusedCaller if declared.producers else Caller
    caller = calling(function or function_named(module, name), module, arguments, pins.arrays)
    limits = Limits(
        declared,
        open_alignment=not (pins.multiple_of or hasattr(module, "MULTIPLE_OF")),
        open_dtypes=not (pins.dtypes or hasattr(module, "DTYPES")),
    )
    job = _Adaptation(name.rpartition(".")[2], caller, limits, pins)
    if hasattr(module, "LAYOUT"):
        job.pins = replace(pins, layout=declared.layout)
    try:
        with np.errstate(all="ignore"), mended_interpreter():
            adapter = job.fused(module, caller) if isinstance(caller, FusedCaller) else job.adapter()
            unrepeatable = caller.finish()
    except KernelFault as fault:
        raise Faulted(fault.kind, str(fault)) from None
    except Exception as error:
        if isinstance(error, BackendError | Unavailable) and not isinstance(error, Unbound):
            raise
        flags = replace(pins, arguments=()).flags()
        wrapper = wrapper_for(module, name, caller.binding, *job.wrapper, flags)
        if isinstance(error, Unbound):
            raise BackendError(f"cannot check {name}: {error}\n{wrapper}") from None
        if not pins.emulate and _NEEDS_A_GPU.search(str(error)):
            error.add_note("If it needs a GPU, --emulate sm_90 runs its Triton and CUDA kernels on the CPU.")
        error.add_note(f"It raised on every dtype and shape that the suite tried. {wrapper}")
        raise
    declared = limits.declared
    scheme = get_recipe(declared.recipes[-1]).scheme if declared.recipes else None
    said = [*job.remarks, caller.convention, *adapter.call_in_words(job.name, scheme), *adapter.conventions]
    about = {
        "BARE": True,
        "FORMATS": declared.formats,
        "RECIPES": declared.recipes,
        "CONVENTIONS": [*declared.constants.get("CONVENTIONS", ()), *said, *limits.remarks],
    }
    about |= {"FIRST_ANSWER_DIFFERS": unrepeatable, "trials": lambda: caller.kept}
    # The constants of an installed library were not written for the suite, so none of them is a misspelling.
    versions = installed_versions(module)
    unread = {} if versions else {other: getattr(module, other) for other in declared.unread if other.isupper()}
    defaults = {"VERSIONS": versions} | ({"DEVICE": "GPU"} if caller.arrays == "cuda" else {})
    members = defaults | unread | declared.constants | limits.constants | about | adapter.members
    return SimpleNamespace(**members, _unread=list(unread))


class _Adaptation:
    """With recipes it is a quantizer and with formats an encoder, unless its name or its parameters say otherwise."""

    def __init__(self, name: str, caller: Caller, limits: Limits, pins: Pins) -> None:
        self.name, self.caller, self.limits, self.pins = name, caller, limits, pins
        self.kind: type[Bare] = BareQuantizer
        self.remarks: list[str] = []

    @property
    def wrapper(self) -> tuple[str, str]:
        parameters, result = self.kind.wrapper
        operands = getattr(self.caller, "operands", ())
        return ", ".join([parameters, *operands]), result

    def fused(self, module: Any, caller: FusedCaller) -> Bare:
        declared = self.limits.declared
        if len(declared.producers) > 1 or len(declared.recipes) > 1:
            raise BackendError(f"say what {self.name} computes, with one --producer and one --recipe")
        is_own = declared.producers[0] == OWN_PRODUCER.name
        producer = OWN_PRODUCER if is_own else get_producer(declared.producers[0])
        caller.fuse(producer, own_producer(module, self.pins) if is_own else None, declared.constants)
        self.remarks += caller.remarks
        self.limits.declared = replace(declared, formats=())
        earlier = None if declared.recipes else self._inferred()
        if self.kind is BareEncoder:
            raise BackendError(f"{self.name} gave codes and no scales; say what it computes, with --recipe")
        adapter = self._made(earlier)
        adapter.members = caller.members(adapter.members)
        return adapter

    def adapter(self) -> Bare:
        declared, pins, binding = self.limits.declared, self.pins, self.caller.binding
        backwards = widens(self.name, binding)
        casts = bool(declared.formats) and not pins.recipes and (bool(pins.formats) or not declared.recipes)
        self.limits.declared = replace(declared, **{"recipes" if casts else "formats": ()})  # type: ignore[arg-type]
        count = len(declared.formats if casts else declared.recipes)
        if casts:
            self.kind = BareDecoder if backwards else BareEncoder
        elif is_product(self.name, binding):
            self.kind = BareProduct
        elif backwards and not is_round_trip(self.name, binding):
            self.kind = BareDequantizer
        if self.kind is BareProduct and count not in (1, 2):
            raise BackendError(f"say what {self.name} multiplies: one --recipe for both operands, or a's and then b's")
        if self.kind is BareQuantizer and count != 1 and not pins.recipes:
            return self._made(self._inferred())
        if self.kind is not BareProduct and count != 1:
            raise BackendError(f"say what {self.name} computes, {SAY_WHAT}")
        return self._made(None)

    def _inferred(self) -> np.ndarray:
        subject, x = infer(self.name, self.caller, self.limits)
        self.limits.declared = replace(self.limits.declared, **{"recipes": (), "formats": ()} | subject)  # type: ignore[arg-type]
        ((kind, (name,)),) = subject.items()
        self.kind = BareEncoder if kind == "formats" else BareQuantizer
        self.remarks.append(
            f"it computes {name} (inferred from one call): if it was meant to compute something else, "
            f"only --{kind[:-1]} shows that"
        )
        return x

    def _made(self, earlier: np.ndarray | None) -> Bare:
        adapter = self.kind(self.caller, self.limits, self.pins)
        adapter.bind()
        if not isinstance(adapter, BareQuantizer):
            adapter.detect()
            return adapter
        if "scales" in self.caller.binding and not adapter.scheme.two_level:
            self.kind = BareStatic
            static = BareStatic(self.caller, self.limits, self.pins)
            static.bind()
            try:
                static.detect()
            except WritesScales:
                self.kind = BareQuantizer
            else:
                return static
        adapter.detect(earlier)
        return adapter
