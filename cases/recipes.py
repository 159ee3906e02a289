"""Recipes: lists of calls that make tensors. The suite runs them, and a repro script spells out the same calls."""

from collections.abc import Callable, Iterable
from typing import Any


class Assignment:
    """`Assignment("v", shifted, "v", by=3)` stands for `v = shifted(v, by=3)`.

    Scripts copy the function's source, so it may use torch, the standard library and other such functions.
    """

    def __init__(self, targets: str, function: Callable[..., Any], /, *variables: str, **constants: object) -> None:
        self.targets = targets.split()
        self.function = function
        self.variables = variables
        self.constants = constants


Recipe = Iterable[Assignment]


def follow(recipe: Recipe, variables: dict[str, Any]) -> dict[str, Any]:
    """Carries out the assignments on `variables`, and returns that."""
    for line in recipe:
        value = line.function(*(variables[name] for name in line.variables), **line.constants)
        values = value if len(line.targets) > 1 else [value]
        variables.update(zip(line.targets, values, strict=True))
    return variables
