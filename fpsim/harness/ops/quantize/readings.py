"""The dialects of a scheme, grouped by what the laws must know to judge their answers."""

from dataclasses import replace

from fpsim.records import Recipe, Scheme


def _rules(recipe: Recipe) -> tuple[object, ...]:
    facts = recipe.facts
    return recipe.element_max, facts.power_of_two, facts.searches, facts.largest_scale, facts.narrows_elements


def _siblings(recipe: Recipe) -> list[Recipe]:
    return [replace(recipe, dialect=dialect) for dialect in recipe.scheme.all_dialects]


def dialects_of(scheme: Scheme, divides: bool) -> list[Recipe]:
    """The scheme's dialects with this global-scale convention; NVFP4's own where the scheme has none."""
    recipes = [Recipe(scheme, dialect) for dialect in scheme.all_dialects]
    return [recipe for recipe in recipes if recipe.global_divides == divides] or [Recipe(scheme, "torchao")]


def dialects_like(recipe: Recipe, *, either_way: bool = False) -> list[Recipe]:
    """Those whose results are read in the same way; or also, with the global scale stored the other way up."""
    alike = [other for other in _siblings(recipe) if _rules(other) == _rules(recipe)]
    return [other for other in alike if either_way or other.global_divides == recipe.global_divides] or [recipe]


def other_readings(recipe: Recipe, *, either_way: bool = False) -> list[Recipe]:
    """A dialect for each other rule of scales that a bare scheme may follow.

    Rounding elements twice is a fault unless its dialect is named, so that is not among them.
    """
    first: dict[tuple[object, ...], Recipe] = {_rules(recipe): recipe}
    for other in _siblings(recipe):
        if (either_way or other.global_divides == recipe.global_divides) and not other.facts.narrows_elements:
            first.setdefault(_rules(other), other)
    return list(first.values())[1:]


def in_words(recipe: Recipe) -> list[str]:
    """What a detected reading lets pass that the scheme's default would not."""
    facts, lines = recipe.facts, []
    if recipe.element_max != recipe.scheme.element.max:
        lines.append(f"a block's amax is scaled to {recipe.element_max:g}, so larger codes go unused (detected)")
    if facts.power_of_two:
        lines.append("scales are rounded up to powers of two (detected); name a dialect to hold it to one rule")
    if facts.searches:
        lines.append("a block's amax is scaled to 4 or to 6, whichever loses less (detected)")
    return lines
