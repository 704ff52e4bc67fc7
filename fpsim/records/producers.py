"""Producers: the norm or activation that a fused kernel computes before it quantizes."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from fpsim.records.names import choose, unknown_name


@dataclass(frozen=True)
class Producer:
    """A norm is h * r * (weight + offset). A gate is g * sigmoid(alpha * g) * (u + offset), after any clamps."""

    stem: str
    kind: str  # "norm", "gate", or "own" for a user's function
    adds_residual: bool = False
    offset: float = 0.0
    limit: float | None = None  # g is at most this, and u lies within it on both sides
    alpha: float = 1.0
    interleaved: bool = False  # whether g and u alternate, g first; otherwise x is [g | u]

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        usual = PRODUCERS.get(self.stem, self)
        changed = {key: value for key in _OPTIONS[self.kind] if (value := getattr(self, key)) != getattr(usual, key)}
        return self.stem + "".join(f"+{key}={float(value)!r}".removesuffix(".0") for key, value in changed.items())

    @property
    def operands(self) -> tuple[str, ...]:
        """What it takes beside x."""
        return ("weight", "eps", "residual")[: 2 + self.adds_residual] if self.kind == "norm" else ()

    @property
    def inputs_per_output(self) -> int:
        return 2 if self.kind == "gate" else 1

    def halves(self, x: Any) -> tuple[Any, Any]:
        """Gate and up, as views of x."""
        half = x.shape[-1] // 2
        return (x[..., 0::2], x[..., 1::2]) if self.interleaved else (x[..., :half], x[..., half:])

    @property
    def steps(self) -> dict[str, str]:
        """The values that a kernel may round to the input's dtype, in order: each one's name, and what it is."""
        if self.kind == "norm":
            h = "h" if self.adds_residual else "x"
            summed = {"sum": "h = x + residual"} if self.adds_residual else {}
            return summed | {"factor": "r", "normed": f"{h} * r", "weighted": f"{h} * weight", "output": "y"}
        if self.kind == "own":
            return {"output": "y"}
        argument = {"argument": f"{self.alpha:g} * gate"} if self.alpha != 1 else {}
        up = {"up": f"up + {self.offset:g}"} if self.offset else {}
        return argument | {"sigmoid": "the sigmoid", "activation": "gate * sigmoid"} | up | {"output": "y"}

    def chain(self, steps: Any) -> tuple[str, ...]:
        """The steps that are rounded, in order: from their names, or from "normed,output" or "none"."""
        names = re.findall(r"[^\s,]+", steps.lower()) if isinstance(steps, str) else list(steps)
        chosen = {choose(f"{self.stem} step", name, ["none", *self.steps]) for name in names}
        if {"normed", "weighted"} <= chosen:
            raise ValueError("a chain has the step normed or the step weighted, whichever product comes first")
        return tuple(step for step in self.steps if step in chosen)

    def output_shape(self, shape: tuple[int, ...], **operands: Any) -> tuple[int, ...]:
        """That of y, once the operands are known to suit an x of `shape`."""
        given = [name for name, value in operands.items() if value is not None]
        if set(given) != set(self.operands):
            needed, got = (", ".join(["x", *names]) for names in (self.operands, given))
            raise TypeError(f"{self.stem} takes {needed}; got {got}")
        if not shape:
            raise ValueError(f"{self.stem} needs a tensor with at least one axis")
        if self.kind == "gate":
            if shape[-1] % 2:
                raise ValueError(f"{self.stem} needs an even last axis, for gate and up; got shape {tuple(shape)}")
            return (*shape[:-1], shape[-1] // 2)
        for name, needed_shape in (("weight", tuple(shape[-1:])), ("residual", tuple(shape))):
            if name in given and (got_shape := tuple(getattr(operands[name], "shape", ()))) != needed_shape:
                raise ValueError(f"x has shape {tuple(shape)}, so {name} needs shape {needed_shape}; got {got_shape}")
        if not 0 <= float(operands["eps"]) < math.inf:
            raise ValueError(f"eps must be finite and not negative, got {operands['eps']}")
        return tuple(shape)


ProducerLike: TypeAlias = str | Producer

PRODUCERS = {
    producer.stem: producer
    for producer in (
        Producer("rmsnorm", "norm"),
        Producer("add-rmsnorm", "norm", adds_residual=True),
        Producer("silu-mul", "gate"),
        Producer("clamped-swiglu", "gate", offset=1.0, limit=7.0, alpha=1.702, interleaved=True),
    )
}
OWN_PRODUCER = Producer("own", "own")
_OPTIONS = {"norm": ("offset",), "gate": ("limit", "alpha", "offset", "interleaved"), "own": ()}
_OTHER_NAMES = {
    **dict.fromkeys(("gpt-oss", "gpt-oss-swiglu", "swiglu-oai", "swigluoai"), "clamped-swiglu"),
    "rms-norm": "rmsnorm",
    "add-rms-norm": "add-rmsnorm",
    "silu-and-mul": "silu-mul",
    "gemma-rmsnorm": "rmsnorm+offset=1",
}


def get_producer(producer: ProducerLike) -> Producer:
    """The record for a name, which may have options: `silu-mul+limit=10`."""
    if isinstance(producer, Producer):
        return producer
    stem, *options = re.split(r"\s*\+\s*(?=[a-z])", str(producer).strip().lower().replace("_", "-"))
    if stem in _OTHER_NAMES:
        return get_producer("+".join([_OTHER_NAMES[stem], *options]))
    if stem not in PRODUCERS:
        raise unknown_name("producer", stem, [*PRODUCERS, *_OTHER_NAMES])
    record = PRODUCERS[stem]
    for option in options:
        key, _, text = option.partition("=")
        key = choose(f"{stem} option", key, _OPTIONS[record.kind])
        record = replace(record, **{key: _option_value(key, text.strip())})
    return record


def _option_value(key: str, text: str) -> Any:
    if key == "interleaved":
        return choose("value of interleaved", text or "1", ("0", "1", "false", "true")) in ("1", "true")
    try:
        value = float(text)
    except ValueError:
        raise ValueError(f"a producer's {key} is a number, as in +{key}=2; got {text!r}") from None
    if not (-math.inf if key == "offset" else 0) < value < math.inf:
        raise ValueError(f"a producer's {key} must be finite{'' if key == 'offset' else ' and positive'}, got {text}")
    return value
