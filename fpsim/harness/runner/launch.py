"""Running the suite from an installed package, unaffected by the project it is run in."""

import os
from argparse import ArgumentParser
from importlib.util import find_spec

import pytest

from fpsim.golden.files import data_directory
from fpsim.harness.runner.options import OPTIONS


def run_suite(arguments: list[str], folder: str = "") -> int:
    """`arguments` are those of `fpsim check`, and `folder` a part of the suite. The result is pytest's exit status."""
    parser = ArgumentParser(
        "fpsim check",
        usage="fpsim check [BACKEND ...] [options]",
        description="Run the conformance suite. With no backend, it checks this package's own fastpaths.",
        epilog="Other options, such as -x or -n4, go to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument("backends", nargs="*", metavar="BACKEND", help="as for --backend")
    for flag, details in OPTIONS.items():
        parser.add_argument(flag, **details)
    for flag in ("-k", "-n"):
        parser.add_argument(flag, help=f"as pytest's {flag}")
    options, unknown = parser.parse_known_intermixed_args(arguments)
    options.backend = options.backends + options.backend

    words = []
    for flag in (*OPTIONS, "-k", "-n"):
        value = getattr(options, flag.lstrip("-").replace("-", "_"))
        for one in value if isinstance(value, list) else [] if value is None or value is False else [value]:
            words.append(flag if one is True else f"{flag}={one}")
    suite = data_directory("conformance")
    xdist = ["-p", "xdist.plugin"] if options.n is not None and find_spec("xdist") else []
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # other projects' plugins cost seconds, and write files
    for setting in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):  # meant for the project's own tests, they could deselect ours
        os.environ.pop(setting, None)
    return int(pytest.main([str(suite / folder), *xdist, "-q", *words, *unknown]))
