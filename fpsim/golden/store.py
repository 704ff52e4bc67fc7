"""The vector folder: one JSON file per operation and subject, a schema, and a manifest of digests."""

import hashlib
import json
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from fpsim.golden.cases import all_cases, casts
from fpsim.golden.files import data_directory, write_text
from fpsim.golden.model import FORMAT_VERSION, Case, case_from_json, case_to_json
from fpsim.records import FORMATS, Format, Scheme

MANIFEST = "manifest.json"
SCHEMA = "schema.json"
MAX_FILE_BYTES = 64 << 20


class DamagedVectors(ValueError):
    """A vector file is missing, altered or malformed."""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def render() -> dict[str, str]:
    """The text of every file, by its path in the folder. The manifest comes last."""
    grouped: dict[tuple[str, str], list[Case]] = {}
    for case in all_cases():
        grouped.setdefault((case.operation, case.subject), []).append(case)
    files = {SCHEMA: Path(__file__).with_name(SCHEMA).read_text()}
    for (operation, subject), cases in sorted(grouped.items()):
        head = json.dumps({"format_version": FORMAT_VERSION, "operation": operation, "subject": subject})
        lines = ",\n".join(json.dumps(case_to_json(case), separators=(",", ":")) for case in cases)
        files[f"{operation}/{subject}.json"] = f'{head[:-1]}, "cases": [\n{lines}\n]}}\n'  # a case a line, for diffs
    manifest = {"format_version": FORMAT_VERSION, "sha256": {name: _digest(text) for name, text in files.items()}}
    return files | {MANIFEST: json.dumps(manifest, indent=1) + "\n"}


def generate(directory: Path) -> list[str]:
    files = render()
    for name, text in files.items():
        write_text(directory / name, text)
    return list(files)


class VectorSet:
    """Reads a vector folder, checking each file against the manifest."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._cases: dict[str, list[Case]] = {}

    @cached_property
    def digests(self) -> dict[str, str]:
        digests = self._parse(MANIFEST, self.text(MANIFEST)).get("sha256")
        if not isinstance(digests, dict):
            raise self._damaged(MANIFEST, "it has no table of sha256 digests")
        return digests

    @property
    def digest(self) -> str:
        """One digest for the whole set: the manifest's."""
        return _digest(self.text(MANIFEST))

    def subjects(self, operation: str) -> list[str]:
        return [Path(name).stem for name in self.digests if name.startswith(f"{operation}/")]

    def cases(self, operation: str, subject: object) -> list[Case]:
        name = f"{operation}/{subject}.json"
        if name not in self._cases:
            text = self.text(name)
            document = self._parse(name, text)
            if _digest(text) != self.digests.get(name):
                raise self._damaged(name, "its SHA-256 is not the one in the manifest")
            try:
                self._cases[name] = [case_from_json(record) for record in document["cases"]]
            except (KeyError, TypeError, ValueError) as error:
                raise self._damaged(name, f"a case is malformed ({error!r})") from error
        return self._cases[name]

    def cases_or(self, operation: str, scheme: Scheme, make: Callable[[Scheme], Iterable[Case]]) -> list[Case]:
        """Schemes are too many to have a file each, so the cases of the rest are made when they are needed."""
        return self.cases(operation, scheme) if scheme.name in self.subjects(operation) else list(make(scheme))

    def text(self, name: str) -> str:
        """Line ends and a byte order mark, which a checkout or an editor may add, are not part of the content."""
        path = self.directory / name
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise self._damaged(name, f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise self._damaged(name, getattr(error, "strerror", None) or "it is not UTF-8 text") from error

    def _parse(self, name: str, text: str) -> dict[str, Any]:
        try:
            document = json.loads(text)
        except ValueError as error:
            raise self._damaged(name, f"it is not valid JSON ({error})") from error
        version = document.get("format_version") if isinstance(document, dict) else None
        if version != FORMAT_VERSION:
            raise self._damaged(name, f"its format_version is {version!r}, and this release reads {FORMAT_VERSION}")
        return document

    def _damaged(self, name: str, cause: str) -> DamagedVectors:
        return DamagedVectors(f"cannot use {self.directory / name}: {cause}; `fpsim vectors generate` rewrites it")


@cache
def shipped() -> VectorSet:
    return VectorSet(data_directory("vectors"))


def cast_cases(operation: str, fmt: Format) -> list[Case]:
    """From the vectors, or made now for a format that has none."""
    if FORMATS.get(fmt.name) == fmt:
        return shipped().cases(operation, fmt)
    return [case for case in casts.cases_of(fmt) if case.operation == operation]


def verify(directory: Path) -> list[str]:
    """What differs between a folder and freshly generated vectors; empty if nothing does."""
    stored = VectorSet(directory)
    strays = set(stored.digests) | {path.relative_to(directory).as_posix() for path in directory.glob("*/*.json")}
    files, problems = render(), []
    for name, fresh in files.items():
        try:
            text = stored.text(name)
        except DamagedVectors as error:
            problems.append(str(error))
            continue
        if text != fresh:
            problems.append(f"{name} differs from the generated file{_first_difference(text, fresh)}")
    return problems + [f"{name} is not a file of this release" for name in sorted(strays - set(files))]


def _first_difference(stored: str, fresh: str) -> str:
    for number, (old, new) in enumerate(zip(stored.splitlines(), fresh.splitlines(), strict=False), 1):
        if old != new:
            case = f", case {json.loads(new.rstrip(','))['id']}" if new.startswith('{"id"') else ""
            return f" at line {number}{case}"
    return " in length"
