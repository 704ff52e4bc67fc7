"""Mutants have stable names, change one place, and are drawn by the seed alone."""

import pytest

from mutants import kernels
from mutants.population import DECLARATIONS, draw, population


@pytest.fixture(scope="module")
def mutants():
    return population(kernels.NAMES)


def test_the_population_is_large_and_its_ids_are_distinct(mutants):
    assert len({mutant.id for mutant in mutants}) == len(mutants) >= 1500


def test_the_draw_follows_the_seed(mutants):
    first = draw(mutants, 1)
    assert first == draw(mutants[::-1], 1)
    assert set(first) == set(mutants)
    assert len(set(first[:100]) & set(draw(mutants, 2)[:100])) < 30


def test_a_mutant_changes_the_line_that_its_id_names(mutants):
    for mutant in draw(mutants, 1)[:6]:
        mutation = mutant.described()
        assert mutation["before"] == kernels.source_of(mutant.kernel).splitlines()[mutant.line - 1].strip()
        assert mutation["after"] != mutation["before"]


def test_declarations_and_signatures_are_spared(mutants):
    lines = {name: kernels.source_of(name).splitlines() for name in kernels.NAMES}
    mutated = {lines[mutant.kernel][mutant.line - 1] for mutant in mutants}
    assert [line for line in mutated if line.startswith(("def ", *DECLARATIONS))] == []
