"""Runs a backend against the vectors and the laws, and names what it finds."""
