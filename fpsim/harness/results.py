"""What a check concludes, and the results file."""

import json
import platform
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import fpsim
from fpsim.golden.files import write_text
from fpsim.golden.model import FORMAT_VERSION
from fpsim.golden.store import shipped

SCHEMA_VERSION = 1
RESULTS_FILE = "results.json"
VERDICTS = ("exact", "lawful", "bounded", "fail", "error", "unsupported")
FAULT_CLASSES = (
    *("rounding", "double-rounding", "subnormal", "overflow", "special-value", "wrong-format"),
    *("zero-amax", "zero-collapse", "e8m0-rule", "e8m0-decode", "unrounded-scale"),
    *("scale-dropped", "scale-misapplied", "scale-shared", "operation-order"),
    *("nibble-order", "scale-index", "padding", "stride", "ragged", "index-overflow"),
    *("accumulator", "epilogue", "unwritten", "stochastic", "gradient", "rank-scale", "state", "unclassified"),
)

# A few named arrays, each with its "dtype", "shape", "hex" bits and "values"; see `shown`.
Exhibit = dict[str, Any]


@dataclass
class Finding:
    """One cause. `count` of `total` elements are wrong in `case`, the first at `place`; `cases` are all that show it.

    `input`, `got` and `expected` are the smallest example found. `mismatch_map` is a coarse picture of the case:
    rows of digits, 0 where nothing is wrong and 9 where everything is.
    """

    fault: str
    sentence: str
    case: str
    input: Exhibit
    got: Exhibit
    expected: Exhibit
    count: int = 1
    total: int = 1
    place: list[int] = field(default_factory=list)
    cases: list[str] = field(default_factory=list)
    mismatch_map: list[str] = field(default_factory=list)
    backend: str = ""
    operation: str = ""
    subject: str = ""
    replay: str = ""
    excused: str | None = None


@dataclass
class Error:
    cause: str
    cases: list[str]
    excused: str | None = None


@dataclass
class Result:
    """The verdict on one backend, operation and subject. `unchecked` counts declined cases by the reason."""

    backend: str
    operation: str
    subject: str
    verdict: str = "unsupported"
    dialect: str | None = None
    checked: int = 0
    unchecked: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    observed: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    errors: list[Error] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(finding.excused for finding in self.findings) and all(error.excused for error in self.errors)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Result":
        findings, errors = [Finding(**f) for f in record["findings"]], [Error(**e) for e in record["errors"]]
        return replace(cls(**record), findings=findings, errors=errors)


def describe(name: str, constants: dict[str, Any]) -> dict[str, Any]:
    """A backend's entry in the results, from its declarations."""
    return {
        "name": name,
        "bare": "BARE" in constants,
        "device": str(constants.get("DEVICE", "CPU")),
        "versions": constants.get("VERSIONS", {}),
        "conventions": list(constants.get("CONVENTIONS", ())),
    }


def results_document(backends: list[dict[str, Any]], results: list[Result]) -> dict[str, Any]:
    """Findings stand at the top level, and not again under their verdict."""
    records = [asdict(result) for result in results]
    findings = [finding for record in records for finding in record.pop("findings")]
    return {
        "schema_version": SCHEMA_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"fpsim": fpsim.__version__, "python": platform.python_version()}
        | {name: version(name) for name in ("numpy", "ml_dtypes")},
        "device": f"{platform.system()} {platform.machine()}",
        "vectors": {"format_version": FORMAT_VERSION, "sha256": shipped().digest},
        "backends": backends,
        "verdicts": records,
        "findings": findings,
    }


def write_results(directory: Path, document: dict[str, Any]) -> Path:
    write_text(directory / RESULTS_FILE, json.dumps(document, indent=1, allow_nan=False) + "\n")
    return directory / RESULTS_FILE
