"""Judging, diagnosing and probing a backend's matrix products."""
