"""Showing results: in a terminal, as a file and as a page; merging and comparing them; scoring the suite."""
