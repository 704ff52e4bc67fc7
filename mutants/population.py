"""Every mutant that Cosmic Ray's operators make of the kernels, and a seeded order to draw them in."""

import ast
import difflib
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.operators.provider import OperatorProvider

from mutants import kernels

OPERATORS = OperatorProvider()
# These two need to be told which variables to work on.
CONFIGURED_OPERATORS = {"VariableReplacer", "VariableInserter"}
# To mutate a declaration is to change the promise, not to break it.
DECLARATIONS = {
    "RECIPES",
    "PRODUCERS",
    "LAYOUT",
    "GLOBAL_SCALE",
    "NDIM",
    "MULTIPLE_OF",
    "ACCUMULATOR_BITS",
    "GROUP_LAYOUTS",
}
PUNCTUATION = set("()[],.:=\n")


@dataclass(frozen=True)
class Mutant:
    kernel: str
    line: int
    column: int
    operator: str
    variant: int  # among the operator's mutations of this place
    occurrence: int  # among the operator's mutations of the file

    @property
    def id(self) -> str:
        return f"{self.kernel}.py:{self.line}:{self.column}:{self.operator}:{self.variant}"

    @property
    def site(self) -> tuple[str, int, int]:
        return self.kernel, self.line, self.column

    @cached_property
    def source(self) -> str:
        return mutate_code(kernels.source_of(self.kernel), OPERATORS[self.operator](), self.occurrence)

    def described(self) -> dict[str, str | int]:
        original = kernels.source_of(self.kernel).splitlines()
        diff = list(difflib.unified_diff(original, self.source.splitlines(), lineterm=""))[2:]
        return {
            "file": f"{self.kernel}.py",
            "line": self.line,
            "operator": self.operator,
            "before": " ".join(line[1:].strip() for line in diff if line.startswith("-")),
            "after": " ".join(line[1:].strip() for line in diff if line.startswith("+")),
            "diff": "\n".join(diff),
        }


def spared_lines(source: str) -> set[int]:
    """Declarations, and signatures, whose annotations do nothing."""
    lines: set[int] = set()
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.FunctionDef):
            lines.update(range(statement.lineno, statement.body[0].lineno))
        elif isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) in DECLARATIONS:
            lines.add(statement.lineno)
    return lines


def mutants_of(kernel: str) -> Iterator[Mutant]:
    source = kernels.source_of(kernel)
    spared = spared_lines(source)
    # No operator touches a name or punctuation, and they are most of the tree.
    nodes = [
        node
        for node in ast_nodes(get_ast(source))
        if node.type != "name" and getattr(node, "value", None) not in PUNCTUATION
    ]
    for name in sorted(set(OPERATORS) - CONFIGURED_OPERATORS):
        operator = OPERATORS[name]()
        places = (place for node in nodes for place in enumerate(operator.mutation_positions(node)))
        for occurrence, (variant, ((line, column), _)) in enumerate(places):
            if line not in spared:
                yield Mutant(kernel, line, column, name, variant, occurrence)


def population(names: Iterable[str]) -> list[Mutant]:
    return [mutant for name in names for mutant in mutants_of(name)]


def draw(mutants: list[Mutant], seed: int) -> list[Mutant]:
    """A random order in which each place in the source weighs the same.

    A binary operator has eleven replacements, and most only raise. They would crowd out a constant's two.
    """
    crowd = Counter(mutant.site for mutant in mutants)
    return sorted(mutants, key=lambda mutant: random.Random(f"{seed} {mutant.id}").expovariate(1 / crowd[mutant.site]))
