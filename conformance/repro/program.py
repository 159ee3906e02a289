"""A script being put together from specialised copies of the suite's functions."""

import ast
import inspect
from types import ModuleType
from typing import Any

from attn_conformance.cases import noise, tensors
from attn_conformance.repro.specialise import specialise

ROOMY_LINES = 60  # a longer script loses its blank lines


class Program:
    def __init__(self) -> None:
        self.imports = {"import math", "import numpy as np", "import torch"}
        self.definitions: dict[str, str] = {}
        self.lines: list[str] = []

    def text(self, docstring: str) -> str:
        imports = sorted(self.imports, key=lambda line: (line.startswith("from"), line))
        head = "\n".join([f'"""{docstring}"""', *imports])
        blocks = [head, *self.definitions.values(), "\n".join(self.lines)]
        spaced = "\n\n".join(blocks)
        return (spaced if spaced.count("\n") < ROOMY_LINES else "\n".join(blocks)) + "\n"

    def define(self, function: Any, constants: dict[str, Any] | None = None) -> str:
        """Adds a function, with everything of ours that it uses, and returns its name."""
        if function.__name__ not in self.definitions:
            tree = specialise(function, constants or {})
            self._define_globals(tree, function)
            self.definitions[function.__name__] = _source(tree).replace("\n\n", "\n")
        return function.__name__

    def inline(self, function: Any, constants: dict[str, Any]) -> list[str]:
        """A function's statements, without its return."""
        tree = specialise(function, constants)
        tree.body = [_InlinePatterns().visit(statement) for statement in tree.body[:-1]]
        self._define_globals(tree, function)
        return [*map(_source, tree.body)]

    def _define_globals(self, tree: ast.AST, function: Any) -> None:
        scope = {**vars(inspect.getmodule(function)), "noise": noise.noise}
        for name in dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name)):
            value = scope.get(name)
            if isinstance(value, ModuleType):
                self.imports.add(f"import {value.__name__}" + ("" if value.__name__ == name else f" as {name}"))
            elif callable(value) and value.__module__.startswith("attn_conformance"):
                self.define(value)
            elif callable(value):
                self.imports.add(f"from {value.__module__} import {name}")


def _source(tree: ast.AST) -> str:
    return ast.unparse(ast.fix_missing_locations(tree))


class _InlinePatterns(ast.NodeTransformer):
    """Replaces a call of `pattern` by the one branch that it takes."""

    def visit_Call(self, node: ast.Call) -> Any:
        if ast.unparse(node.func) != "pattern":
            return self.generic_visit(node)
        arguments = zip(inspect.signature(tensors.pattern).parameters, map(ast.literal_eval, node.args), strict=True)
        (only,) = specialise(tensors.pattern, dict(arguments)).body
        assert isinstance(only, ast.Return)
        return only.value
