"""Ties each test that uses a library alone to the expected failure that it confirms."""

import pytest

CONFIRMED = set()


def confirms(backend, case, fault):
    CONFIRMED.add((backend, case, fault))
    return pytest.mark.slow
