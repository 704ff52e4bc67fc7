"""What a test of the specification reads: the result of one check, which all the tests of its operation share."""

import pytest

from fpsim.harness.core.findings import Finding
from fpsim.harness.core.results import Result
from fpsim.records import get_recipe


class Evidence:
    """A finding fails the one test that names its cause. A test whose cases it spoils is skipped, never passed."""

    def __init__(self, result: Result, fail_on: str, unavailable: str = "") -> None:
        self.result, self.fail_on, self.unavailable = result, fail_on, unavailable
        self._claimed: list[Finding] = []
        self.spoiled = False

    def assert_free_of(self, *topics: str, on: str | None = None) -> None:
        """No finding is of these classes or topics. `on` is the law or the tag of the calls that could show one."""
        self._require_answers()
        self._assert_none([finding for finding in self.result.findings if finding.topic in topics])
        if on is not None and on not in self.result.tested:
            pytest.skip("no case that ran bears on this")
        others = [finding for finding in self.result.findings if on is None or on in finding.touches]
        if others:
            self.spoiled |= any(finding.counts(self.fail_on) for finding in others)
            pytest.skip(f"cannot be judged beside the {others[0].fault} finding")

    def assert_nothing_else(self) -> None:
        """For the last test of an operation: no finding is left that the tests before it did not fail on."""
        self._require_answers()
        self._assert_none([finding for finding in self.result.findings if finding not in self._claimed])

    def assert_answered(self) -> None:
        if causes := [error.cause for error in self.result.errors if not error.excused]:
            pytest.fail("\n".join(causes), pytrace=False)
        if self.result.errors:
            pytest.xfail(str(self.result.errors[0].excused))
        self._require_answers()

    def _require_answers(self) -> None:
        if self.result.verdict == "unsupported" or not (self.result.checked or self.result.findings):
            self.spoiled |= any(not error.excused for error in self.result.errors)
            pytest.skip(self.unavailable or "; ".join(self.result.unchecked) or "no case was answered")

    def _assert_none(self, findings: list[Finding]) -> None:
        self._claimed += findings
        if counted := [finding for finding in findings if finding.counts(self.fail_on)]:
            pytest.fail("\n".join(f"{finding.fault}: {finding.sentence}" for finding in counted), pytrace=False)
        if findings:
            pytest.xfail(findings[0].excused or f"{findings[0].severity}, which is below --fail-on")


def two_level(recipe: str) -> bool:
    return get_recipe(recipe).scheme.two_level


def four_bit(recipe: str) -> bool:
    return get_recipe(recipe).scheme.element.bits == 4


def has_byte_scales(recipe: str) -> bool:
    return get_recipe(recipe).scheme.scale_format is not None


def names_a_dialect(recipe: str) -> bool:
    return ":" in recipe
