"""`python -m benchmarks.checkpoints` times `fpsim quantize`, llm-compressor and `fpsim audit` on a generated model.

Each is a whole command, with its start-up, on files that the system has cached. It needs twice the model's size on
disk. llm-compressor is left out unless it is installed; see benchmarks/requirements.txt.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import ml_dtypes
import numpy as np

from fpsim.checkpoints.shards import Shards, Slot
from fpsim.golden.files import write_text

# Mistral-7B's widths.
HIDDEN, INTERMEDIATE, KV, VOCABULARY = 4096, 14336, 1024, 32000
BLOCK = {
    **{f"self_attn.{name}_proj": (rows, HIDDEN) for name, rows in zip("qkvo", (HIDDEN, KV, KV, HIDDEN), strict=True)},
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (INTERMEDIATE, HIDDEN)),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (HIDDEN,)),
}
OUTSIDE = {"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}
BLOCKS_A_SHARD, POOL = 4, 1 << 24
PEER_SCHEMES = {"nvfp4": "NVFP4A16", "fp8-e4m3fn-128x128": "FP8_BLOCK"}
PEER = """import sys, llmcompressor
llmcompressor.model_free_ptq(*sys.argv[1:], ignore=["model.embed_tokens", "lm_head"], device="cpu")"""
FPSIM = [sys.executable, "-m", "fpsim"]
LEAST_RATIO, LEAST_RATE, MOST_MEMORY = 10, 500e6, 1.5e9


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def slots(prefix: str, shapes: dict[str, tuple[int, ...]]) -> list[Slot]:
    return [Slot(f"{prefix}{name}.weight", "BF16", shape) for name, shape in shapes.items()]


def generate(folder: Path, gigabytes: float) -> None:
    """Each tensor is made of runs from one pool of Gaussian numbers, which start at random places."""
    outside, block_bytes = slots("", OUTSIDE), sum(slot.nbytes for slot in slots("", BLOCK))
    count = max(round((gigabytes * 1e9 - sum(slot.nbytes for slot in outside)) / block_bytes), 1)
    blocks = [slots(f"model.layers.{number}.", BLOCK) for number in range(count)]
    runs = (blocks[start : start + BLOCKS_A_SHARD] for start in range(0, count, BLOCKS_A_SHARD))
    layout = [outside, *([slot for block in run for slot in block] for run in runs)]
    folder.mkdir()
    shards, rng = Shards(folder, layout), np.random.default_rng(0)
    pool = (rng.standard_normal(2 * POOL, np.float32) * 0.02).astype(ml_dtypes.bfloat16)
    for slot in (slot for shard in layout for slot in shard):
        for left in range(slot.nbytes // 2, 0, -POOL):
            shards.append(slot, pool[rng.integers(POOL) :][: min(left, POOL)])
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "num_hidden_layers": count}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16", **sizes}))


def run(*command: object) -> Run:
    os.sync()  # so that no command waits for the writes of the one before
    with tempfile.TemporaryFile("w+") as output:
        start = perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = perf_counter() - start, os.waitstatus_to_exitcode(status)
        if status:
            output.seek(0)
            sys.exit(f"{process.args} ended with {process.returncode}:\n{output.read()[-2000:]}")
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def row(command: str, runs: list[Run], nbytes: int, result: str = "", met: bool | None = None) -> str:
    times, peak = [one.seconds for one in runs], max(one.peak_bytes for one in runs)
    cells = [command, f"{median(times):.1f} ({min(times):.1f} to {max(times):.1f})"]
    cells += [f"{median(one.cpu_seconds for one in runs):.1f}", f"{nbytes / median(times) / 1e6:,.0f}"]
    verdict = "" if met is None else "met" if met and peak < MOST_MEMORY else "missed"
    return f"| {' | '.join([*cells, f'{peak / 1e6:,.0f}', result, verdict])} |"


def rows_for(recipe: str, model: Path, rounds: int, peer_rounds: int) -> list[str]:
    ours, theirs = model.with_name("ours"), model.with_name("theirs")
    commands = {
        "quantize": [*FPSIM, "quantize", model, ours, "--recipe", recipe],
        "audit": [*FPSIM, "audit", ours],
        "reference": [*FPSIM, "audit", ours, "--reference", model],
        "peer": [sys.executable, "-c", PEER, model, theirs, PEER_SCHEMES[recipe]],
    }
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for number in range(-1, rounds):  # the first compiles the kernels and reads the model into the cache
        for folder in (ours, theirs):
            shutil.rmtree(folder, ignore_errors=True)
        for name, command in commands.items():
            if number >= 0 and (name != "peer" or number < peer_rounds):
                runs[name].append(run(*command))
            elif name == "quantize":
                run(*command)
    wide, narrow = size_of(model), size_of(ours)
    seconds = {name: median(one.seconds for one in done) for name, done in runs.items() if done}
    ratio = seconds["peer"] / seconds["quantize"] if "peer" in seconds else None
    compared = (f"{ratio:.1f} times as fast", ratio >= LEAST_RATIO) if ratio else ("no peer", None)
    rows = [row(f"`quantize` to {recipe}", runs["quantize"], wide, *compared)]
    if ratio:
        rows.append(row(f"llm-compressor, {PEER_SCHEMES[recipe]}", runs["peer"], wide))
    for name, words, nbytes in (("audit", "`audit`", narrow), ("reference", "`audit --reference`", narrow + wide)):
        read = f"reads {nbytes / 1e9:.1f} GB"
        rows.append(row(f"{words} of {recipe}", runs[name], nbytes, read, nbytes / seconds[name] >= LEAST_RATE))
    return rows


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("--size", type=float, default=8, metavar="GB", help="of the bfloat16 model; 1 at least")
    parser.add_argument("--recipe", action="append", choices=PEER_SCHEMES, help="by default both; repeatable")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-rounds", type=int, default=1, help="the rounds in which llm-compressor runs too")
    parser.add_argument("--folder", type=Path, help="where to keep the models meanwhile")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write checkpoints.md there")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    peer_rounds = min(options.peer_rounds, options.rounds) if find_spec("llmcompressor") else 0
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        model = Path(folder, "model")
        with ProcessPoolExecutor(1) as other:  # a child's peak memory starts from that of this process
            other.submit(generate, model, options.size).result()
        rows = [
            r for name in options.recipe or PEER_SCHEMES for r in rows_for(name, model, options.rounds, peer_rounds)
        ]
        size = size_of(model)
    libraries = ("numpy", "numba", *(("llmcompressor", "torch") if peer_rounds else ()))
    versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    of_peer = f", or of {peer_rounds} for llm-compressor" if peer_rounds else ""
    lines = [
        "# Checkpoint benchmarks",
        "",
        f"Written by `python -m benchmarks.checkpoints`, on a generated bfloat16 model of {size / 1e9:.1f} GB, with "
        f"{os.cpu_count()} {platform.machine()} cores and {versions}. "
        f"Times are of whole commands on cached files, and are medians of {options.rounds} runs{of_peer}. "
        f"The targets are {LEAST_RATIO} times the peer's speed for `quantize` and {LEAST_RATE / 1e6:.0f} MB/s for "
        f"`audit`, each in under {MOST_MEMORY / 1e9} GB.",
        "",
        "| Command | Seconds | CPU seconds | MB/s read | Peak MB | | Target |",
        "|---|---|---|---|---|---|---|",
        *rows,
    ]
    print("\n".join(lines))
    if options.report:
        write_text(options.report / "checkpoints.md", "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
