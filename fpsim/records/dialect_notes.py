"""A recipe's dialect, in words for a report."""

from fpsim.records.recipes import get_recipe

FAMILY_NAMES = {"nvfp4": "NVFP4", "mx": "MX", "fp8": "FP8"}


def split_recipe(name: str) -> tuple[str, str, str]:
    """The family, the dialect and its note. A recipe from a later release has only its name."""
    try:
        recipe = get_recipe(name)
    except ValueError:
        scheme, _, dialect = name.partition(":")
        return scheme, dialect, ""
    return FAMILY_NAMES[recipe.scheme.family], recipe.dialect, recipe.facts.note
