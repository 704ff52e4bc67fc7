"""The suite's command-line options, shared by `pytest conformance/` and `fpsim check`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from fpsim.checkpoints.files import locate
from fpsim.emulator import TARGETS
from fpsim.golden.files import require_writable
from fpsim.harness.core.severity import EDGE, SEVERITIES
from fpsim.harness.ops.check import Settings
from fpsim.harness.sources.bare.arrays import KINDS
from fpsim.harness.sources.bare.values import split_argument
from fpsim.harness.sources.declarations import (
    GLOBAL_SCALES,
    NIBBLE_ORDERS,
    Pins,
    checked_slack,
    layout_names,
    parse_multiple,
    producer_name,
    subject_name,
)
from fpsim.records import OVERFLOWS
from fpsim.records.arguments import CAST_DTYPES
from fpsim.records.formats import spelling_of
from fpsim.records.names import choose
from fpsim.records.producers import PRODUCERS
from fpsim.records.units import load_definitions
from fpsim.tensor_files import float_tensor_names


def _many(metavar: str, text: str) -> dict[str, Any]:
    return {"action": "append", "default": [], "metavar": metavar, "help": f"{text}; repeatable"}


def _one_of(choices: tuple[str, ...], text: str) -> dict[str, Any]:
    return {"choices": choices, "type": str.lower, "help": text}


OPTIONS: dict[str, dict[str, Any]] = {
    "--backend": _many("SPEC", "a built-in name, module, file.py, file.py:function or exec:COMMAND"),
    "--recipe": _many("NAME", "check this recipe: bare for any lawful dialect, scheme:dialect for exactly its bits"),
    "--format": _many("NAME", "check casts to and from this format"),
    "--producer": _many("NAME", f"what precedes a fused quantizer: {', '.join(PRODUCERS)}, or file.py:function"),
    "--chain": {"metavar": "STEPS", "help": "the steps that a fused kernel must round, such as normed,output; or none"},
    "--arg": _many("NAME=VALUE", "an argument of a bare function, as in group_size=128 or dtype=torch.float16"),
    "--definitions": _many("FILE", "a TOML file of formats and units, whose names can then be used"),
    "--case": _many("ID", "run only the cases with this id, leading part of an id, or glob"),
    "--tensors": _many("PATH", "also check on the float tensors of a file, a model folder or a Hub id"),
    "--expected-failures": _many("FILE", "a TOML file of known failures, each of which must still occur"),
    "--fail-on": _one_of(SEVERITIES, "the least severity that fails the run") | {"default": EDGE},
    "--report": {"metavar": "DIR", "type": Path, "help": "write the results to this folder"},
    "--dtype": _many("NAME", "the backend takes this input dtype, and no others than those named"),
    "--multiple-of": {
        "metavar": "[ROWSx]COLUMNS",
        "help": "the backend takes only shapes aligned to this; `block` for whole blocks",
    },
    "--ndim": {"type": int, "choices": (2,), "help": "the backend takes only matrices"},
    "--contiguous": {"action": "store_true", "help": "the backend takes no strided views"},
    "--layout": _one_of(layout_names(), "how codes and scales are stored"),
    "--global-scale": _one_of(GLOBAL_SCALES, "what dequantizing does with the global scale"),
    "--nibble-order": _one_of(NIBBLE_ORDERS, "where a bare function puts the even FP4 element"),
    "--arrays": _one_of(tuple(KINDS), "what a bare function takes"),
    "--overflow": _one_of(OVERFLOWS, "the overflow policy of a bare cast"),
    "--slack": {"type": float, "metavar": "RATIO", "help": "more room in the laws: 0.004 for a bfloat16 multiplier"},
    "--emulate": _one_of(tuple(TARGETS), "compile Triton and CUDA kernels for this GPU, and emulate them on the CPU"),
    "--examples": {"type": int, "metavar": "N", "help": "random examples a recipe, for the laws"},
    "--max-elements": {"type": int, "metavar": "N", "help": "leave out larger shapes, for a slow backend"},
    "--huge": {"action": "store_true", "help": "also quantize a tensor of over 2^31 elements (needs about 8 GB)"},
    "--call-timeout": {"type": float, "metavar": "SECONDS", "help": "when a call has hung"},
    "--in-process": {"action": "store_true", "help": "run backends in this process, for a debugger"},
}


def pins_from(options: Namespace) -> Pins:
    load_definitions(*options.definitions)
    if options.multiple_of is not None:
        parse_multiple(options.multiple_of)
    return Pins(
        recipes=tuple(map(subject_name, options.recipe)),
        formats=tuple(map(spelling_of, options.format)),
        dtypes=tuple(choose("dtype", name, CAST_DTYPES) for name in options.dtype),
        multiple_of=options.multiple_of,
        ndim=options.ndim,
        layout=options.layout,
        global_scale=options.global_scale,
        nibble_order=options.nibble_order,
        arrays=options.arrays,
        overflow=options.overflow,
        contiguous=options.contiguous or None,
        emulate=options.emulate,
        slack=options.slack and checked_slack(options.slack),
        producers=tuple(name if ":" in name else producer_name(name) for name in options.producer),
        chain=options.chain,
        arguments=tuple("=".join(split_argument(text)) for text in options.arg),
    )


def settings_from(options: Namespace) -> Settings:
    for flag, count in (("--examples", options.examples), ("--max-elements", options.max_elements)):
        if count is not None and count < 1:
            raise ValueError(f"{flag} must be at least 1, got {count}")
    if options.call_timeout is not None and not 0 < options.call_timeout < 1e6:
        raise ValueError(f"--call-timeout must be a positive number of seconds, got {options.call_timeout}")
    tensors = tuple(locate(name) for name in options.tensors)
    for path in tensors:
        float_tensor_names(path)
    require_writable(options.report)
    report = options.report is not None
    return Settings(tuple(options.case), tensors, options.examples, options.huge, report, options.max_elements)
