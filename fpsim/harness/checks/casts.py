"""encode and decode: every bit, against the vectors and against the simulator on larger inputs."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from fpsim.codec import decode, encode
from fpsim.golden.store import shipped
from fpsim.golden.values import bell, random_words
from fpsim.harness.backend import BackendError, Declarations, Unsupported, View
from fpsim.harness.check import Check, Operation
from fpsim.harness.compare import as_result, differing, number, shown, values_of
from fpsim.harness.diagnosis.casts import Batch, decode_findings, encode_findings
from fpsim.harness.fitting import require_dtype
from fpsim.harness.observations import observe_cast
from fpsim.harness.results import Finding
from fpsim.records import OVERFLOWS, Format, get_format
from fpsim.records.arguments import CAST_DTYPES, as_codes

DEFAULTS = {"rounding": "nearest-even", "overflow": "saturate"}
SEEDED_SHAPE = (259, 257)
KEPT_ELEMENTS = 1 << 22


def _call(check: Check, function: str, array: np.ndarray, view: str | None = None, **options: Any) -> Any:
    """Casts are elementwise, so an input is repeated to fill whatever shape the backend asks for."""
    rows, columns = check.declared.multiple_of
    sent = array
    if (rows, columns) != (1, 1) or check.declared.ndim not in (None, array.ndim):
        sent = np.resize(array, (rows, -(-array.size // (rows * columns)) * columns))
        options = {k: np.resize(v, sent.shape) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    reply = check.backend.request(function, (View(sent, view) if view else sent, check.subject), options)
    if reply.side_effect:
        example = {"x": shown(array.flat[:8])}
        check.report(Finding("state", f"{reply.side_effect}.", check.case_id("seeded"), example, {}, {}))
    got = reply.value
    return got.ravel()[: array.size].reshape(array.shape) if sent is not array and np.shape(got) == sent.shape else got


def encode_with(check: Check, x: np.ndarray, options: dict[str, Any], view: str | None = None) -> np.ndarray:
    """The backend's codes. Options at their default are left out, for functions that do not take them."""
    require_dtype(check.declared, x.dtype)
    chosen = {k: v for k, v in options.items() if isinstance(v, np.ndarray) or v != DEFAULTS[k]}
    got = _call(check, "encode", x, view, **chosen)
    try:
        got = as_codes(got, get_format(check.subject)) if isinstance(got, np.ndarray) else got
    except (TypeError, ValueError) as error:
        raise BackendError(f"returned a malformed result: {error}") from error
    return as_result(got, x.shape, np.dtype(np.uint8))


def _unrepresentable(x: np.ndarray, fmt: Format) -> np.ndarray:
    """NaN in a format without one, and zero and below in an unsigned format: libraries lawfully differ there."""
    wide = values_of(x)
    return (np.isnan(wide) & (fmt.nan_code is None)) | ((wide <= 0) & (not fmt.signed))


def _golden_batches(check: Check) -> Iterator[Batch]:
    """The cases of one source dtype and policy go in one call."""
    groups = defaultdict(list)
    for case in shipped().cases("encode", check.subject):
        if check.wants(case.id):
            kinds = tuple(array.dtype.name for array in case.inputs.values())
            for variant in case.variants:
                groups[kinds, *variant.options.items()].append((case, variant))
    # The plainest policy and float32 first: a finding shows the first example.
    for _, group in sorted(
        groups.items(), key=lambda item: (item[0][1][1] != "nearest-even", item[0][0][0] != "float32")
    ):
        inputs = {name: np.concatenate([case.inputs[name] for case, _ in group]) for name in group[0][0].inputs}
        expected = np.concatenate([variant.outputs["codes"] for _, variant in group])
        sizes = [case.inputs["x"].size for case, _ in group]
        edge = np.repeat([case.domain == "edge" for case, _ in group], sizes)
        free = (edge | _unrepresentable(inputs["x"], get_format(check.subject))) & (not check.declared.total)
        yield Batch(
            inputs.pop("x"), group[0][1].options | inputs, expected, [case.id for case, _ in group], sizes, free
        )


@lru_cache(maxsize=4)
def _seeded(fmt: Format, dtype: str) -> np.ndarray:
    """Across the format's whole range, and a little past each end."""
    low, high = max(fmt.min_exponent - fmt.mantissa_bits - 1, -120), min(fmt.max_exponent + 1, 120)
    octave = low + (random_words(f"{fmt}/octave", SEEDED_SHAPE) % (high - low)).astype(int)
    x = np.ldexp(bell(f"{fmt}/seeded", SEEDED_SHAPE), octave)
    with np.errstate(over="ignore"):
        return (x if fmt.signed else np.abs(x)).astype(CAST_DTYPES[dtype])


def _plainest_dtype(check: Check) -> str:
    return "float32" if "float32" in check.declared.dtypes else check.declared.dtypes[0]


