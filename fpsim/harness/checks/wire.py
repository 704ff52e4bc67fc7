"""The checks of wire_encode, wire_decode and run_collective."""

from functools import partial
from typing import Any

import numpy as np

from fpsim.golden.cases.wire import RANKS, by_name, by_rank, codec_cases
from fpsim.golden.model import Case
from fpsim.golden.store import shipped
from fpsim.harness.backend import BackendError, Declarations
from fpsim.harness.check import Check, Operation
from fpsim.harness.compare import differing
from fpsim.harness.diagnosis.wire import collective_cause, decoding_cause, encoding_cause
from fpsim.harness.fitting import require_dtype
from fpsim.harness.mismatches import mismatch, report_once, same
from fpsim.harness.results import Finding
from fpsim.records.wire import COLLECTIVES, FORWARD, HFP8, wire_format
from fpsim.wire import run_collective
from fpsim.wire.messages import field


def _codecs(declared: Declarations) -> list[str]:
    names = declared.constants.get("CODECS") or list(HFP8)
    return [str(name).strip().lower() for name in ([names] if isinstance(names, str) else names)]


def _subjects(function: str, declared: Declarations) -> list[str]:
    return _codecs(declared) if function in declared.functions else []


def _cases(check: Check) -> list[Case]:
    """Released ones where there are any, and otherwise the same inputs through the simulator."""
    operation, codec = check.result.operation, check.subject
    stored = codec in shipped().subjects(operation)
    cases = shipped().cases(operation, codec) if stored else [c for c in codec_cases(codec) if c.operation == operation]
    return [case for case in cases if case.domain == "core" or check.declared.total]


def _array(value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray):
        raise BackendError(f"returned {type(value).__name__}, not an array")
    return value


def _equal(got: np.ndarray, due: np.ndarray) -> bool:
    return (got.dtype, got.shape) == (due.dtype, due.shape) and not differing(got, due).any()


def _with_our_zero_rows(got: np.ndarray, due: np.ndarray, codec: str, row_dim: int) -> np.ndarray:
    """Any positive multiplier will do for a row of zeros. FBGEMM's own depends on the number of rows."""
    layout = wire_format(codec, row_dim)
    rows, right = got.reshape(-1, layout.row_bytes).copy(), due.reshape(-1, layout.row_bytes)
    m = field(rows, layout.scales)[:, 0]
    free = ~(right[:, layout.codes] & 0x7F).any(axis=1) & (m > 0) & np.isfinite(m)
    rows[free, layout.scales] = right[free, layout.scales]
    return rows.ravel()


def _check_encode(check: Check) -> None:
    codec = check.subject
    for golden in _cases(check):
        if not check.wants(golden.id):
            continue
        with check.attempt(golden.id):
            x, row_dim, due = golden.inputs["x"], golden.inputs["row_dim"], golden.variants[0].outputs["wire"]
            require_dtype(check.declared, x.dtype)
            got = _array(check.backend.call("wire_encode", x, codec, row_dim=row_dim)).ravel()
            if got.dtype != np.uint8:
                raise BackendError(f"returned the wrong dtype: {got.dtype}, where uint8 was due")
            if codec in HFP8 and got.size == due.size and not check.declared.total:
                got = _with_our_zero_rows(got, due, codec, row_dim)
            if not _equal(got, due):
                cause = encoding_cause(codec, x, row_dim, got, due)
                report_once(check, mismatch(cause, golden.id, golden.inputs, "wire", got, due))


def _check_decode(check: Check) -> None:
    codec, cases = check.subject, _cases(check)
    for golden in cases:
        wire, row_dim = golden.inputs["wire"], golden.inputs["row_dim"]
        for variant in golden.variants:
            dtype, due = variant.options["output_dtype"], variant.outputs["values"]
            if not check.wants(case := f"{golden.id}.{dtype}"):
                continue
            with check.attempt(case):
                options = {"row_dim": row_dim} | ({} if dtype == "float32" else variant.options)
                got = _array(check.backend.call("wire_decode", wire, codec, **options))
                if not _equal(got, due):
                    cause = decoding_cause(codec, wire, row_dim, got, due)
                    report_once(check, mismatch(cause, case, golden.inputs | variant.options, "values", got, due))
    if check.wants(case := check.case_id("truncated")) and not check.result.errors:
        with check.attempt(case):
            _check_refusal(check, case, cases[0].inputs["wire"][:-3], cases[0].inputs["row_dim"])


def _check_refusal(check: Check, case: str, wire: np.ndarray, row_dim: int) -> None:
    try:
        check.backend.call("wire_decode", wire, check.subject, row_dim=row_dim)
    except BackendError as error:
        if not error.refusal:
            raise
    else:
        given = {"bytes": wire.size, "row_dim": row_dim}
        sentence = "A truncated buffer is decoded without an error."
        report_once(check, Finding("ragged", sentence, case, given, {"result": "values"}, {"result": "an error"}))


def _results(
    check: Check, inputs: list[Any], codec: str, options: dict[str, Any], due: dict[str, Any]
) -> dict[str, Any]:
    ranks = check.backend.call("run_collective", check.subject, inputs, codec, **options)
    if not isinstance(ranks, list | tuple) or len(ranks) != RANKS or (got := by_name(list(ranks))).keys() != due.keys():
        raise BackendError(f"returned {type(ranks).__name__}, not a result for each of {RANKS} ranks")
    return {key: _array(value) for key, value in got.items()}


def _check_collective(check: Check) -> None:
    """On the first codec declared, and on the last, which by custom is a block recipe."""
    name, codecs = check.subject, _codecs(check.declared)
    for codec in dict.fromkeys([codecs[0], codecs[-1]]):
        passed: set[str] = set()
        for golden in shipped().cases("run_collective", name):
            inputs, stem = by_rank(golden.inputs), golden.id.rpartition("/")[2]
            for variant in golden.variants:
                options = {k: v for k, v in variant.options.items() if k != "codec" and v != "float32"}
                if not check.wants(case := f"{golden.id}.{codec}.{variant.options['output_dtype']}"):
                    continue
                with check.attempt(case):
                    due = (
                        variant.outputs if codec == FORWARD else by_name(run_collective(name, inputs, codec, **options))
                    )
                    got = _results(check, inputs, codec, options, due)
                    if (key := next((key for key in due if not same(got[key], due[key])), None)) is None:
                        passed.add(stem)
                        continue
                    cause = collective_cause(name, got, due, passed, stem)
                    report_once(check, mismatch(cause, case, golden.inputs, key, got[key], due[key]))


OPERATIONS = [
    Operation("wire_encode", partial(_subjects, "wire_encode"), _check_encode),
    Operation("wire_decode", partial(_subjects, "wire_decode"), _check_decode),
    Operation("run_collective", lambda d: COLLECTIVES * ("run_collective" in d.functions), _check_collective),
]
