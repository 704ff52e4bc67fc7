"""The suite on one backend, called from Python and not through pytest."""

import inspect
import sys
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from fpsim.harness.core.results import Result
from fpsim.harness.ops import checks_of, run_check
from fpsim.harness.report.writing import describe, write_report
from fpsim.harness.runner.backends import unused_recipes
from fpsim.harness.runner.excuses import apply_excuses, read_excuses, stale_entries
from fpsim.harness.runner.options import OPTIONS, pins_from, settings_from
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.bare import adapt
from fpsim.harness.sources.declarations import Pins
from fpsim.harness.sources.host import Host
from fpsim.records.names import dtype_name, unknown_name

_KEYWORDS = {flag.removeprefix("--").replace("-", "_"): flag for flag in OPTIONS if flag != "--backend"}


def options_from(keywords: Mapping[str, Any]) -> Namespace:
    """They go through the command's own parser, so that they mean the same. A repeatable one may be a list."""
    parser, words = ArgumentParser(exit_on_error=False), []
    for flag, details in OPTIONS.items():
        parser.add_argument(flag, **details)
    for keyword, value in keywords.items():
        if keyword not in _KEYWORDS:
            raise TypeError(str(unknown_name("option", keyword, _KEYWORDS)))
        flag = _KEYWORDS[keyword]
        if keyword == "multiple_of" and isinstance(value, tuple | list):
            value = "x".join(map(str, value))
        for one in value if isinstance(value, tuple | list) else [] if value is None or value is False else [value]:
            words.append(flag if one is True else f"{flag}={dtype_name(one) if keyword == 'dtype' else one}")
    try:
        return parser.parse_args(words)
    except ArgumentError as error:
        raise ValueError(str(error)) from None


def run_directly(subject: Any, options: Namespace, arguments: Mapping[str, Any]) -> tuple[list[Result], list[str]]:
    """The results, and complaints about the run as a whole. `arguments` are a function's, as objects."""
    pins, settings = pins_from(options), settings_from(options)
    excuses = [excuse for name in options.expected_failures for excuse in read_excuses(Path(name).expanduser())]
    backend = _opened(subject, pins, options, arguments)
    try:
        if own := backend.declared.constants.get("EXPECTED_FAILURES"):
            excuses += read_excuses(Path(own), backend.name)
        checks = checks_of(backend.declared)
        # Other checks learn from quantize, and would use up its first call.
        in_turn = sorted(checks, key=lambda check: check[0] != "quantize")
        done = {check: run_check(backend, *check, settings) for check in in_turn}
        results = [done[check] for check in checks]
    finally:
        backend.close()
    for result in results:
        apply_excuses(excuses, result)
    described = describe(backend.name, backend.declared.constants)
    if options.report is not None:
        write_report(options.report, [described], results)
    if settings.cases:
        return results, []
    return results, stale_entries(excuses, results, pins, {backend.name: described}) + unused_recipes(results, pins)


def _opened(subject: Any, pins: Pins, options: Namespace, arguments: Mapping[str, Any]) -> Backend:
    if _is_function(subject):
        plain = inspect.unwrap(subject.func if isinstance(subject, partial) else subject)
        name = getattr(plain, "__name__", type(plain).__name__)
        module = sys.modules.get(getattr(plain, "__module__", None) or "") or ModuleType("your_module")
        spec = f"{getattr(module, '__file__', None) or module.__name__}:{name}"
        return Backend(spec, lambda: Host(lambda: adapt(module, name, pins, subject, arguments), pins), pins)
    if arguments:
        raise TypeError('arg={...} is for a function; with a name or a path write arg=["NAME=VALUE"]')
    if isinstance(subject, str | Path):
        return Backend.open(str(subject), pins, in_process=options.in_process, timeout=options.call_timeout)
    return Backend(getattr(subject, "__name__", "backend"), lambda: Host(lambda: subject, pins), pins)


def _is_function(subject: Any) -> bool:
    """A class or a callable object is a backend if it declares what it computes."""
    return callable(subject) and not any(hasattr(subject, name) for name in ("FORMATS", "RECIPES"))
