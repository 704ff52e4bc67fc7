"""Reads the rows that a device wrote, in constant memory."""

import codecs
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fpsim.golden.rows.layout import LIMB_BITS, LIMB_DIGITS, Column, Table, limb_count

MAX_LINE = 1 << 20
# A program that prints for ever without giving a row has hung, though it is not silent.
MAX_IDLE_LINES = 100_000

_NIBBLES = np.full(256, 255, np.uint8)
_NIBBLES[list(b"0123456789abcdef")] = _NIBBLES[list(b"0123456789ABCDEF")] = range(16)
_WORD = re.compile(rb"[0-9a-fxz]+")
_FIELD = re.compile(rb"\s*//\s*(fpsim-rows|op|rows|count|seed|supports):\s*(\S{1,1000})\s*", re.IGNORECASE)
_LIMB_MASK = (1 << LIMB_BITS) - 1
_UNDEFINED_AS_ZERO = bytes.maketrans(b"xz", b"00")


class RowError(ValueError):
    """A device's output is short, extra, malformed or late."""


class _NotARow(Exception):
    def __init__(self, reason: str, *, meant: bool) -> None:
        super().__init__(reason)
        self.meant = meant  # whether it is surely a row gone wrong, and not a simulator's message


@dataclass(frozen=True)
class Rows:
    """`words` is [rows, limbs]. `undefined` marks those that held an x or z digit, which reads as 0."""

    words: np.ndarray
    undefined: np.ndarray
    lines: np.ndarray

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        return Rows(self.words[rows], self.undefined[rows], self.lines[rows])

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        return Rows(
            *(np.concatenate([getattr(part, name) for part in parts]) for name in ("words", "undefined", "lines"))
        )

    def table(self, columns: Sequence[Column]) -> Table:
        parts = np.split(self.words, np.cumsum([limb_count([column]) for column in columns])[:-1], axis=1)
        return {column.name: column.from_limbs(part) for column, part in zip(columns, parts, strict=True)}


def quoted(line: bytes) -> str:
    return repr(line[:60].decode().strip() + "..." * (len(line) > 60))


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """ASCII text that ends with a line feed, but for an unfinished last line and one that is too long."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("replace"), translate=True)
    rest = b""
    for chunk in chunks:
        text, end, rest = (rest + decoder.decode(chunk).encode("ascii", "replace")).rpartition(b"\n")
        if end:
            yield text + end
        if len(rest) > MAX_LINE:
            break
    else:
        rest += decoder.decode(b"", final=True).encode("ascii", "replace")
    if rest:
        yield rest


def header_field(line: bytes) -> tuple[str, str] | None:
    found = _FIELD.fullmatch(line)
    return (found[1].decode().lower(), found[2].decode()) if found else None


def _limbs(index: int, column: Column) -> list[tuple[int, int, int]]:
    """For each limb of a word: the word's index, the digits that follow the limb, and its bits."""
    return [(index, place * LIMB_DIGITS, bits) for place, bits in enumerate(column.limb_bits)]


