"""Every float32 input of a cast, in shards, and the published SHA-256 of each shard's codes."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path

import numpy as np

from fpsim.codec import code_values, encode
from fpsim.golden.files import data_directory, write_text
from fpsim.records import FORMATS, Format

DIGESTS_FILE = "sweep-digests.json"
DIGESTS_VERSION = 1
SHARDS, SHARD_SIZE = 256, 1 << 24
PUBLISHED_OVERFLOWS = ("saturate", "nonfinite")
# No format keeps over six mantissa bits, so a rounding boundary can lie only at a multiple of this.
RUN = 1 << 15
_METHOD = (
    "Shard s is the 2^24 float32 bit patterns from s * 2^24 upward. Cast each to one byte, in that order. "
    "Write nan_code for every result that is NaN and, if has_nan is false, for every input that is NaN. "
    "sha256[s] is the digest of those bytes."
)


def floats(start: int, count: int) -> np.ndarray:
    """The float32 values of consecutive bit patterns."""
    return np.arange(start, start + count, dtype=np.uint32).view(np.float32)


def _run_codes(start: int, count: int, fmt: Format, rounding: str, overflow: str) -> np.ndarray:
    """For each run of inputs, the code of its first and the code of all the rest."""
    firsts = np.arange(start, start + count, RUN, dtype=np.uint32)[:, None]
    return encode(np.hstack([firsts, firsts + 1]).view(np.float32), fmt, rounding=rounding, overflow=overflow)


def _expanded(runs: np.ndarray) -> np.ndarray:
    codes = np.empty((len(runs), RUN), np.uint8)
    codes[:, 1:], codes[:, 0] = runs[:, 1:], runs[:, 0]
    return codes.ravel()


def expected_codes(start: int, count: int, fmt: Format, rounding: str, overflow: str) -> np.ndarray:
    """The simulator's codes for `floats(start, count)`, where both are multiples of RUN."""
    return _expanded(_run_codes(start, count, fmt, rounding, overflow))


def stated_nan(fmt: Format) -> int:
    return fmt.max_code if fmt.nan_code is None else fmt.nan_code


@lru_cache(maxsize=1024)
def _digest_of_runs(runs: bytes) -> str:
    """Most shards underflow or overflow throughout, and so repeat."""
    return hashlib.sha256(_expanded(np.frombuffer(runs, np.uint8).reshape(-1, 2)).data).hexdigest()


def shard_digest(shard: int, fmt: Format, overflow: str) -> str:
    runs = _run_codes(shard * SHARD_SIZE, SHARD_SIZE, fmt, "nearest-even", overflow)
    runs[np.isnan(code_values(fmt)[runs])] = stated_nan(fmt)
    return _digest_of_runs(runs.tobytes())


def render_digests() -> str:
    casts = {
        f"encode/f32/{fmt}/nearest-even/{overflow}": {
            "has_nan": fmt.nan_code is not None,
            "nan_code": stated_nan(fmt),
            "sha256": [shard_digest(shard, fmt, overflow) for shard in range(SHARDS)],
        }
        for fmt in FORMATS.values()
        for overflow in PUBLISHED_OVERFLOWS
    }
    document = {"format_version": DIGESTS_VERSION, "method": _METHOD, "shards": SHARDS, "shard_size": SHARD_SIZE}
    return json.dumps(document | {"casts": casts}, indent=1) + "\n"


def write_digests(directory: Path) -> Path:
    write_text(directory / DIGESTS_FILE, render_digests())
    return directory / DIGESTS_FILE


def published_path() -> Path:
    return data_directory("vectors") / DIGESTS_FILE
