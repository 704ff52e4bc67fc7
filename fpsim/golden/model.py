"""A golden case, and its JSON form."""

import json
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from fpsim.records.arguments import CAST_DTYPES

FORMAT_VERSION = 1

DTYPES = CAST_DTYPES | {name: np.dtype(name) for name in ("uint8", "uint16", "uint32", "uint64", "int32")}
SHORT_NAMES = {"float64": "f64", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Variant:
    """The outputs under one choice of options. An option is a string, a number or an array."""

    options: dict[str, Any]
    outputs: dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    """`id` is operation/subject/name. `catches` is the fault class that the case exists for, and `why` the bug.

    Every implementation owes a "core" case these bits. An "edge" case lies where real libraries lawfully differ.
    Without `variants` it is only an input, whose answers no file holds.
    """

    id: str
    catches: str
    why: str
    inputs: dict[str, Any]
    variants: tuple[Variant, ...] = ()
    domain: str = "core"
    tags: tuple[str, ...] = ()  # further facts for a judge, which no file holds

    @property
    def operation(self) -> str:
        return self.id.split("/")[0]

    @property
    def subject(self) -> str:
        return self.id.split("/")[1]

    @property
    def name(self) -> str:
        return self.id.split("/", 2)[-1]


def bits_of(array: np.ndarray) -> np.ndarray:
    return np.asarray(array).view(f"u{array.itemsize}")


def to_hex(array: np.ndarray) -> str:
    """Row-major bit patterns, as fixed-width words with a space between."""
    return bits_of(array).astype(f">u{array.itemsize}").tobytes().hex(" ", array.itemsize)


def canonical_nan(values: np.ndarray) -> np.ndarray:
    """Arithmetic makes NaNs whose sign and payload depend on the processor; files must not."""
    return np.where(np.isnan(values), np.array(np.nan, values.dtype), values)


def tensor_to_json(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": list(array.shape), "hex": to_hex(array)}


def tensor_from_json(record: dict[str, Any]) -> np.ndarray:
    dtype, shape, raw = DTYPES[record["dtype"]], tuple(record["shape"]), bytes.fromhex(record["hex"])
    if len(raw) != prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(raw)} bytes of hex do not fill a {dtype} tensor of shape {shape}")
    array = np.frombuffer(raw, f">u{dtype.itemsize}").astype(f"u{dtype.itemsize}").view(dtype).reshape(shape)
    array.flags.writeable = False
    return array


def _to_json(values: dict[str, Any]) -> dict[str, Any]:
    return {k: tensor_to_json(v) if isinstance(v, np.ndarray | np.generic) else v for k, v in values.items()}  # type: ignore[arg-type]


def _from_json(values: dict[str, Any]) -> dict[str, Any]:
    return {k: tensor_from_json(v) if isinstance(v, dict) else v for k, v in values.items()}


def case_to_json(case: Case) -> dict[str, Any]:
    """Variants with equal outputs share one result."""
    results: dict[str, dict[str, Any]] = {}
    for variant in case.variants:
        outputs = _to_json(variant.outputs)
        result = results.setdefault(json.dumps(outputs), {"when": [], "outputs": outputs})
        result["when"].append(_to_json(variant.options))
    described = {"id": case.id, "catches": case.catches, "why": case.why, "domain": case.domain}
    return described | {"inputs": _to_json(case.inputs), "results": list(results.values())}


def case_from_json(record: dict[str, Any]) -> Case:
    variants = []
    for result in record["results"]:
        outputs = _from_json(result["outputs"])
        variants += [Variant(_from_json(options), outputs) for options in result["when"]]
    inputs = _from_json(record["inputs"])
    return Case(record["id"], record["catches"], record["why"], inputs, tuple(variants), record["domain"])
