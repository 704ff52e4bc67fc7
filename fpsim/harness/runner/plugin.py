"""The pytest side of the suite: an item for each named test, backend and subject."""

import shutil
import signal
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from fpsim.golden.store import shipped
from fpsim.harness.core.exhibits import listed
from fpsim.harness.core.results import Error, Result
from fpsim.harness.ops import operations
from fpsim.harness.ops.check import may_match
from fpsim.harness.report import summary
from fpsim.harness.report.writing import describe, write_report
from fpsim.harness.runner.backends import LOAD, Backends, Key, unused_recipes
from fpsim.harness.runner.evidence import Evidence
from fpsim.harness.runner.excuses import apply_excuses, read_excuses, stale_entries
from fpsim.harness.runner.options import OPTIONS

_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED, pytest.ExitCode.TESTS_FAILED)
_MARKER = "operation(*names, when=None): run for each backend, and each subject of these operations that `when` accepts"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("fpsim", "fpsim conformance (write --option=VALUE, with the =)")
    for flag, details in OPTIONS.items():
        group.addoption(flag, **details)


def configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    config.addinivalue_line("markers", "xdist_group(name): the tests of one check, which share a process")
    try:
        config.pluginmanager.register(Suite(config), "fpsim-suite")
    except ValueError as error:
        raise pytest.UsageError(str(error)) from error
    # The summary gives each cause once; pytest's own sections would repeat it for every item.
    if config.option.tbstyle == "auto" and not config.option.in_process:
        config.option.tbstyle, config.option.reportchars = "no", config.option.reportchars.replace("fE", "E")
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "loadgroup"
    config.option.loadgroup = hasattr(config, "workerinput")
    if threading.current_thread() is threading.main_thread():
        earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
        config.add_cleanup(partial(_restore_handler, earlier))


def _restore_handler(handler: Any) -> None:
    signal.signal(signal.SIGTERM, handler)


def items_for(keys: list[Key]) -> list[Any]:
    """Without any, a placeholder, which is dropped rather than shown as a skip."""
    return [pytest.param(key, id="-".join(key), marks=_group(key)) for key in keys] or [None]


def _group(key: Key) -> pytest.MarkDecorator:
    """xdist appends the name to an item's id, so it must be the same in each worker, and plain."""
    return pytest.mark.xdist_group(f"{zlib.crc32(repr(key).encode()):08x}")


def _key_of(item: pytest.Item) -> Key | tuple[()] | None:
    return item.callspec.params.get("evidence", ()) if hasattr(item, "callspec") else ()


