"""A script being put together: statements, and a copy of each function of ours that they call."""

import ast
import inspect
import math
import re
import symtable
import textwrap
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from attn_conformance.cases.recipes import Assignment

WIDTH = 120
PACKAGE = __name__.partition(".")[0]


class Expression(str):
    """An argument that is an expression, where others are values."""

    __repr__ = str.__str__


class Code(Expression):
    """An expression for a tensor."""


def literal(value: object) -> str:
    """An expression for a value. A long tuple of one length is spelt as `(7,) * 256`."""
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    if isinstance(value, tuple) and len(value) > 4 and len(set(value)) == 1:
        return f"{value[:1]} * {len(value)}"
    return repr(value)


def call(start: str, variables: Iterable[str], constants: Mapping[str, object], *, width: int = WIDTH) -> str:
    """`start(...)` on one line, or else with a line for each argument."""
    arguments = [*variables, *(f"{name}={literal(value)}" for name, value in constants.items())]
    line = f"{start}({', '.join(arguments)})"
    if len(line) <= width:
        return line
    return "\n".join([f"{start}(", *(f"    {argument}," for argument in arguments), ")"])


def function(signature: str, body: Iterable[str]) -> str:
    """A definition, with the blank lines that it needs among other statements."""
    return f"\n\ndef {signature}:\n" + textwrap.indent("\n".join(body), "    ") + "\n\n"


class Program:
    def __init__(self) -> None:
        self.imports = {"import math", "import torch", "from torch import Tensor", "from typing import Any"}
        self.definitions: dict[str, str] = {}  # by name, each after those that it uses
        self.reference = ""  # a function that reads the script's variables
        self.statements: list[str | Assignment] = []

    def add(self, *statements: str | Assignment) -> None:
        self.statements += statements

    def constant(self, name: str, value: object) -> None:
        lines = textwrap.wrap(f"{name} = {literal(value)}", WIDTH, subsequent_indent="    ")
        self.add("\n".join(lines))

    def text(self) -> str:
        body = "\n".join(map(self.spelt, self._needed_statements()))
        blocks = [*self.definitions.values(), self.reference, body]
        code = "\n\n\n".join(block for block in blocks if block)
        imports = [line for line in self.imports if _is_used(line, code)]
        imports.sort(key=lambda line: (line.startswith("from"), line))
        return "\n".join(["from __future__ import annotations", "", *imports, "", "", code, ""])

    def _needed_statements(self) -> list[str | Assignment]:
        """Without the assignments that nothing reads. Going backwards, each reader comes before what it reads."""
        needed = []
        names_read = set(re.findall(r"\w+", self.reference))
        for statement in reversed(self.statements):
            if isinstance(statement, str):
                without_comments = re.sub("#.*", "", statement)
                names_read.update(re.findall(r"\w+", without_comments))
            elif names_read.isdisjoint(statement.targets):
                continue
            else:
                names_read.update(statement.variables)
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
        name = definition.__name__
        if name in self.definitions:
            return name
        scope = vars(inspect.getmodule(definition))
        source = _source_for_a_script(definition, scope)
        self.definitions[name] = ""  # so that a function which names itself is not copied without end
        wanted = _globals_read(symtable.symtable(source, name, "exec")) & scope.keys()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Name) and node.id in wanted:
                self._bring(node.id, scope[node.id])
        del self.definitions[name]  # so that it comes after what it uses
        self.definitions[name] = source
        return name

    def _bring(self, name: str, value: Any) -> None:
        """Makes a global of a copied function exist in the script: as an import, a copy or a constant."""
        if isinstance(value, ModuleType):
            alias = "" if value.__name__ == name else f" as {name}"
            self.imports.add(f"import {value.__name__}{alias}")
        elif _is_ours(value):
            self.define(value)
        elif name in vars(inspect.getmodule(value) or object):
            self.imports.add(f"from {value.__module__} import {name}")
        else:
            self.definitions.setdefault(name, f"{name} = {literal(value)}")


def _globals_read(table: symtable.SymbolTable) -> set[str]:
    """A local variable can have the name of a global, which is then not needed."""
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return own.union(*map(_globals_read, table.get_children()))


def _is_used(import_line: str, code: str) -> bool:
    name = re.split("[ .]", import_line)[-1]
    return bool(re.search(rf"\b{name}\b", code))


def _source_for_a_script(definition: Any, scope: Mapping[str, Any]) -> str:
    def unless_ours(decorator: re.Match[str]) -> str:
        return "" if _is_ours(scope[decorator[1]]) else decorator[0]

    source = inspect.getsource(definition)
    source = re.sub(r"(?m)^@(\w+)\n", unless_ours, source)  # ours only declare or speed up
    source = re.sub(r"(?m)^    import torch\n\n?", "", source)  # the script has imported it already
    source = re.sub(r"  # (type: ignore|noqa).*", "", source)
    return source.rstrip()


def _is_ours(value: Any) -> bool:
    return callable(value) and value.__module__.partition(".")[0] == PACKAGE
