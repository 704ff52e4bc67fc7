"""The pytest side of the suite: a test item for each backend, operation and subject."""

import traceback
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from fpsim.golden.store import DamagedVectors, shipped
from fpsim.harness import summary
from fpsim.harness.backend import Backend, BackendError, Unavailable, Unsupported
from fpsim.harness.backend.loading import DEFAULT_BACKENDS
from fpsim.harness.check import may_match, operations, run_check
from fpsim.harness.excuses import Excuse, apply_excuses, read_excuses
from fpsim.harness.lanes import Lanes
from fpsim.harness.options import OPTIONS, pins_from, settings_from
from fpsim.harness.report import write_page
from fpsim.harness.results import Error, Result, describe, results_document, write_results

LOAD = "load"  # the pseudo-operation under which a backend that does not start is reported
_NOTHING_DECLARED = (
    "nothing to check: a backend needs FORMATS with encode or decode, or RECIPES with quantize, dequantize or "
    "scaled_mm. For a bare function write file.py:function, and add --recipe or --format"
)


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("fpsim", "fpsim conformance (write --option=VALUE, with the =)")
    for flag, details in OPTIONS.items():
        group.addoption(flag, **details)


def configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "operation(name): run for each backend and subject of an operation")
    try:
        config.pluginmanager.register(Suite(config), "fpsim-suite")
    except ValueError as error:
        raise pytest.UsageError(str(error)) from error
    # The summary gives each cause once; pytest's own sections would repeat it for every item.
    if config.option.tbstyle == "auto" and not config.option.in_process:
        config.option.tbstyle, config.option.reportchars = "no", "E"


