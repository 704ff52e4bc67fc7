"""ONNX Runtime's Cast operator, on the CPU."""

# ruff: noqa: E402
from functools import cache
from typing import Any

import numpy as np

from fpsim.backends._adapting import offer
from fpsim.backends._libraries import expected_failures, need, versions

need("onnxruntime")

import onnxruntime
from onnx import TensorProto, helper

_OPSET, _IR_VERSION = 24, 12
_TYPES = {
    "e4m3fn": TensorProto.FLOAT8E4M3FN,
    "e4m3fnuz": TensorProto.FLOAT8E4M3FNUZ,
    "e5m2": TensorProto.FLOAT8E5M2,
    "e5m2fnuz": TensorProto.FLOAT8E5M2FNUZ,
    "e8m0": TensorProto.FLOAT8E8M0,
}
_E8M0_ROUNDINGS = {"nearest-even": "nearest", "up": "up", "down": "down"}

FORMATS = list(_TYPES)
VERSIONS = versions("onnxruntime")
CONVENTIONS = [f"Cast of opset {_OPSET}: saturate=1 is checked as saturate, and saturate=0 as nonfinite"]
EXPECTED_FAILURES = expected_failures("onnxruntime")


def encode(x: np.ndarray, format: str, *, rounding: str = "nearest-even", overflow: str = "saturate") -> np.ndarray:
    offer("overflow policy", overflow, "saturate", "nonfinite")
    offer("rounding", rounding, *(_E8M0_ROUNDINGS if format == "e8m0" else ["nearest-even"]))
    attributes: dict[str, Any] = {"saturate": int(overflow == "saturate")}
    if format == "e8m0":
        if overflow != "saturate":
            raise NotImplementedError("e8m0 with saturate=0, where ONNX specifies NaN before rounding and not after")
        attributes["round_mode"] = _E8M0_ROUNDINGS[rounding]
    return _cast(x, helper.np_dtype_to_tensor_dtype(x.dtype), _TYPES[format], np.uint8, **attributes)


def decode(codes: np.ndarray, format: str) -> np.ndarray:
    return _cast(codes, _TYPES[format], TensorProto.FLOAT, np.float32)


def _cast(x: np.ndarray, source: int, target: int, storage: type, **attributes: Any) -> np.ndarray:
    """NumPy has no name for the narrow types, so both buffers are bound by address."""
    flat = np.ascontiguousarray(x).reshape(-1)
    out: np.ndarray = np.zeros(x.shape, storage)
    session = _session(source, target, **attributes)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, source, flat.shape, flat.ctypes.data)
    binding.bind_output("y", "cpu", 0, target, flat.shape, out.ctypes.data)
    session.run_with_iobinding(binding)
    return out


@cache
def _session(source: int, target: int, **attributes: Any) -> Any:
    x, y = (helper.make_tensor_value_info(name, kind, ["n"]) for name, kind in (("x", source), ("y", target)))
    graph = helper.make_graph([helper.make_node("Cast", ["x"], ["y"], to=target, **attributes)], "cast", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # every session would keep a pool of its own
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
