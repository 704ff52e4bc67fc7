"""Several results files as one, which can be merged again."""

from collections import defaultdict
from collections.abc import Sequence
from operator import eq

from fpsim.harness.report.document import SCHEMA_VERSION, Record, Tested, by_backend, outcomes


def merge(documents: Sequence[Record]) -> Record:
    """Runs of one backend share a row if their setups are the same and they agree; otherwise each keeps its own."""
    rows: dict[str, list[Tested]] = defaultdict(list)
    for tested in (tested for document in documents for tested in by_backend(document)):
        twin = next((row for row in rows[tested.spec] if _agree(row, tested)), None)
        if twin is None:
            rows[tested.spec].append(tested)
        else:
            _absorb(twin, tested)

    backends, verdicts, findings = [], [], []
    taken: set[str] = set()
    for spec, namesakes in rows.items():
        for row in namesakes:
            name = _unused(_label(row, namesakes), taken)
            backends.append(row.backend | {"name": name, "spec": spec, "run": row.run})
            for verdict in row.verdicts.values():
                verdicts.append({k: v for k, v in verdict.items() if k != "findings"} | {"backend": name})
                findings += [finding | {"backend": name} for finding in verdict["findings"]]
    latest = max(documents, key=lambda document: document["created"])
    return latest | {"schema_version": SCHEMA_VERSION, "backends": backends, "verdicts": verdicts, "findings": findings}


def _agree(one: Tested, other: Tested) -> bool:
    shared = one.verdicts.keys() & other.verdicts.keys()
    return one.setup == other.setup and all(eq(*outcomes(one.verdicts[k], other.verdicts[k])) for k in shared)


def _absorb(row: Tested, other: Tested) -> None:
    """Of two verdicts on one subject, the one that rests on more cases stays."""
    for key, verdict in other.verdicts.items():
        if key not in row.verdicts or verdict["checked"] >= row.verdicts[key]["checked"]:
            row.verdicts[key] = verdict
    row.run = max(row.run, other.run, key=lambda run: run["created"])


def _label(row: Tested, namesakes: list[Tested]) -> str:
    """The name, with just enough of the setup to tell the row from the others."""
    details, setup = [], row.setup
    alike = [other.setup for other in namesakes]
    for key, value in setup.items():
        if any(other.get(key) != value for other in alike):
            details.append(value if key in ("device", "machine") else f"{key} {value}")
            alike = [other for other in alike if other.get(key) == value]
    return f"{row.spec} ({', '.join(details)})" if details else row.spec


def _unused(label: str, taken: set[str]) -> str:
    name, number = label, 1
    while name in taken:
        number += 1
        name = f"{label} #{number}"
    taken.add(name)
    return name