class Suite:
    def __init__(self, config: pytest.Config) -> None:
        self.options = config.option
        self.pins, self.settings = pins_from(self.options), settings_from(self.options)
        self.specs = list(dict.fromkeys(self.options.backend)) or list(DEFAULT_BACKENDS)
        self.excuses = [e for name in self.options.expected_failures for e in read_excuses(Path(name).expanduser())]
        self.backends: dict[str, Backend | Exception] = {}
        self.described: dict[str, dict[str, Any]] = {}
        self.results: list[Result] = []
        self.lanes: dict[str, Lanes] = {}
        self.started: dict[tuple[str, str, str], Future[Result]] = {}
        self.complaints: list[str] = []
        self.partial = False
        self.written: list[Path] = []
        shipped().digests  # noqa: B018 - a damaged manifest stops the run here

    def _open(self, spec: str) -> Backend:
        return Backend.open(spec, self.pins, in_process=self.options.in_process, timeout=self.options.call_timeout)

    def backend(self, spec: str) -> Backend | Exception:
        if spec not in self.backends:
            try:
                self.backends[spec] = backend = self._open(spec)
                if not any(operation.subjects(backend.declared) for operation in operations().values()):
                    backend.close()
                    raise BackendError(_NOTHING_DECLARED)
                self._adopt_excuses(spec, describe(spec, backend.declared.constants) | self._own_excuses(backend))
            except (Unavailable, Unsupported, BackendError, ValueError) as error:
                self.backends[spec] = error
        return self.backends[spec]

    @staticmethod
    def _own_excuses(backend: Backend) -> dict[str, str]:
        path = backend.declared.constants.get("EXPECTED_FAILURES")
        return {"expected_failures": path} if path else {}

    def _adopt_excuses(self, spec: str, described: dict[str, Any]) -> None:
        """Under xdist the controller loads no backend, and learns of a backend's own file from its results."""
        if spec not in self.described:
            if path := described.get("expected_failures"):
                self.excuses += read_excuses(Path(path), spec)
            self.described[spec] = described

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if (marker := metafunc.definition.get_closest_marker("operation")) is None:
            return
        name, items = marker.args[0], []
        for spec in self.specs:
            backend = self.backend(spec)
            if name == LOAD:
                subjects = [] if isinstance(backend, Backend) else ["backend"]
            else:
                subjects = list(operations()[name].subjects(backend.declared)) if isinstance(backend, Backend) else []
                if self.settings.cases:
                    subjects = [s for s in subjects if any(may_match(case, name, s) for case in self.settings.cases)]
            items += [pytest.param((spec, name, subject), id=f"{spec}-{subject}") for subject in subjects]
        metafunc.parametrize("result", items or [None], indirect=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """An operation that no backend has leaves a placeholder, which is dropped rather than shown as a skip."""
        items[:] = [i for i in items if not hasattr(i, "callspec") or i.callspec.params.get("result", ()) is not None]

    def pytest_deselected(self) -> None:
        self.partial = True

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Starts the checks, so that backends run side by side. An xdist worker gets only some of the items."""
        if self.options.in_process or self.options.collectonly or hasattr(session.config, "workerinput"):
            return
        for item in session.items:
            if chosen := getattr(item, "callspec", None) and item.callspec.params.get("result"):  # type: ignore[attr-defined]
                spec, operation, subject = chosen
                if isinstance(backend := self.backend(spec), Backend):
                    if spec not in self.lanes:
                        self.lanes[spec] = Lanes(backend, partial(self._open, spec), self.settings)
                    self.started[chosen] = self.lanes[spec].submit(operation, subject)

    def run(self, item: pytest.Item, spec: str, operation: str, subject: str) -> Result:
        backend = self.backend(spec)
        described = self.described.get(spec, describe(spec, {"DEVICE": "not loaded"}))
        result = Result(spec, operation, subject)
        if isinstance(backend, Unavailable):
            described = described | {"skipped": str(backend)}
        elif isinstance(backend, Exception):
            result.verdict, result.errors = "error", [Error(str(backend), [f"{LOAD}/{subject}"])]
        else:
            try:
                started = self.started.pop((spec, operation, subject), None)
                result = started.result() if started else run_check(backend, operation, subject, self.settings)
            except Exception as error:
                if self.options.in_process:
                    raise
                cause = (
                    str(error) if isinstance(error, DamagedVectors) else f"a bug in fpsim: {traceback.format_exc(-3)}"
                )
                result.verdict, result.errors = "error", [Error(cause, [f"{operation}/{subject}"])]
        apply_excuses(self.excuses, result)
        item.user_properties.append(("fpsim", {"backend": described, "result": asdict(result)}))
        if result.verdict == "unsupported":
            pytest.skip(described.get("skipped") or "; ".join(result.unchecked) or "no case applies")
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "setup" and (sent := dict(report.user_properties).get("fpsim")):
            assert isinstance(sent, dict)
            self._adopt_excuses(sent["backend"]["name"], sent["backend"])
            self.results.append(Result.from_json(sent["result"]))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for lanes in self.lanes.values():
            lanes.close()
        for backend in self.backends.values():
            if isinstance(backend, Backend):
                backend.close()
        if hasattr(session.config, "workerinput") or self.options.collectonly:
            return
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED, pytest.ExitCode.TESTS_FAILED):
            self.partial |= bool(session.shouldfail or self.settings.cases) or self._only_some_modules(session.config)
            self.complaints = [self._stale(excuse) for excuse in self.excuses if self._is_stale(excuse)]
            if not any(result.verdict != "unsupported" for result in self.results):
                chosen = f": no case matches {', '.join(self.settings.cases)}" if self.settings.cases else ""
                self.complaints.append(f"nothing was checked{chosen}")
            if self.complaints:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.options.report is not None:
            backends = [{k: v for k, v in b.items() if k != "expected_failures"} for b in self.described.values()]
            document = results_document(backends, self.results)
            self.written = [write_results(self.options.report, document), write_page(self.options.report, document)]

    @staticmethod
    def _only_some_modules(config: pytest.Config) -> bool:
        return not all((config.invocation_params.dir / argument).is_dir() for argument in config.args)

    def _is_stale(self, excuse: Excuse) -> bool:
        """A run of part of the suite cannot know that a failure is gone."""
        ran = [result for result in self.results if result.operation != LOAD and result.verdict != "unsupported"]
        if self.partial or any(excuse.used_by(result) for result in ran):
            return False
        if self.pins.recipes or self.pins.formats:
            # With chosen subjects, an entry may be about the others, unless the backend has no others.
            bare = [r for r in ran if self.described[r.backend]["bare"]]
            return any(map(excuse.concerns, bare if excuse.case == "*" else ran))
        return any(excuse.names(result.backend) for result in ran)

    @staticmethod
    def _stale(excuse: Excuse) -> str:
        what = " in ".join(filter(None, (excuse.fault, excuse.case if excuse.case != "*" else None)))
        return f"{excuse.source} expects {what}, which does not fail; remove the entry"

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.options.collectonly:
            return
        width = min(terminalreporter._tw.fullwidth, 120)
        lines = list(summary.problem_lines(self.results, width))
        for name, backend in self.described.items():
            lines += summary.backend_lines(backend, [r for r in self.results if r.backend == name], width)
        lines += [("", ""), *summary.table_lines(self.results, width)] if self.results else []
        lines += [(complaint, "red") for complaint in self.complaints]
        lines += [(f"wrote {path}", "") for path in self.written]
        terminalreporter.write_sep("=", "fpsim conformance")
        for text, style in lines:
            # A backend's own text must not drive the terminal.
            printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
            terminalreporter.write_line(printable, **({style: True} if style else {}))


@pytest.fixture
def result(request: pytest.FixtureRequest) -> Result:
    """The outcome of this item's check. The item is skipped if the backend declined every case."""
    suite = request.config.pluginmanager.get_plugin("fpsim-suite")
    assert isinstance(suite, Suite)
    return suite.run(request.node, *request.param)


def problems(result: Result) -> list[str]:
    """What no expected failure excuses."""
    findings = [f"{finding.fault}: {finding.sentence}" for finding in result.findings if not finding.excused]
    return findings + [f"error: {error.cause}" for error in result.errors if not error.excused]