def _larger_batches(check: Check, fmt: Format, options: dict[str, Any]) -> Iterator[Batch]:
    def batch(name: str, x: np.ndarray) -> Iterator[Batch]:
        if check.wants(case := check.case_id(name)) and x.size:
            free = _unrepresentable(x, fmt) & (not check.declared.total)
            yield Batch(x, options, encode(x, fmt, **options), [case], [x.size], free)

    yield from batch("seeded", _seeded(fmt, _plainest_dtype(check)))
    for name, x in check.user_tensors():
        yield from batch(name, x)


def _some_policy(check: Check) -> dict[str, Any]:
    """The first policy that the backend takes."""
    x = np.ones(1, CAST_DTYPES[_plainest_dtype(check)])
    for rounding in ("nearest-even", "up", "toward-zero", "nearest-away", "down"):
        for overflow in OVERFLOWS:
            with suppress(Unsupported, BackendError):
                encode_with(check, x, options := {"rounding": rounding, "overflow": overflow})
                return options
    return DEFAULTS


def _observe(check: Check, fmt: Format, batches: list[Batch]) -> None:
    """What the backend does where libraries lawfully differ."""
    observed = check.result.observed
    observed |= observe_cast(fmt, batches)
    observed["overflow"] = [o for o in OVERFLOWS if any(b.options["overflow"] == o for b in batches)]
    observed["rounding"] = list(dict.fromkeys(batch.options["rounding"] for batch in batches))
    for name, select in (("nan", np.isnan), ("zero", lambda x: x == 0), ("negative", lambda x: x < 0)):
        if name == "nan" or not fmt.signed:
            codes = sorted({int(code) for b in batches for code in np.unique(b.got[select(values_of(b.x))])})
            observed[name] = [f"0x{code:02x} ({number(float(decode(code, fmt)))})" for code in codes[:4]]
            differs = any((b.free & select(values_of(b.x)) & (b.got != b.expected)).any() for b in batches)
            if differs:
                check.result.notes.append(f"{name} input gives {', '.join(observed[name])}, a lawful choice")


def check_encode(check: Check) -> None:
    fmt, room = get_format(check.subject), KEPT_ELEMENTS
    done: list[Batch] = []
    policy = _some_policy(check)
    for batch in chain(_golden_batches(check), _larger_batches(check, fmt, policy)):
        with check.attempt(*batch.cases):
            batch.got = encode_with(check, batch.x, batch.options)
            # One chosen case, or a user's tensor, may hold only values that round to zero.
            intended = bool(check.settings.cases) or "/tensors/" in batch.cases[0]
            batch.wrong = differing(batch.got, batch.expected, fmt, zeros_intended=intended) & ~batch.free
            if batch.x.size <= room or (batch.wrong.any() and not any(earlier.wrong.any() for earlier in done)):
                room -= batch.x.size
                done.append(batch)
    x = _seeded(fmt, _plainest_dtype(check))[:8, :24]
    views = list(_views(check, lambda view: encode_with(check, x, policy, view), x, policy))
    if done:
        _observe(check, fmt, done)
    for finding in encode_findings(check, fmt, done, views):
        check.report(finding)


def _views(check: Check, cast: Any, x: np.ndarray, options: dict[str, Any]) -> Iterator[Batch]:
    """Views that give other bits than their copy. Refusing one is not a wrong answer."""
    for kind in View.KINDS:
        if check.wants(case := check.case_id(f"view-{kind}")):
            with check.attempt(case):
                copy = cast(None)
                try:
                    viewed = cast(kind)
                except BackendError as error:
                    raise Unsupported(f"{kind} views, on which it raises") if error.refusal else error from None
                if (wrong := differing(viewed, copy, zeros_intended=True)).any():
                    yield Batch(x, options | {"view": kind}, copy, [case], [x.size], ~wrong, viewed, wrong)


def check_decode(check: Check) -> None:
    fmt, done = get_format(check.subject), []

    def decode_with(codes: np.ndarray, view: str | None = None) -> np.ndarray:
        return as_result(_call(check, "decode", codes, view), codes.shape, np.dtype(np.float32))

    seeded = random_words(f"{fmt}/codes", SEEDED_SHAPE, "uint8") >> (8 - fmt.bits)
    inputs = [(c.id, c.inputs["codes"], c.variants[0].outputs["values"]) for c in shipped().cases("decode", fmt)]
    for case, codes, expected in [*inputs, (check.case_id("seeded"), seeded, decode(seeded, fmt))]:
        if check.wants(case):
            with check.attempt(case):
                got = decode_with(codes)
                wrong = differing(got, expected)
                done.append(Batch(codes, {}, expected, [case], [codes.size], np.zeros_like(wrong), got, wrong))
    views = list(_views(check, lambda view: decode_with(seeded[:8, :24], view), seeded[:8, :24], {}))
    for finding in decode_findings(check, fmt, done, views):
        check.report(finding)


def _subjects(function: str, declared: Declarations) -> list[str]:
    return [fmt.name for fmt in declared.formats if function in declared.functions]


OPERATIONS = [
    Operation("encode", lambda declared: _subjects("encode", declared), check_encode),
    Operation("decode", lambda declared: _subjects("decode", declared), check_decode),
]
