"""Reading, merging, comparing and showing results files."""

from fpsim.harness.report.changes import changes
from fpsim.harness.report.document import read_results
from fpsim.harness.report.merging import merge
from fpsim.harness.report.rendering import write_matrix, write_page

__all__ = ["changes", "merge", "read_results", "write_matrix", "write_page"]
