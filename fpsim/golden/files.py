"""Finding the shipped data, and writing files whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def data_directory(name: str) -> Path:
    """`vectors` or `conformance`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return (package / "_data" if (package / "_data").is_dir() else package.parent) / name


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
