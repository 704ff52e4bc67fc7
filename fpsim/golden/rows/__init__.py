"""Vectors as rows of hex words, for files, pipes and `$readmemh`. docs/row-format.md is the specification."""
