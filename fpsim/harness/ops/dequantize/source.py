"""Calling a backend's dequantize."""

from dataclasses import replace

import numpy as np

from fpsim.harness.core.bits import as_result
from fpsim.harness.core.calls import Call
from fpsim.harness.core.errors import may_refuse
from fpsim.harness.ops.dequantize.call import Dequantization
from fpsim.harness.sources.fitting import advice, fit_quantized, laid_out
from fpsim.harness.sources.live import LiveSource
from fpsim.records.arguments import WIDE_DTYPES


class Dequantizer(LiveSource[Dequantization]):
    """Beside "q", a case may give the "dtype" to ask for, and a "view", "layout" or "padding" to send it in."""

    def __call__(self, case: Call) -> Dequantization:
        q, asked = fit_quantized(case.inputs["q"], self.declared, keep_shape="ragged" in case.tags), case.inputs
        if q is not asked["q"]:
            case = replace(case, inputs=asked | {"q": q}, expected={})
        sent = laid_out(q, asked.get("layout", self.declared.layout), asked.get("padding", 0), asked.get("view"))
        dtype = asked.get("dtype", "float32")
        with may_refuse(asked.get("view") and f"{asked['view']} views"):
            reply = self.backend.request("dequantize", sent, **{} if dtype == "float32" else {"dtype": dtype})
        # A bare function is not asked for a dtype, and is judged in the one it returns.
        if "BARE" in self.declared.constants and np.asarray(reply.value).dtype.name in WIDE_DTYPES:
            dtype, case = reply.value.dtype.name, replace(case, expected={})
        values = as_result(reply.value, q.shape, WIDE_DTYPES[dtype])
        return Dequantization.answering(case, {"values": values}, reply.side_effect, slack=self.declared.slack)

    def advice(self, case: Call) -> str:
        return advice(case.inputs["q"].recipe.scheme, case.inputs["q"].shape)
