"""Runs the programs in reports/functions that confirm a finding with nothing but the library."""

import subprocess
import sys

import pytest

from reports.catalogue import rows
from reports.running import environment_of, is_installed

CONFIRMATIONS = [
    pytest.param(row.library, entry["confirm"], id=f"{row.name}: {entry.get('fault')}")
    for row in rows()
    for entry in row.expected
    if "confirm" in entry
]


@pytest.mark.slow
@pytest.mark.parametrize(("library", "confirm"), CONFIRMATIONS)
def test_the_library_alone_shows_it(library, confirm):
    if not is_installed(library):
        pytest.skip(f"needs {' '.join(library.packages)}: make report LIBRARIES={library.name}")
    assert "assert" in confirm
    program = f"{library.preamble}\n{confirm}"
    run = subprocess.run([sys.executable, "-c", program], env=environment_of(library), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_every_major_finding_has_a_confirmation():
    entries = [(row.name, entry) for row in rows() for entry in row.expected if "fault" in entry]
    assert not [name for name, entry in entries if entry.get("severity", "major") == "major" and "confirm" not in entry]
