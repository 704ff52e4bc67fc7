"""Formats and units that a user defines in a TOML file. docs/own-hardware.md shows one.

A name is `FILE.toml`, `FILE.toml:NAME`, or a plain name from one of the files that FPSIM_DEFINITIONS lists. The list is
kept in the environment so that the suite's worker processes see it too.
"""

import os
import re
import tomllib
from dataclasses import MISSING, dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from fpsim.records.names import choose

FORMAT_VERSION = 1
VARIABLE = "FPSIM_DEFINITIONS"
MAX_BYTES = 1 << 20
KINDS = ("format", "unit")
_IN_A_FILE = re.compile(r"(.*\.toml)(?::([^:/]+))?", re.IGNORECASE)
_NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")

Record = TypeVar("Record")


@dataclass(frozen=True)
class Definition:
    """One table of a file, such as [format.ue5m3]."""

    path: Path
    kind: str
    name: str
    table: dict[str, Any]

    def error(self, cause: object) -> ValueError:
        cause = str(cause).removeprefix(f"{self.name}: ").removeprefix(f"unit {self.name}: ")
        return ValueError(f"{self.path}, [{self.kind}.{self.name}]: {cause}")

    def build(self, record: type[Record], **replaced: Any) -> Record:
        known = {field.name: field for field in fields(record)[1:]}  # type: ignore[arg-type]
        try:
            given = {choose("field", key, known): value for key, value in self.table.items()}
            if missing := [name for name, field in known.items() if field.default is MISSING and name not in given]:
                raise ValueError(f"it needs {' and '.join(missing)}")
            return record(self.name, **given | replaced)  # type: ignore[call-arg]
        except ValueError as error:
            raise self.error(error) from error


def read_definitions(path: Path) -> tuple[Definition, ...]:
    try:
        with path.expanduser().open("rb") as file:
            return _parsed(path, file.read(MAX_BYTES + 1))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read definitions from {path}: {getattr(error, 'strerror', error)}") from error


def _in_lower_case(table: dict[str, Any]) -> dict[str, Any]:
    """TOML refuses a key that is there twice, but not one that differs only in its letter case."""
    lowered: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() in lowered:
            raise ValueError(f"it has {key.lower()} twice; letter case does not count")
        lowered[key.lower()] = value
    return lowered


@lru_cache(maxsize=16)
def _parsed(path: Path, content: bytes) -> tuple[Definition, ...]:
    if len(content) > MAX_BYTES:
        raise ValueError("it is larger than 1 MiB")
    parsed = _in_lower_case(tomllib.loads(content.decode("utf-8-sig")))
    document = {choose("key", key, ("format_version", *KINDS)): value for key, value in parsed.items()}
    if (version := document.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"its format_version is {version!r}, and this release reads {FORMAT_VERSION}")
    found = []
    for kind, tables in document.items():
        if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
            raise ValueError(f"each {kind} is a table that starts with [{kind}.NAME]")
        for name, table in _in_lower_case(tables).items():
            if not _NAME.fullmatch(name):
                raise ValueError(f"the {kind} name {name!r} must be a letter, then up to 39 letters, digits, _ or -")
            found.append(Definition(path, kind, name, _in_lower_case(table)))
    if not found:
        raise ValueError("it has no [format.NAME] or [unit.NAME] table")
    return tuple(found)


def listed_files() -> list[Path]:
    return [Path(name) for name in dict.fromkeys(os.environ.get(VARIABLE, "").split(os.pathsep)) if name]


def add_to_list(path: Path) -> None:
    os.environ[VARIABLE] = os.pathsep.join(map(str, dict.fromkeys([*listed_files(), path.expanduser().resolve()])))


def listed_definitions(kind: str) -> dict[str, Definition]:
    """Those of the files that FPSIM_DEFINITIONS lists, by name."""
    found: dict[str, Definition] = {}
    for path in listed_files():
        for definition in read_definitions(path):
            if definition.kind == kind and found.setdefault(definition.name, definition).table != definition.table:
                raise definition.error(f"{found[definition.name].path} defines that name otherwise")
    return found


def names_a_file(name: object) -> bool:
    return isinstance(name, str | Path) and bool(_IN_A_FILE.fullmatch(str(name).strip()))


def definition_in_file(kind: str, name: object) -> Definition:
    """For `FILE.toml:NAME`, or `FILE.toml` if it has only one of this kind."""
    spelled = _IN_A_FILE.fullmatch(str(name).strip())
    assert spelled is not None
    path, chosen = Path(spelled[1]), spelled[2]
    found = {definition.name: definition for definition in read_definitions(path) if definition.kind == kind}
    if not found:
        raise ValueError(f"{path} has no [{kind}.NAME] table")
    if chosen is None and len(found) > 1:
        raise ValueError(f"{path} defines {', '.join(found)}; choose one, as in {path}:{next(iter(found))}")
    return found[choose(f"{kind} of {path}", chosen or next(iter(found)), found)]
