"""The pytest side of the exhaustive sweep: an item for each shard, and one verdict for each cast."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from fpsim.golden.cases.casts import DETERMINISTIC
from fpsim.golden.digests import SHARD_SIZE, SHARDS
from fpsim.harness.core.findings import Finding
from fpsim.harness.core.results import Result
from fpsim.harness.ops.casts.source import Encoder
from fpsim.harness.ops.casts.sweep import SHOWN_MISMATCHES
from fpsim.harness.runner.backends import LOAD, Key
from fpsim.harness.runner.plugin import Suite, items_for, suite_of
from fpsim.harness.sources.backend import Backend


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("fpsim")
    group.addoption("--rounding", choices=DETERMINISTIC, type=str.lower, default="nearest-even", help="of a sweep")
    group.addoption("--shard", action="append", default=[], metavar="HEX[-HEX]", help="sweep only these; repeatable")


def is_named(config: pytest.Config, folder: Path) -> bool:
    """Whether the command line names the folder or something in it."""
    paths = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    return any(path.resolve().is_relative_to(folder.resolve()) for path in paths)


def parse_shards(choices: list[str]) -> list[int]:
    shards: set[int] = set()
    for choice in (part.strip().lower() for text in choices for part in text.split(",")):
        found = re.fullmatch(r"(?:0x)?([0-9a-f]{1,2})(?:-(?:0x)?([0-9a-f]{1,2}))?", choice)
        if not found or (low := int(found[1], 16)) > (high := int(found[2] or found[1], 16)):
            raise pytest.UsageError(
                f"--shard takes a top byte in hex, such as 3f, or a range such as 00-7f; got {choice!r}"
            )
        shards.update(range(low, high + 1))
    return sorted(shards) or list(range(SHARDS))


def _placed(finding: Finding, shard: Result, flags: str) -> Finding:
    """With the counts of its whole shard, in place of those of the sample that was diagnosed."""
    names = ("format", "rounding", "overflow", "shard")
    chosen = (f"--{name}={value}" for name, value in zip(names, shard.subject.split("/"), strict=True))
    return replace(
        finding,
        subject=_cast_of(shard),
        count=shard.observed["mismatches"] or finding.count,
        total=SHARD_SIZE,
        place=[shard.observed["offset"]],
        mismatch_map=[],
        replay=" ".join(filter(None, ["fpsim sweep", shlex.quote(shard.backend), flags, *chosen])),
    )


def _cast_of(shard: Result) -> str:
    return shard.subject.rpartition("/")[0]


def _merged(shards: list[Result], flags: str) -> Result:
    shards = sorted(shards, key=lambda result: result.subject)
    whole = Result(shards[0].backend, "sweep", _cast_of(shards[0]), checked=sum(shard.checked for shard in shards))
    by_fault: dict[str, list[Finding]] = defaultdict(list)
    for shard in shards:
        whole.errors += shard.errors
        for finding in shard.findings:
            by_fault[finding.fault].append(_placed(finding, shard, flags))
        for reason, count in shard.unchecked.items():
            whole.decline(reason, count)
    whole.findings = [replace(same[0], cases=[finding.case for finding in same]) for same in by_fault.values()]
    wrong = sum(shard.observed.get("mismatches", 0) for shard in shards)
    first = [text for shard in shards for text in shard.observed.get("first", ())][:SHOWN_MISMATCHES]
    whole.observed = {"inputs": whole.checked * SHARD_SIZE, "mismatches": wrong, "first": first}
    if whole.checked:
        extent = "all 2^32 inputs" if whole.checked == SHARDS else f"{whole.checked} of {SHARDS} shards"
        whole.notes = [f"{wrong} mismatches in {extent}", *first]
    whole.settle("exact")
    return whole


class Sweep:
    def __init__(self, suite: Suite) -> None:
        self.suite, self.shards = suite, parse_shards(suite.options.shard)
        if not suite.options.backend:
            raise pytest.UsageError("a sweep needs a backend, as in `fpsim sweep fastpath-cpu`")
        if suite.backends.settings.cases:
            raise pytest.UsageError("a sweep is narrowed by --format and --shard, not by --case")
        suite.partial = True  # expected failures are about the ordinary cases

    def _items(self, spec: str) -> Iterator[Key]:
        if not isinstance(backend := self.suite.backends[spec], Backend):
            yield spec, LOAD, "backend"
            return
        rounding = self.suite.options.rounding
        for fmt in backend.declared.formats if backend.has("encode") else ():
            overflow = backend.pins.overflow or Encoder(backend, fmt.name).first_policy([rounding])["overflow"]
            cast = f"{fmt}/{rounding}/{overflow}"
            yield from ((spec, "sweep", f"{cast}/{shard:02x}") for shard in self.shards)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.definition.get_closest_marker("sweep"):
            keys = [key for spec in self.suite.backends.specs for key in self._items(spec)]
            metafunc.parametrize("evidence", items_for(keys), indirect=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        casts, others = defaultdict(list), []
        for result in self.suite.results:
            if result.operation == "sweep":
                casts[result.backend, _cast_of(result)].append(result)
            else:
                others.append(result)
        flags = replace(self.suite.backends.pins, formats=(), overflow=None).flags()
        self.suite.results = others + [_merged(shards, flags) for shards in casts.values()]


def configure(config: pytest.Config, folder: Path) -> None:
    config.addinivalue_line("markers", "sweep: run for each shard of each cast of a backend")
    if is_named(config, folder):
        config.pluginmanager.register(Sweep(suite_of(config)), "fpsim-sweep")
