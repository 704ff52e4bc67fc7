"""Checks an implementation against the vectors and the laws, and names what it finds. docs/harness.md is the map."""
