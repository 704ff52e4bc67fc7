"""Finding the shipped data, and writing files whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def data_directory(name: str) -> Path:
    """`vectors` or `conformance`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return (package / "_data" if (package / "_data").is_dir() else package.parent) / name


def require_writable(folder: Path | None) -> None:
    """For `--report`, before the work: what is found must not be lost for want of a place to put it."""
    if folder is None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(
            f"--report needs a folder that can be written, and {folder} is not: {error.strerror}"
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block completes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
