"""A backend's exception in words: the user's own frames, and the exceptions that caused it."""

import contextlib
import importlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_FOLDERS = (Path(__file__).parents[2], Path(np.__file__).parent, Path(importlib.__file__).parent)
_SUITE = (*(f"{folder}{os.sep}" for folder in _FOLDERS), contextlib.__file__, "<")
_INSTALLED = {"site-packages", "dist-packages"}
MOST_FRAMES, MOST_CAUSES, LONGEST_MESSAGE = 6, 4, 500


def outside_frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_SUITE)]


def summary_of(error: BaseException) -> str:
    message = " ".join(str(error).split())[:LONGEST_MESSAGE]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def described(error: BaseException) -> str:
    """The first line stands alone. Frames and causes follow it, each on an indented line."""
    chain = list(_chain(error))
    own = [frame for link in chain for frame in outside_frames(link) if not _is_installed(frame)]
    frames = own or outside_frames(error)
    innermost = ([frame for frame in outside_frames(error) if frame in frames] or frames)[-1:]
    place = "".join(f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in innermost)
    lines = [f"raised {summary_of(error)}{place}"]
    for link in chain:
        if link is not error:
            lines.append(f"caused by {summary_of(link)}")
        shown = [frame for frame in outside_frames(link) if frame in own or not own]
        for frame in shown[-MOST_FRAMES:]:
            lines.append(f"  {Path(frame.filename).name}, line {frame.lineno}, in {frame.name}: {frame.line}")
    return "\n".join([*lines, *getattr(error, "__notes__", ())])


def _chain(error: BaseException) -> Iterator[BaseException]:
    link: BaseException | None = error
    for _ in range(1 + MOST_CAUSES):
        if link is None:
            return
        yield link
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)


def _is_installed(frame: traceback.FrameSummary) -> bool:
    return bool(_INSTALLED.intersection(Path(frame.filename).parts))
