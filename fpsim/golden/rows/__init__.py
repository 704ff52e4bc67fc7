"""Vectors as rows of hex words, for files, pipes and `$readmemh`. docs/hardware.md is the specification."""
