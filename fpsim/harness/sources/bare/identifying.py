"""What kind of function this is, and with no recipe what it computes."""

from functools import partial
from itertools import product

import numpy as np

from fpsim.golden.tensors import varied
from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.bare.arrays import Named
from fpsim.harness.sources.bare.binding import ELEMENT_DTYPE, INPUT, OUTPUT, SCALES, Binding, is_named
from fpsim.harness.sources.bare.calling import Caller
from fpsim.harness.sources.bare.inference import format_of, scheme_of, scheme_of_values
from fpsim.harness.sources.bare.limits import Limits
from fpsim.harness.sources.bare.parts import are_ggml_blocks
from fpsim.harness.sources.bare.product import side_pattern
from fpsim.harness.sources.bare.quantizer import TRIAL_SCALE, bind_quantizer
from fpsim.quantizer import amax
from fpsim.records import SCHEMES, get_format
from fpsim.records.arguments import CAST_DTYPES, WIDE_DTYPES

_WIDENS = r"\w*(dequant|decode|upcast|cast_back|(?<![a-z])to_(dtype|fp?32|float(32)?$|bf16|bfloat16|half))\w*"
_WIDENS += r"|(cast_|convert_)?from_(\w*fp[468]|e\dm\d)\w*"
_ROUND_TRIP = r"\w*((?<!de)quant\w*dequant|fake|qdq)\w*"
_PRODUCT = r"(\w+_)?(gemm|gemv|matmul|b?mm|linear)(_\w+)?"
SAY_WHAT = "with one --recipe (such as nvfp4) or one --format (such as e4m3fn)"


def widens(name: str, binding: Binding) -> bool:
    """Beside an input, `codes` is a quantizer's buffer."""
    required = binding.free(required=True)
    has_input = any(is_named(parameter, INPUT) for parameter in required)
    return is_named(name, _WIDENS) or (required[:1] == ["codes"] and not has_input)


def is_round_trip(name: str, binding: Binding) -> bool:
    """A dequantizer needs codes and scales, and `quant_dequant` quantizes first."""
    takes_blocks = is_named(name, r"\w*(ggml|gguf)\w*")
    return (len(binding.parameters) == 1 and not takes_blocks) or is_named(name, _ROUND_TRIP)


def is_product(name: str, binding: Binding) -> bool:
    """`quantize_for_gemm` is none."""
    parameters = list(binding.parameters)
    scaled = [any(is_named(one, side_pattern(side, r"\w*scales?|sf|s")) for one in parameters) for side in "ab"]
    takes_two = len(binding.free(required=True)) >= 2 or not parameters
    return (all(scaled) and len(parameters) >= 4 and not is_named(name, r"\w*quant\w*")) or (
        takes_two and is_named(name, _PRODUCT) and not is_named(name, r"(de)?quant\w*")
    )


def infer(name: str, caller: Caller, limits: Limits) -> tuple[dict[str, tuple], np.ndarray]:
    """From one call of a quantizer or a cast: its "recipes" or its "formats", and the input."""
    binding = caller.binding
    bind_quantizer(binding, two_level=True)
    binding.by_name("global_scale", SCALES, required=True)
    missing = binding.free(required=True)
    if "codes" in binding or "scales" in binding or any(is_named(one, f"{ELEMENT_DTYPE}|{OUTPUT}") for one in missing):
        raise BackendError(f"say what {name} computes, {SAY_WHAT}: its arguments depend on that")
    binding.complete()
    given = TRIAL_SCALE if "global_scale" in binding and not binding.is_optional("global_scale") else None

    def call(shape: tuple[int, ...], dtype: str) -> tuple[np.ndarray, Named]:
        x = caller.trial_input(varied("layout", SCHEMES["nvfp4"], shape, WIDE_DTYPES[dtype]))
        return x, caller({"x": x, "amax": amax(x)} | ({} if given is None else {"global_scale": given}))

    trials = product(limits.first_shapes((1, 1), (256, 512)), limits.declared.wide_dtypes or ("float32",))
    x, answer = caller.settle(partial(call, *trial) for trial in trials)
    takes_global = "global_scale" in binding or "amax" in binding
    binding.reset()
    try:
        return _subject(x, answer, given, takes_global=takes_global, returned=caller.returned), x
    except BackendError as error:
        raise BackendError(f"{error}. Say what {name} computes, {SAY_WHAT}") from None


def _subject(x: np.ndarray, answer: Named, given: np.ndarray | None, *, takes_global: bool, returned: str) -> dict:
    for name in ("mxfp4", "nvfp4-1level"):
        if are_ggml_blocks(answer, SCHEMES[name], x.shape):
            return {"recipes": (name,)}
    if len(answer) > 1:
        return {"recipes": (scheme_of(x, answer, has_global_scale=takes_global).name,)}
    if [array.size for array in answer.values()] != [x.size]:
        raise BackendError(f"it returned {returned}, which holds no codes and scales")
    (result,) = answer.values()
    if result.dtype.name in CAST_DTYPES and (scheme := scheme_of_values(x, result, given)):
        return {"recipes": (scheme.name,)}
    if given is None:
        return {"formats": (get_format(format_of(x, result)),)}
    element = format_of(x.astype(np.float32) / given, result)
    if (name := f"fp8-{element}-tensor") not in SCHEMES:
        raise BackendError(f"it gave {element} codes, and no scales")
    return {"recipes": (name,)}
