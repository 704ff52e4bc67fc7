"""`--backend=exec:COMMAND`: a program that repeats each row with its result. It is run once for each call."""

import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from types import SimpleNamespace
from typing import IO

import numpy as np

from fpsim.codec import encode
from fpsim.golden.rows.ids import parse_op
from fpsim.golden.rows.layout import Table, join, length, render, select
from fpsim.golden.rows.ops import F32, Encode, Op
from fpsim.golden.rows.reader import MAX_IDLE_LINES, RowError, RowReader, header_field, whole_lines
from fpsim.golden.rows.stream import PIECE_LANES, comments, description
from fpsim.harness.core.bits import differing
from fpsim.harness.core.errors import BackendError, UndefinedBits
from fpsim.harness.sources.declarations import Pins
from fpsim.harness.sources.rows.device import row_backend
from fpsim.harness.sources.rows.exchange import Exchange, chunks_of
from fpsim.harness.sources.worker import DEFAULT_TIMEOUT
from fpsim.records import FORMATS, Format
from fpsim.records.formats import E4M3FN

# Of the worker's own limit, so that the program is stopped, and the line named, before the worker is.
SHARE_OF_TIMEOUT = 0.8


def _feed(pipe: IO[bytes], text: Iterable[bytes]) -> None:
    with suppress(OSError), pipe:  # a program that stops reading is found out by its output
        pipe.writelines(text)


class Program:
    def __init__(self, command: str) -> None:
        self.words = shlex.split(command)
        if not self.words:
            raise BackendError("exec: needs a command, as in exec:./dut")
        self.words[0] = os.path.expanduser(self.words[0])
        self.timeout = SHARE_OF_TIMEOUT * float(os.environ.get("FPSIM_CALL_TIMEOUT", DEFAULT_TIMEOUT))
        self.hang: str | None = None

    @contextmanager
    def _running(self, text: Iterable[bytes]) -> Iterator[Iterator[bytes]]:
        """The program's output on this input. Whatever it started is stopped with it."""
        with tempfile.TemporaryFile() as errors:
            try:
                process = subprocess.Popen(
                    self.words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
                )
            except OSError as error:
                raise BackendError(f"cannot run {self.words[0]}: {error.strerror}") from error
            assert process.stdout is not None
            threading.Thread(target=_feed, args=(process.stdin, text), daemon=True).start()
            try:
                yield self._output(process, process.stdout.fileno(), errors)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.stdout.close()
                process.wait()

    def _output(self, process: subprocess.Popen, descriptor: int, errors: IO[bytes]) -> Iterator[bytes]:
        deadline = time.monotonic() + self.timeout
        late = f"timed out: the program hangs, or needs over {self.timeout:g} s (--call-timeout raises this)"
        yield from chunks_of(descriptor, lambda: deadline - time.monotonic(), late)
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise TimeoutError(late) from None
        if status:
            how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
            last = errors.read().decode(errors="replace").strip().splitlines()[-1:]
            raise ChildProcessError(f"the program crashed with {how}" + "".join(f": {line[:300]}" for line in last))

    def listed(self) -> list[Op]:
        """The operations that the program names in `// supports:` comments, when it is given no input."""
        fields = []
        # A program that lists nothing may well refuse an empty input.
        with self._running([]) as output, suppress(ChildProcessError):
            try:
                lines = chain.from_iterable(text.splitlines() for text in whole_lines(output))
                for line in islice(lines, MAX_IDLE_LINES):
                    fields.append(header_field(line))
            except TimeoutError as error:
                raise BackendError(f"given no input, {error}; it must exit when its input ends") from error
        try:
            return list(dict.fromkeys(parse_op(value) for key, value in filter(None, fields) if key == "supports"))
        except ValueError as error:
            raise BackendError(f"in a `// supports:` line of the program: {error}") from error

    def __call__(self, op: Op, inputs: Table) -> Table:
        if self.hang:
            raise BackendError(self.hang)
        total, step = length(inputs), max(PIECE_LANES // op.inputs[0].lanes, 1)
        pieces = [select(inputs, slice(start, start + step)) for start in range(0, total, step)]
        text = chain([comments(description(op, total))], (render(op.inputs, piece) for piece in pieces))
        try:
            with self._running(text) as output:
                exchange, outputs = Exchange(op, RowReader(output, [*op.inputs, *op.outputs]), total), []
                for answer in map(exchange.receive, pieces):
                    if answer.undefined.any():
                        line = answer.lines[answer.undefined.argmax()]
                        raise UndefinedBits(f"For {op}, line {line} has x or z digits.")
                    outputs.append(answer.outputs)
                exchange.finish()
        except RowError as error:
            if isinstance(error.__cause__, TimeoutError):
                self.hang = f"{op}: {error}"
            raise BackendError(f"{op}: {error}") from error
        return join(outputs)


def _recognised_format(program: Program) -> str:
    """By ordinary values; and among formats that agree on those, by their infinities and NaNs."""
    x = np.array([1, -1.5, 0.5, 2, -3, 4, 0.25, 0.125, 6, 0.0625], F32)
    beyond = np.array([1e9, np.inf, np.nan], F32)
    try:
        got = program(Encode(F32, E4M3FN), {"x": np.append(x, beyond)[:, None]})["code"].ravel()
    except BackendError as error:
        raise BackendError(
            f"the program lists no `// supports:` operation, so it was tried as a cast. {error}"
        ) from error

    def agreement(fmt: Format) -> tuple[int, int]:
        specials, theirs = (
            got[x.size :] & (fmt.sign_mask | fmt.magnitude_mask),
            encode(beyond, fmt, overflow="nonfinite"),
        )
        alike = ~differing(specials, theirs, fmt, zeros_intended=True)
        return int((encode(x, fmt) == got[: x.size]).sum()), int(alike.sum())

    return max([E4M3FN, *FORMATS.values()], key=agreement).name


def _assumed(program: Program, pins: Pins) -> list[Op]:
    """For a program that lists nothing: what the command line says, or else a float32 cast."""
    formats = pins.formats or ([] if pins.recipes else [_recognised_format(program)])
    dtypes, overflow = pins.dtypes or ["f32"], pins.overflow or "saturate"
    casts = [f"encode/{dtype}/{fmt}/{overflow}" for fmt in formats for dtype in dtypes]
    return list(map(parse_op, casts + [f"quantize/{dtype}/{recipe}" for recipe in pins.recipes for dtype in dtypes]))


def connect(command: str, pins: Pins) -> SimpleNamespace:
    program = Program(command)
    if ops := program.listed():
        return row_backend(ops, program)
    backend = row_backend(ops := _assumed(program, pins), program)
    names = ", ".join(map(str, ops))
    backend.CONVENTIONS = [
        f"it lists no operations, so it is taken to be {names}; --format, --recipe and --overflow pin that"
    ]
    return backend