class Suite:
    """Under xdist the controller loads no backend, and learns everything from the reports of the items."""

    def __init__(self, config: pytest.Config) -> None:
        self.options, self.backends = config.option, Backends(config.option)
        self.excuses = [e for name in self.options.expected_failures for e in read_excuses(Path(name).expanduser())]
        self.described: dict[str, dict[str, Any]] = {}
        self.results: list[Result] = []
        self.evidence: dict[Key, Evidence] = {}
        self.tested: set[str] = set()
        self.failed_tests: dict[str, list[str]] = defaultdict(list)
        self.complaints: list[str] = []
        # Under xdist the controller is not told of deselected items.
        self.partial = bool(self.options.keyword or self.options.markexpr or self.options.deselect)
        self.spoiled = False
        self.written: list[Path] = []
        shipped().digests  # noqa: B018 - a damaged manifest stops the run here

    def _adopt(self, described: dict[str, Any]) -> None:
        if (spec := described["name"]) not in self.described:
            if path := described.get("expected_failures"):
                self.excuses += read_excuses(Path(path), spec)
            self.described[spec] = {key: value for key, value in described.items() if key != "expected_failures"}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if (marker := metafunc.definition.get_closest_marker("operation")) is None:
            return
        names, when, cases = marker.args, marker.kwargs.get("when"), self.backends.settings.cases
        self.tested.update(names)
        keys = [
            (spec, *check) for spec in self.backends.specs for check in self.backends.checks(spec) if check[0] in names
        ]
        if cases and LOAD not in names:
            keys = [key for key in keys if any(may_match(case, *key[1:]) for case in cases)]
        metafunc.parametrize("evidence", items_for([key for key in keys if not when or when(key[2])]), indirect=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> Iterator[None]:
        """The tests of one check come together. Other checks learn from quantize, so its first call is its own."""
        order = {key: place for place, key in enumerate(dict.fromkeys(map(_key_of, items)))}
        items[:] = [item for item in items if _key_of(item) is not None]
        items.sort(key=lambda item: ((_key_of(item) or ())[1:2] != ("quantize",), order[_key_of(item)]))
        untested = sorted(set(operations()) - self.tested - {"sweep"})
        if untested and LOAD in self.tested and not _only_some_modules(config):
            raise pytest.UsageError(f"no test in the suite is marked with the operation {', '.join(untested)}")
        unloaded = [item for item in items if (_key_of(item) or ())[1:2] == (LOAD,)]
        yield
        items += [item for item in unloaded if item not in items]  # no choice of tests hides a failure to load

    def pytest_deselected(self) -> None:
        self.partial = True

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """An xdist worker gets only some of the items, so it starts none ahead."""
        if not (self.options.in_process or self.options.collectonly or hasattr(session.config, "workerinput")):
            self.backends.start([key for key in dict.fromkeys(map(_key_of, session.items)) if key])  # type: ignore[misc]

    def evidence_for(self, item: pytest.Item, key: Key) -> Evidence:
        if key not in self.evidence:
            described, result = self.backends.description(key[0]), self.backends.result(key)
            try:
                self._adopt(described)
            except ValueError as error:
                described["expected_failures"] = None
                result.add_error(str(error), [f"{LOAD}/backend"])
                result.settle(result.verdict)
            apply_excuses(self.excuses, result)
            item.user_properties.append(("fpsim", {"backend": described, "result": asdict(result)}))
            self.evidence[key] = Evidence(result, self.options.fail_on, described.get("skipped", ""))
        return self.evidence[key]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        sent: dict[str, Any] = dict(report.user_properties)
        if report.when == "setup" and "fpsim" in sent:
            self._adopt(sent["fpsim"]["backend"])
            self.results.append(Result.from_json(sent["fpsim"]["result"]))
        if report.when == "call" and report.failed:
            test, _, checked = report.location[2].partition("[")
            self.failed_tests[f"{Path(report.location[0]).name}::{test}"].append(checked.removesuffix("]"))
        self.spoiled |= "fpsim-spoiled" in sent

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.backends.close()
        if hasattr(session.config, "workerinput") or self.options.collectonly:
            return
        if session.exitstatus in _FINISHED:
            self.partial |= bool(session.shouldfail or self.backends.settings.cases) or _only_some_modules(
                session.config
            )
            self.complaints = self._complaints(session)
            if self.complaints:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            if session.testsfailed and not any(result.fails(self.options.fail_on) for result in self.results):
                self._mark_incomplete("a process of the suite failed")
        elif session.exitstatus != pytest.ExitCode.USAGE_ERROR and not session.shouldstop:
            self._mark_incomplete("the run was interrupted")
        if self.options.report is not None and session.exitstatus != pytest.ExitCode.USAGE_ERROR:
            self.written = write_report(self.options.report, list(self.described.values()), self.results)

    def _complaints(self, session: pytest.Session) -> list[str]:
        # A run of part of the suite cannot know that a failure is gone.
        excuses = [] if self.partial else self.excuses
        complaints = stale_entries(excuses, self.results, self.backends.pins, self.described)
        if not self.partial:
            complaints += unused_recipes(self.results, self.backends.pins)
        if all(result.verdict == "unsupported" for result in self.results):
            cases = ", ".join(self.backends.settings.cases)
            complaints.append(f"nothing was checked: no case matches {cases}" if cases else "nothing was checked")
        has_errors = any(not error.excused for result in self.results for error in result.errors)
        if (self.spoiled or has_errors) and not session.testsfailed:
            complaints.append("the chosen tests cannot be judged until what is reported above is mended")
        return complaints

    def _mark_incomplete(self, why: str) -> None:
        for spec in self.backends.specs:
            self._adopt(describe(spec, {"DEVICE": "no check finished"}))
            error = Error(f"{why}, so these results are incomplete", ["run"])
            self.results.append(Result(spec, "run", "incomplete", "error", errors=[error]))

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.options.collectonly:
            return
        width = min(shutil.get_terminal_size().columns, 120)
        lines = list(summary.run_lines(self.described.values(), self.results, width, self.options.fail_on))
        lines += [(f"failed {test} [{listed(checks, 2)}]", "red") for test, checks in self.failed_tests.items()]
        if self.partial and not self.failed_tests and any(r.fails(self.options.fail_on) for r in self.results):
            lines.append(("what is reported above fails tests that were not chosen", "yellow"))
        lines += [(complaint, "red") for complaint in self.complaints]
        lines += [(f"wrote {path}", "") for path in self.written]
        terminalreporter.write_sep("=", "fpsim conformance")
        for text, style in lines:
            terminalreporter.write_line(
                summary.printable(text).replace("\n", "\\n"), **({style: True} if style else {})
            )


def _only_some_modules(config: pytest.Config) -> bool:
    return not all((config.invocation_params.dir / argument).is_dir() for argument in config.args)


def suite_of(config: pytest.Config) -> Suite:
    suite = config.pluginmanager.get_plugin("fpsim-suite")
    assert isinstance(suite, Suite)
    return suite


@pytest.fixture
def evidence(request: pytest.FixtureRequest) -> Iterator[Evidence]:
    """The pooled evidence on this item's backend, operation and subject."""
    found = suite_of(request.config).evidence_for(request.node, request.param)
    yield found
    if found.spoiled:
        request.node.user_properties.append(("fpsim-spoiled", True))
