"""Calling a bare function. The answers that show its conventions are kept, so that the suite can judge them too."""

import re
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from fpsim.emulator import KernelFault
from fpsim.emulator.session import current
from fpsim.harness.core.errors import BackendError, WrongValues
from fpsim.harness.sources.bare.arrays import (
    KINDS,
    Named,
    converted,
    is_available,
    likely_kinds,
    named_arrays,
    snapshot,
)
from fpsim.harness.sources.bare.binding import Binding, Unbound
from fpsim.harness.sources.declarations import basis
from fpsim.harness.sources.tracebacks import outside_frames

T = TypeVar("T")
# Values by role.
Values = Mapping[str, Any]
LARGEST_TRIAL = 1 << 22  # elements
NOT_MATRICES = "tensors that are not matrices"
_WRONG_KIND = re.compile(r"ndarray|'Tensor' object has no")


@dataclass
class _Trial:
    values: Values
    buffers: tuple[str, ...]
    answer: Named
    roles: dict[str, str]
    arrays: str
    kept: bool = False


class Caller:
    """Until `finish`, every call is a trial. `kept` has the inputs of those that the suite is to ask for again."""

    def __init__(self, function: Callable[..., Any], module: Any, fixed: Values, arrays: str | None) -> None:
        self.function, self.binding, self.pinned = function, Binding(function, fixed), arrays
        self.kinds = [arrays] if arrays else likely_kinds(module)
        self.arrays = self.kinds[0]
        self.kept: list[dict[str, Any]] = []
        self.returned = "nothing"
        self.returned_buffers: list[str] = []
        self._trials: dict[Hashable, _Trial] = {}
        self._latest: _Trial | None = None
        self._trying = True

    @property
    def convention(self) -> str:
        return f"takes {KINDS[self.arrays]} ({basis(self.pinned)})"

    def trial_input(self, x: np.ndarray) -> np.ndarray:
        """What to quantize in a trial, if `x` is wanted."""
        return x

    def settle(self, attempts: Iterable[Callable[[], T]]) -> T:
        """The first attempt that runs, on some kind of array. If none does, the error that got furthest stands."""
        errors = []
        for attempt in attempts:
            for self.arrays in self.kinds if self.pinned else filter(is_available, self.kinds):  # noqa: B020
                try:
                    answer = attempt()
                except Unbound:
                    raise  # it ran, and returned something unreadable
                except Exception as error:
                    errors.append(error)
                else:
                    self.kinds = [self.arrays]
                    return answer
        raise furthest(errors)

    def __call__(self, values: Values, buffers: tuple[str, ...] = ()) -> Named:
        """The arrays that it returns, and under their roles those of `buffers` that it has a parameter for."""
        values = {role: value for role, value in values.items() if role in self.binding}
        if not self._trying:
            trial = self._trials.pop(_key(values), None) if self._trials else None
            return trial.answer if trial else self._call(values, buffers)
        if (key := _key(values)) not in self._trials:
            with _forgetting_faults():
                answer = {name: snapshot(array) for name, array in self._call(_copied(values), buffers).items()}
            self._trials[key] = _Trial(_copied(values), buffers, answer, dict(self.binding.roles), self.arrays)
        self._latest = self._trials[key]
        return self._latest.answer

    def _call(self, values: Values, buffers: tuple[str, ...]) -> Named:
        sent = {role: converted(value, self.arrays) for role, value in values.items()}
        positional, keywords = self.binding.arguments(sent)
        result = self.function(*positional, **keywords)
        self.returned = type(result).__name__
        filled = {role: sent[role] for role in buffers if role in sent}
        items = result if type(result) is tuple else [result]
        aliases = [name for name, item in enumerate(items) if _among(item, filled)]
        self.returned_buffers = [role for role in filled if any(item is filled[role] for item in items)]
        returned = {
            name: array for name, array in named_arrays(result).items() if (name or "0") not in map(str, aliases)
        }
        return named_arrays(filled) | returned

    def keep(self, **inputs: Any) -> None:
        """The latest trial is a case with these inputs."""
        assert self._latest is not None
        if not self._latest.kept:
            self._latest.kept = True
            self.kept.append(inputs)

    def finish(self) -> bool:
        """Whether the first answer differs from later ones. That is all there is to judge, if it was no case."""
        first = next(iter(self._trials.values()))
        self._trials, self._trying = {key: trial for key, trial in self._trials.items() if trial.kept}, False
        if first.kept:
            return False
        settled = self.binding.roles, self.arrays
        self.binding.roles, self.arrays = first.roles, first.arrays
        second, third = (_key(self._call(_copied(first.values), first.buffers)) for _ in range(2))
        self.binding.roles, self.arrays = settled
        return second == third != _key(first.answer)


@contextmanager
def _forgetting_faults() -> Iterator[None]:
    """An emulated kernel may go out of bounds on a wrong guess, and that must not stop the next guess."""
    try:
        yield
    except KernelFault:
        current().stopped_by = None
        raise


def furthest(errors: list[Exception]) -> Exception:
    """An unreadable answer; or else the error on the latest line, which is past the checks of the arguments."""

    def progress(error: Exception) -> tuple[bool, bool, list[int]]:
        wrong_kind = isinstance(error, AttributeError | TypeError) and _WRONG_KIND.search(str(error))
        answered = isinstance(error, BackendError)
        return answered, not wrong_kind, [frame.lineno or 0 for frame in outside_frames(error)[:1]]

    return max(errors, key=progress)


def _among(item: Any, buffers: Values) -> bool:
    return any(item is buffer for buffer in buffers.values())


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {role: _copied(item) for role, item in value.items()}
    if type(value) is tuple:
        return tuple(map(_copied, value))
    return snapshot(value) if isinstance(value, np.ndarray) else value


def _key(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return tuple((role, _key(value[role])) for role in sorted(value))
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if not isinstance(value, np.ndarray):
        return repr(value)
    steps = tuple(stride for stride, size in zip(value.strides, value.shape, strict=True) if size > 1)
    return (
        type(value).__name__,
        value.dtype,
        value.shape,
        steps,
        value.size <= LARGEST_TRIAL and zlib.crc32(value.tobytes()),
    )


@contextmanager
def refusing(what: str | None) -> Iterator[None]:
    """For inputs that a function need not take: raising declines `what`. None allows no refusal."""
    try:
        yield
    except (NotImplementedError, WrongValues):
        raise
    except BackendError as error:  # it answered
        if what != NOT_MATRICES:
            raise
        raise NotImplementedError(f"{what}, on which its answer has the wrong shape") from error
    except Exception as error:
        if what is None:
            raise
        raise NotImplementedError(f"{what}, on which it raises") from error


def unless_usual(x: np.ndarray) -> str | None:
    """A quantizer that raises on NaN has not lost it."""
    return unless_matrix(x.shape) or (None if np.isfinite(x).all() else "tensors with NaN or infinity")


def unless_matrix(shape: tuple[int, ...]) -> str | None:
    """Most kernels take only matrices, and need not say so."""
    return None if len(shape) == 2 else NOT_MATRICES
