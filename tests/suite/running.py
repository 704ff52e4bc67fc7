import json
import subprocess
import sys
import textwrap

from tests.shared_data import ROOT


def run(*arguments, cwd=ROOT):
    """Python with these arguments, able to import the checkout."""
    boot = (
        f"import runpy, sys; sys.path.insert(0, {str(ROOT)!r}); runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", boot, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def write(path, source):
    path.write_text("import os, time\nimport numpy as np\nimport fpsim\n" + textwrap.dedent(source))
    return path


def results(directory):
    return json.loads((directory / "results.json").read_text())
