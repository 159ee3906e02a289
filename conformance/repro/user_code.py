"""A copy of a user's kernel file for a script, so that the script needs neither their folder nor this package."""

import ast
import builtins
import re
import symtable
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from textwrap import indent

from attn_conformance.backends.function import Kernel
from attn_conformance.repro.neighbours import neighbours, read_source
from attn_conformance.repro.trimming import PACKAGE, REGISTRY, names_in, trimmed

FUNCTION = "kernel_under_test"
_MOST_CHARACTERS = 200_000
_FUTURE = re.compile(r"(?m)^from __future__ import (\([^)]*\)|.*)\n")
_UNPACKING = """\
import pathlib, sys, tempfile

modules = tempfile.TemporaryDirectory()
sys.path.insert(0, modules.name)
for path, source in MODULES.items():
    pathlib.Path(modules.name, path).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(modules.name, path).write_text(source, encoding="utf-8")"""


@dataclass(frozen=True)
class UserCode:
    code: str  # it binds FUNCTION
    modules: dict[str, str]  # what it imports of the user's, by path
    needs: list[str]  # sentences on what it could not take along

    def around(self, imports: Collection[str], calls: str) -> str:
        """The script, given its own imports and code. Those go in a function if they share a name with the user's."""
        tree = ast.parse(self.code)
        code = _FUTURE.sub("", self.code).strip("\n")
        theirs = dict(_single_imports(tree))
        own = "\n".join(line for line in imports if line not in theirs)
        own = f"{own}\n\n\n{calls}".lstrip()
        symbols = symtable.symtable(self.code, "kernel", "exec").get_symbols()
        bound = {each.get_name() for each in symbols if each.is_local() or each.is_declared_global()}
        bound -= {FUNCTION, *(theirs[line] for line in imports if line in theirs)}
        names = set(re.findall(r"\w+", own))
        if shared := names if any(name == "*" for name in theirs.values()) else names & bound:
            hidden = sorted(shared & names_in(ast.parse(own)) & vars(builtins).keys())
            own = "\n".join([*(f"from builtins import {name}" for name in hidden), *imports, "", calls])
            own = "def show_the_fault():\n" + indent(own.replace("\n\n\n", "\n\n"), "    ") + "\n\n\nshow_the_fault()"
        future = "".join(found[0] for found in _FUTURE.finditer(self.code)).strip()
        blocks = [future, self._modules_text(), f"# The kernel's file.\n\n{code}", f"# The call.\n\n{own}"]
        return "\n\n\n".join(filter(None, blocks))

    def _modules_text(self) -> str:
        entries = "".join(f"    {path!r}: {_quoted(source)},\n" for path, source in self.modules.items())
        return entries and f"# The modules that the kernel's file imports.\nMODULES = {{\n{entries}}}\n\n{_UNPACKING}"


@cache
def copy_of(backend: Kernel, source: str) -> UserCode | None:
    """None if the kernel can only be had by loading its file, as when another module declares it."""
    module = next((m for m in [*sys.modules.values()] if getattr(m, "__dict__", {}).get("__file__") == source), None)
    if module is None:
        return None
    name = next((name for name, value in vars(module).items() if value is backend.function), None)
    try:
        code = trimmed(read_source(Path(source)), name)
        ast.parse(code)
    except (OSError, SyntaxError, ValueError):  # the file was changed or removed during the run
        return None
    if len(code) > _MOST_CHARACTERS or not (name or REGISTRY in code):
        return None
    modules, left_out = neighbours(code)
    needs = [f"it imports the module {module}, which {why}." for module, why in left_out.items()]
    for path, text in {Path(source).name: code, **modules}.items():
        if "__file__" in names_in(ast.parse(text)):
            needs.append(f"{path} uses __file__, so it may need files from its folder.")
        if found := re.search(rf"(?m)^\s*((from|import) {PACKAGE}\b.*)", text):
            needs.append(f"{path} needs attn-conformance for `{found[1]}`.")
    function = name or f"{REGISTRY}[{backend.name!r}]"
    code = f"{_with_registry(code)}\n\n\n{FUNCTION} = {function}\n"
    return UserCode(code, {path: _with_registry(text) for path, text in modules.items()}, needs)


def _with_registry(code: str) -> str:
    """Defines what the stand-in for `kernel` fills, below the lines that must come first."""
    start = max((found.end() for found in _FUTURE.finditer(code)), default=0)
    return f"{code[:start]}{REGISTRY} = {{}}\n\n{code[start:]}" if REGISTRY in code else code


def _single_imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """A line for each name that the module imports, with that name."""
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"from {node.module} import" if isinstance(node, ast.ImportFrom) else "import"
            yield from ((f"{start} {ast.unparse(alias)}", alias.asname or alias.name) for alias in node.names)


def _quoted(source: str) -> str:
    """A literal that reads as the source does, wherever quotes allow."""
    quotes = next((quotes for quotes in ("'''", '"""') if quotes not in source), None)
    return f"r{quotes}\n{source}\n{quotes}" if quotes else repr(source)
