"""Calling a backend's encode and decode."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.harness.core.bits import as_result
from fpsim.harness.core.calls import Call
from fpsim.harness.core.errors import NO_ANSWER, BackendError, may_refuse
from fpsim.harness.sources.arguments import viewed
from fpsim.harness.sources.fitting import require_dtype
from fpsim.harness.sources.host import Reply
from fpsim.harness.sources.live import LiveSource
from fpsim.records import OVERFLOWS, Format
from fpsim.records.arguments import CAST_DTYPES, as_codes
from fpsim.records.formats import as_argument

DEFAULT_POLICY = {"rounding": "nearest-even", "overflow": "saturate"}
_COMMONEST_ROUNDINGS = ("nearest-even", "up", "toward-zero", "nearest-away", "down")


def options_of(case: Call) -> dict[str, Any]:
    return {name: case.inputs[name] for name in (*DEFAULT_POLICY, "random_bits") if name in case.inputs}


class _Cast(LiveSource[Call]):
    @property
    def format(self) -> Format:
        return self.declared.format_named(self.subject)

    def _request(self, function: str, array: Any, view: str | None, options: dict[str, Any]) -> Reply:
        """Casts are elementwise, so an input is repeated to fill whatever shape the backend asks for."""
        rows, columns = self.declared.multiple_of
        sent = array
        if isinstance(array, np.ndarray) and (rows * columns > 1 or self.declared.ndim not in (None, array.ndim)):
            sent = np.resize(array, (rows, -(-array.size // (rows * columns)) * columns))
            options = {k: np.resize(v, sent.shape) if isinstance(v, np.ndarray) else v for k, v in options.items()}
        with may_refuse(view and f"{view} views"):
            reply = self.backend.request(function, viewed(sent, view), as_argument(self.format), **options)
        if sent is array or np.shape(reply.value) != sent.shape:
            return reply
        return replace(reply, value=reply.value.ravel()[: array.size].reshape(array.shape))


class Decoder(_Cast):
    def __call__(self, case: Call) -> Call:
        codes = case.inputs["codes"]
        reply = self._request("decode", codes, case.inputs.get("view"), {})
        return Call.answering(case, {"values": as_result(reply.value, codes.shape, np.float32)}, reply.side_effect)


class Encoder(_Cast):
    def __call__(self, case: Call) -> Call:
        """Options at their default are left out, for functions that do not take them."""
        x = case.inputs["x"]
        require_dtype(self.declared, x.dtype)
        chosen = {k: v for k, v in options_of(case).items() if k not in DEFAULT_POLICY or v != DEFAULT_POLICY[k]}
        reply = self._request("encode", x, case.inputs.get("view"), chosen)
        try:
            codes = as_codes(reply.value, self.format)
        except (TypeError, ValueError) as error:
            raise BackendError(f"returned a malformed result: {error}") from error
        return Call.answering(case, {"codes": as_result(codes, x.shape, np.uint8)}, reply.side_effect)

    def together(self, cases: Sequence[Call]) -> Iterator[Call]:
        """The answers of flat cases that share a dtype and a policy, from one call on them laid end to end."""
        arrays = [name for name in ("x", "random_bits") if name in cases[0].inputs]
        whole = self(cases[0].but(**{name: np.concatenate([case.inputs[name] for case in cases]) for name in arrays}))
        codes = whole.outputs["codes"]
        for case in cases:
            own, codes = np.split(codes, [case.inputs["x"].size])
            yield Call.answering(case, {"codes": own, "elements_after": codes.size}, whole.side_effect)

    def first_policy(self, roundings: Sequence[str] = _COMMONEST_ROUNDINGS) -> dict[str, Any]:
        """The first that the backend takes."""
        dtype = "float32" if "float32" in self.declared.dtypes else self.declared.dtypes[0]
        for rounding in roundings:
            for overflow in OVERFLOWS:
                policy = {"rounding": rounding, "overflow": overflow}
                with suppress(*NO_ANSWER):
                    self(Call("policy", {"x": np.ones(1, CAST_DTYPES[dtype])} | policy))
                    return policy
        return DEFAULT_POLICY
