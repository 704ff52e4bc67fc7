"""Reading a results file, which may come from anywhere, and taking it apart by backend."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fpsim.harness.results import RESULTS_FILE, SCHEMA_VERSION, VERDICTS

MAX_BYTES = 256 << 20
# What a run says of itself. In a merged file each backend carries its own, under "run".
RUN_KEYS = ("created", "versions", "device", "vectors")

Record = dict[str, Any]

# A dict lists keys, of which those ending in "?" may be absent or null; a one-item list is a list of such items.
_WHERE = {"backend": str, "operation": str, "subject": str}
_RUN = {"created": str, "versions": dict, "device": str, "vectors": {"sha256": str}}
_OBSERVED = {"nan?": [str], "infinity?": [str], "beyond_range?": dict, "error_by_magnitude?": [list]}
_SHAPE = _RUN | {
    "backends": [{"name": str, "device": str, "versions": dict, "conventions": [str], "spec?": str, "run?": _RUN}],
    "verdicts": [
        _WHERE
        | {"verdict": str, "dialect?": str, "checked": int, "unchecked": dict, "notes": [str], "observed": _OBSERVED}
        | {"errors": [{"cause": str, "cases": [str], "excused?": str}]}
    ],
    "findings": [
        _WHERE
        | {"fault": str, "sentence": str, "case": str, "input": dict, "got": dict, "expected": dict, "replay": str}
        | {"count": int, "total": int, "place": [int], "cases": [str], "mismatch_map": [str], "excused?": str}
    ],
}


def read_results(path: Path) -> Record:
    """A results file, or the one in a folder; raises ValueError, naming the cause, if it is anything else."""
    path = path / RESULTS_FILE if path.is_dir() else path
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        document = json.loads(path.read_bytes(), parse_constant=_refuse_constant)
        if not isinstance(document, dict) or "schema_version" not in document:
            raise ValueError("it has no schema_version, so --report did not write it")
        if (version := document["schema_version"]) != SCHEMA_VERSION:
            raise ValueError(f"its schema_version is {version!r}, and this release reads {SCHEMA_VERSION}")
        _require_shape(document, _SHAPE, "")
        _require_consistency(document)
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read results from {path}: {getattr(error, 'strerror', error)}") from error
    return document


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


def _require_shape(value: Any, shape: Any, where: str) -> None:
    kind: Any = shape if isinstance(shape, type) else type(shape)
    if not isinstance(value, kind):
        raise ValueError(f"{where} should be {kind.__name__}, not {type(value).__name__}")
    if isinstance(shape, list):
        for index, item in enumerate(value):
            _require_shape(item, shape[0], f"{where}[{index}]")
    elif isinstance(shape, dict):
        for key, inner in shape.items():
            name = key.removesuffix("?")
            path = f"{where}.{name}".removeprefix(".")
            if value.get(name) is not None:
                _require_shape(value[name], inner, path)
            elif name == key:
                raise ValueError(f"{path} is missing")


def _require_consistency(document: Record) -> None:
    names = {backend["name"] for backend in document["backends"]}
    judged = {_where(verdict) for verdict in document["verdicts"]}
    if len(names) < len(document["backends"]) or len(judged) < len(document["verdicts"]):
        raise ValueError("a backend or a verdict is listed twice")
    for verdict in document["verdicts"]:
        if verdict["backend"] not in names:
            raise ValueError(f"a verdict is on {verdict['backend']!r}, which is not among its backends")
        if verdict["verdict"] not in VERDICTS:
            raise ValueError(f"{verdict['verdict']!r} is not a verdict")
        for point in verdict["observed"].get("error_by_magnitude") or ():
            numbers = len(point) == 3 and all(isinstance(n, int | float) for n in (point[0], point[1] or 0, point[2]))
            if not numbers:
                raise ValueError(f"{point!r} is not [octave, error, share flushed]")
        for kinds in (verdict["observed"].get("beyond_range") or {}).values():
            _require_shape(kinds, {"large": [str], "infinity": [str]}, "beyond_range")
    for finding in document["findings"]:
        if _where(finding) not in judged:
            raise ValueError(f"the finding in {finding['case']!r} has no verdict")


def _where(record: Record) -> tuple[str, ...]:
    return tuple(record[key] for key in _WHERE)


@dataclass
class Tested:
    """One backend on one machine. Each verdict, keyed by operation and subject, holds its "findings"."""

    backend: Record
    run: Record
    verdicts: dict[tuple[str, str], Record]

    @property
    def name(self) -> str:
        return self.backend["name"]

    @property
    def spec(self) -> str:
        """What `--backend` was given; merging may have added to the name."""
        return self.backend.get("spec") or self.name

    @property
    def setup(self) -> dict[str, str]:
        """Everything known about what ran, and where; the most telling first."""
        versions = {name: str(version) for name, version in self.backend["versions"].items()}
        versions |= {name: str(version) for name, version in self.run["versions"].items() if name not in versions}
        where = {"device": self.backend["device"], "machine": self.run["device"]}
        return where | versions | {"vectors": self.run["vectors"]["sha256"][:12]}


def by_backend(document: Record) -> list[Tested]:
    findings = defaultdict(list)
    for finding in document["findings"]:
        findings[_where(finding)].append(finding)
    run = {key: document[key] for key in RUN_KEYS}
    tested = {backend["name"]: Tested(backend, backend.get("run") or run, {}) for backend in document["backends"]}
    for verdict in document["verdicts"]:
        whole = verdict | {"findings": findings[_where(verdict)]}
        tested[verdict["backend"]].verdicts[verdict["operation"], verdict["subject"]] = whole
    return list(tested.values())


def outcome(verdict: Record) -> str:
    """A verdict in a few words: the same for two runs unless the backend behaves differently."""
    faults = ", ".join(sorted(finding["fault"] for finding in verdict["findings"]))
    words = verdict["verdict"] + f": {faults}" * bool(faults) + ", with errors" * bool(faults and verdict["errors"])
    return words + (f" (is {verdict['dialect']})" if verdict.get("dialect") else "")
