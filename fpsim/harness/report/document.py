"""Reading a results file, which may come from anywhere, and taking it apart by backend."""

import json
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SCHEMA_VERSION = 1
RESULTS_FILE = "results.json"
MAX_BYTES = 256 << 20
# What a run says of itself. In a merged file each backend carries its own, under "run".
RUN_KEYS = ("created", "versions", "device", "vectors")

Record = dict[str, Any]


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
        _require_schema(document)
        _require_consistency(document)
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read results from {path}: {getattr(error, 'strerror', error)}") from error
    return document


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


def _require_schema(document: Record) -> None:
    from jsonschema import Draft202012Validator  # a check, which only writes, need not wait for this

    schema = json.loads(Path(__file__).with_name("results.schema.json").read_text())
    for error in Draft202012Validator(schema).iter_errors(document):
        raise ValueError(f"at {error.json_path}, {textwrap.shorten(error.message, 200)}")


def _require_consistency(document: Record) -> None:
    names = {backend["name"] for backend in document["backends"]}
    judged = {_where(verdict) for verdict in document["verdicts"]}
    if len(names) < len(document["backends"]) or len(judged) < len(document["verdicts"]):
        raise ValueError("a backend or a verdict is listed twice")
    for verdict in document["verdicts"]:
        if verdict["backend"] not in names:
            raise ValueError(f"a verdict is on {verdict['backend']!r}, which is not among its backends")
    for finding in document["findings"]:
        if _where(finding) not in judged:
            raise ValueError(f"the finding in {finding['case']!r} has no verdict")


def _where(record: Record) -> tuple[str, ...]:
    return tuple(record[key] for key in ("backend", "operation", "subject"))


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


def outcomes(*verdicts: Record | None) -> list[str]:
    """For comparing: with severities, unless one of the files is from before findings had them."""
    graded = all("severity" in finding for verdict in verdicts if verdict for finding in verdict["findings"])
    return [_outcome(verdict, graded) if verdict else "not run" for verdict in verdicts]


def _outcome(verdict: Record, graded: bool) -> str:
    """A verdict in a few words: the same for two runs unless the backend behaves differently."""
    names = (f"{f['fault']} ({f['severity']})" if graded else f["fault"] for f in verdict["findings"])
    faults = ", ".join(sorted(names))
    words = f"{verdict['verdict']}: {faults}" if faults else verdict["verdict"]
    if faults and verdict["errors"]:
        words += ", with errors"
    return words + (f" (is {verdict['dialect']})" if verdict.get("dialect") else "")
