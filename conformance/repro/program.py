"""A script being put together: statements, and a copy of each function of ours that they call."""

import ast
import inspect
import math
import re
import textwrap
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from attn_conformance.cases.recipes import Assignment
from attn_conformance.repro.user_code import UserCode

WIDTH = 120
_PACKAGE = __name__.partition(".")[0]


class Code(str):
    """An argument that is an expression, where others are values."""

    __repr__ = str.__str__


def literal(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    if isinstance(value, tuple) and len(value) > 4 and len(set(value)) == 1:
        return f"{value[:1]} * {len(value)}"
    return repr(value)


def call(start: str, variables: Iterable[str], constants: Mapping[str, object], width: int = WIDTH) -> str:
    """`start(...)` on one line, or else with a line for each argument."""
    arguments = [*variables, *(f"{name}={literal(value)}" for name, value in constants.items())]
    line = f"{start}({', '.join(arguments)})"
    return line if len(line) <= width else "\n".join([f"{start}(", *(f"    {each}," for each in arguments), ")"])


class Program:
    def __init__(self) -> None:
        self.imports = {"import math", "import torch", "from torch import Tensor", "from typing import Any"}
        self.definitions: dict[str, str] = {}
        self.reference = ""  # a function that reads the script's variables
        self.user_code: UserCode | None = None
        self.statements: list[str | Assignment] = []

    def add(self, *statements: str | Assignment) -> None:
        self.statements += statements

    def constant(self, name: str, value: object) -> None:
        self.add("\n".join(textwrap.wrap(f"{name} = {literal(value)}", WIDTH, subsequent_indent="    ")))

    def text(self) -> str:
        body = "\n".join(map(self.spelt, self._needed()))
        code = "\n\n\n".join(filter(None, [*self.definitions.values(), self.reference, body]))
        used = (line for line in self.imports if re.search(rf"\b{re.split('[ .]', line)[-1]}\b", code))
        imports = sorted(used, key=lambda line: (line.startswith("from"), line))
        if self.user_code:
            return self.user_code.around(imports, code) + "\n"
        return "\n".join(["from __future__ import annotations", "", *imports, "", "", code, ""])

    def _needed(self) -> list[str | Assignment]:
        """The statements, without assignments that nothing reads."""
        needed = []
        read = set(re.findall(r"\w+", self.reference))
        for statement in reversed(self.statements):
            if isinstance(statement, str):
                read.update(re.findall(r"\w+", re.sub("#.*", "", statement)))
            elif read.isdisjoint(statement.targets):
                continue
            else:
                read.update(statement.variables)
            needed.append(statement)
        return needed[::-1]

    def spelt(self, statement: str | Assignment) -> str:
        if isinstance(statement, str):
            return statement
        start = f"{', '.join(statement.targets)} = {self.define(statement.function)}"
        return call(start, statement.variables, statement.constants)

    def define(self, definition: Any) -> str:
        """Copies a function or class, with everything of ours that it uses, and returns its name."""
        definition = inspect.unwrap(definition)
        if (name := definition.__name__) not in self.definitions:
            scope = vars(inspect.getmodule(definition))
            source = inspect.getsource(definition)
            # Our own decorators only declare or speed up, and the script has imported torch already.
            source = re.sub(r"(?m)^@(\w+)\n", lambda found: "" if _is_ours(scope[found[1]]) else found[0], source)
            source = re.sub(r"(?m)^    import torch\n\n?|  # (type: ignore|noqa).*", "", source)
            self.definitions[name] = ""
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Name) and node.id in scope:
                    self._bring(node.id, scope[node.id])
            del self.definitions[name]
            self.definitions[name] = source.rstrip()
        return name

    def _bring(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            self.imports.add(f"import {value.__name__}" + ("" if value.__name__ == name else f" as {name}"))
        elif _is_ours(value):
            self.define(value)
        elif name in vars(inspect.getmodule(value) or object):
            self.imports.add(f"from {value.__module__} import {name}")
        else:
            self.definitions.setdefault(name, f"{name} = {literal(value)}")


def _is_ours(value: Any) -> bool:
    return callable(value) and value.__module__.partition(".")[0] == _PACKAGE
