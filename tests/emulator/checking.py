"""What `fpsim check` concludes about one function, in this process and without the large shapes."""

from argparse import ArgumentParser
from pathlib import Path

from fpsim.harness.runner.backends import Backends
from fpsim.harness.runner.options import OPTIONS


def check(spec, recipe, *flags):
    """The result of its first check, and the backend's description."""
    parser = ArgumentParser()
    for flag, details in OPTIONS.items():
        parser.add_argument(flag, **details)
    quick = ["--in-process", "--dtype=float32", "--examples=2", "--max-elements=1"]
    backends = Backends(parser.parse_args([f"--recipe={recipe}", *quick, *flags]))
    return backends.result((spec, *backends.checks(spec)[0])), backends.description(spec)


def place_of(text, path):
    (number,) = (n for n, line in enumerate(Path(path).read_text().splitlines(), 1) if text in line)
    return f"{Path(path).name}:{number}"
