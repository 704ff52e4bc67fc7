"""Writing the results file."""

import json
import platform
from dataclasses import asdict, fields
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import fpsim
from fpsim.golden.files import write_text
from fpsim.golden.model import FORMAT_VERSION
from fpsim.golden.store import shipped
from fpsim.harness.core.results import Result
from fpsim.harness.report.document import RESULTS_FILE, SCHEMA_VERSION
from fpsim.harness.report.rendering import write_page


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
    keys = [key.name for key in fields(Result)]
    records = [{key: record[key] for key in keys} for record in map(asdict, results)]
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


def write_report(directory: Path, backends: list[dict[str, Any]], results: list[Result]) -> list[Path]:
    """What `--report` writes: the results, and their page."""
    document = results_document(backends, results)
    return [write_results(directory, document), write_page(directory, document)]
