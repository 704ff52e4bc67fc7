"""The pytest side of an audit: an item for each part of a model, so that xdist can share them among hosts."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from fpsim.golden.files import require_writable
from fpsim.harness.audit import Audit, Auditor, Evidence, conclude
from fpsim.harness.audit.conclusion import findings_in
from fpsim.harness.report.summary import one_line
from fpsim.harness.report.writing import write_report
from fpsim.harness.runner.options import OPTIONS

_PLUGIN = "fpsim-audit"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("fpsim", "fpsim audit (write --option=VALUE, with the =)")
    group.addoption("--checkpoint", metavar="MODEL", help="a quantized model: its folder, index, file or Hub id")
    group.addoption("--reference", metavar="ORIGINAL", help="the model that it was made from")
    for flag in ("--fail-on", "--report"):
        group.addoption(flag, **OPTIONS[flag])


def configure(config: pytest.Config) -> None:
    if config.option.help:
        return
    if config.option.checkpoint is None:
        raise pytest.UsageError("an audit needs a model, as in --checkpoint=FOLDER")
    try:
        config.pluginmanager.register(Parts(config), _PLUGIN)
    except (ValueError, OSError) as error:
        raise pytest.UsageError(one_line(error)) from error
    if config.option.tbstyle == "auto":  # the summary gives each cause once
        config.option.tbstyle, config.option.reportchars = "no", config.option.reportchars.replace("fE", "E")


class Parts:
    """Under xdist the controller reads only headers, and learns the rest from the reports of the items."""

    def __init__(self, config: pytest.Config) -> None:
        self.options, self.is_worker = config.option, hasattr(config, "workerinput")
        if not self.is_worker:
            require_writable(self.options.report)
        self.auditor = Auditor(self.options.checkpoint, self.options.reference)
        self.examined: dict[str, Evidence] = {}
        self.audit: Audit | None = None
        self.written: list[Path] = []

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "findings" in metafunc.fixturenames:
            metafunc.parametrize("findings", self.auditor.parts, indirect=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        sent: Any = dict(report.user_properties).get(_PLUGIN)
        if report.when == "setup" and sent:
            self.examined[sent["part"]] = Evidence.from_json(sent["evidence"])

    def pytest_sessionfinish(self) -> None:
        if self.is_worker or self.options.collectonly:
            return
        parts = self.auditor.parts
        self.audit = conclude(self.auditor, [self.examined[part] for part in parts if part in self.examined])
        if absent := [part for part in parts if part not in self.examined]:
            self.audit.result.add_error(f"{len(absent)} of {len(parts)} parts were not examined", absent)
            self.audit.result.settle(self.audit.result.verdict)
        if self.options.report is not None:
            self.written = write_report(self.options.report, [self.audit.backend], [self.audit.result])

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.audit is not None:
            terminalreporter.write_sep("=", "fpsim audit")
            lines = self.audit.lines(min(shutil.get_terminal_size().columns, 120))
            for line in (*lines, *(f"wrote {path}" for path in self.written)):
                terminalreporter.write_line(one_line(line))


@pytest.fixture
def findings(request: pytest.FixtureRequest) -> list[str]:
    """What is wrong with this item's part of the model, and is severe enough to fail it."""
    parts: Any = request.config.pluginmanager.get_plugin(_PLUGIN)
    evidence = parts.auditor.examine(request.param)
    sent = asdict(evidence) | {"flaws": list(map(list, evidence.flaws))}
    request.node.user_properties.append((_PLUGIN, {"part": request.param, "evidence": sent}))
    return [f"{f.fault}: {f.sentence}" for f in findings_in(evidence.flaws) if f.counts(parts.options.fail_on)]