def _read_regular(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, words: list[Column]
) -> tuple[np.ndarray, np.ndarray]:
    """Reads at once every row that is laid out like the middle one. Gives a mask of those lines, and their words."""
    likely = np.flatnonzero((ends > starts) & (data[starts] != ord("/")))
    middle = likely[len(likely) // 2] if likely.size else 0
    model = data[starts[middle] : ends[middle]]
    found = list(re.finditer(rb"\S+", model.tobytes().partition(b"//")[0].lower()))
    regular = ends - starts == len(model)
    limbs = [limb for index, column in enumerate(words) for limb in _limbs(index, column)]
    if len(found) != len(words) or not all(
        len(word[0].removeprefix(b"0x")) == column.digits for word, column in zip(found, words, strict=True)
    ):
        return np.zeros_like(regular), np.empty((0, len(limbs)), np.uint64)
    by_place = np.ascontiguousarray(sliding_window_view(data, len(model))[starts[regular]].T)
    stops = np.array([found[index].end() - after for index, after, _ in limbs])
    digits = np.array([-(-bits // 4) for _, _, bits in limbs])
    values = np.zeros((len(limbs), by_place.shape[1]), np.uint64)
    flawed, between = np.zeros(by_place.shape[1], bool), np.ones(len(model), bool)
    for width in set(digits.tolist()):
        value = values[digits == width]
        for places in stops[digits == width] + np.arange(-width, 0)[:, None]:
            nibbles, between[places] = _NIBBLES.take(by_place[places]), False
            flawed |= (nibbles > 15).any(axis=0)
            value <<= 4
            value |= nibbles
        values[digits == width] = value
    flawed |= (by_place[between] != model[between, None]).any(axis=0)
    flawed |= (values > np.array([[(1 << bits) - 1] for _, _, bits in limbs], np.uint64)).any(axis=0)
    regular[np.flatnonzero(regular)[flawed]] = False
    return regular, (values[:, ~flawed] if flawed.any() else values).T


class RowReader:
    """Text that is no row is a banner before the first row and after the last, and an error between two rows."""

    def __init__(self, chunks: Iterable[bytes], columns: Sequence[Column]) -> None:
        self.fields: dict[str, str] = {}  # from the header, if the device copied it
        self.line = 0
        self.rows_taken = 0
        self.banner = self.trailer = ""  # why the text just before the rows, and just after them, is no row
        self.strays = 0  # how many lines are no row, and no comment
        self.garbled = ""  # why the first of those that has the look of a row is none
        self._words = [column for column in columns for _ in range(column.words)]
        self._texts = whole_lines(chunks)
        self._ready: deque[Rows] = deque()
        self._last_row_line = 0
        self._failure: RowError | None = None

    def wait(self) -> bool:
        """Whether there is another row. An error is raised only once the rows before it have been taken."""
        while not self._ready and not self._failure:
            try:
                self._parse(next(self._texts))
            except StopIteration:
                return False
            except (TimeoutError, ChildProcessError) as error:
                raise RowError(f"after line {self.line} ({self.rows_taken} rows), {error}") from error
        if not self._ready and self._failure:
            raise self._failure
        return True

    def peek(self) -> Rows | None:
        """The next row, which stays to be taken."""
        return self._ready[0][:1] if self.wait() else None

    def take(self, most: int) -> Rows | None:
        """Some of the next rows, or None at the end."""
        if not self.wait():
            return None
        rows = self._ready.popleft()
        if len(rows) > most:
            self._ready.appendleft(rows[most:])
        self.rows_taken += min(len(rows), most)
        return rows[:most]

    def _parse(self, text: bytes) -> None:
        finished, data = text.endswith(b"\n"), np.frombuffer(text, np.uint8)
        ends = np.flatnonzero(data == ord("\n")) if finished else np.array([len(text)])
        starts, first = np.concatenate([[0], ends[:-1] + 1]), self.line + 1
        self.line += len(ends)
        regular, words = _read_regular(data, starts, ends, self._words)
        rows = Rows(words, np.zeros(words.shape, bool), first + np.flatnonzero(regular))
        others, settled = [], 0
        try:
            for index in np.flatnonzero(~regular).tolist():
                self._saw_rows(first + settled, index - settled)
                settled = index
                if row := self._read_line(text[starts[index] : ends[index]], first + index, finished):
                    self._saw_rows(first + index, 1)
                    others.append((*row, first + index))
                settled = index + 1
            self._saw_rows(first + settled, len(ends) - settled)
        except RowError as error:
            self._failure, rows = error, rows[rows.lines < first + settled]
        if others:
            values, undefined, lines = zip(*others, strict=True)
            rows = Rows.joined([rows, Rows(np.array(values, np.uint64), np.array(undefined), np.array(lines))])
            rows = rows[rows.lines.argsort()]
        if len(rows):
            self._ready.append(rows)

    def _saw_rows(self, line: int, count: int) -> None:
        if count and self.trailer:
            raise RowError(self.trailer)
        if count:
            self._last_row_line = line + count - 1

    def _read_line(self, line: bytes, number: int, finished: bool) -> tuple[list[int], list[bool]] | None:
        if len(line) > MAX_LINE:
            raise RowError(f"line {number} is longer than {MAX_LINE >> 20} MiB")
        if number - self._last_row_line > MAX_IDLE_LINES:
            raise RowError(f"line {number}: {MAX_IDLE_LINES} lines have gone by without a row")
        if words := line.partition(b"//")[0].lower().split():
            try:
                return self._read_words(words, finished)
            except _NotARow as refusal:
                message = f"line {number}, {quoted(line)}, {refusal}"
                if refusal.meant:
                    raise RowError(message) from None
                self.strays += 1
                if not self.garbled and self._looks_like_a_row(words):
                    self.garbled = message
                if self._last_row_line:
                    self.trailer = self.trailer or message
                else:
                    self.banner = message
        elif not self._last_row_line and (field := header_field(line)):
            self.fields.setdefault(*field)
        return None

    def _looks_like_a_row(self, words: list[bytes]) -> bool:
        """It starts as a row does, and has a row's number of words."""
        return len(words) == len(self._words) and self._is_a_first_word(words[0])

    def _is_a_first_word(self, word: bytes) -> bool:
        return bool(_WORD.fullmatch(word)) and len(word.removeprefix(b"0x")) == self._words[0].digits

    def _read_words(self, words: list[bytes], finished: bool) -> tuple[list[int], list[bool]]:
        if odd := [word for word in words if not _WORD.fullmatch(word)]:
            raise _NotARow(f"is not a row: {quoted(odd[0])} is not hexadecimal (comments start with //)", meant=False)
        meant = self._is_a_first_word(words[0])
        if len(words) != len(self._words):
            found = f"{len(words)} word{'s' * (len(words) > 1)}"
            raise _NotARow(f"has {found}, where a row with its result has {len(self._words)}", meant=meant)
        prefixed = words[0].startswith(b"0x")
        values, undefined = [], []
        for word, column in zip(words, self._words, strict=True):
            # Verilog writes a byte whose low half is unknown as 0x, so a word of just the column's width is all digits.
            if len(word) > 2 and (prefixed or len(word) != column.digits):
                word = word.removeprefix(b"0x")
            known = word.translate(_UNDEFINED_AS_ZERO)
            if (value := int(known, 16)) >> (bits := column.word_bits):
                raise _NotARow(f"has {quoted(word)} for {column.name}, which has {bits} bits", meant=meant)
            for start in range(0, bits, LIMB_BITS):
                values.append(value >> start & _LIMB_MASK)
                undefined.append(known != word)
        if not finished and len(word) < column.digits:
            raise _NotARow("is cut off in its last word", meant=True)
        return values, undefined
