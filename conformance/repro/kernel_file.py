"""A user's kernel file, to be embedded in a script as it is, and what the script then still needs."""

import ast
import sys
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from attn_conformance.backends.discovery import is_installed

_PACKAGE = __name__.partition(".")[0]
_STOOD_IN_FOR = {"kernel", "Unsupported"}  # by `stand_ins.declared_functions`
_MOST_CHARACTERS = 200_000


@dataclass(frozen=True, kw_only=True)
class KernelFile:
    name: str
    source: str
    encoding: str
    suite_names: list[str]  # what it takes from this package, and no stand-in gives
    modules_left_out: list[str]  # the user's own, which a reader cannot install
    knows_its_path: bool

    @property
    def needs(self) -> Iterator[str]:
        """A sentence for each thing that the script does not hold."""
        for module in self.modules_left_out:
            yield f"{self.name} imports the module {module}, which is left out; put it beside the script."
        if self.suite_names:
            yield f"{self.name} needs attn-conformance to be installed, for {', '.join(self.suite_names)}."
        if self.knows_its_path:
            yield f"{self.name} uses __file__, so it may need files from its folder."

    @property
    def literal(self) -> str:
        """An expression for the source. It reads as the source does, wherever quotes allow."""
        is_plain = self.source.replace("\n", "").replace("\t", "").isprintable()
        for quotes in ("'''", '"""'):
            if is_plain and quotes not in self.source:
                # The line breaks keep a quote or backslash at either end away from our own quotes.
                return f"r{quotes}\n{self.source}\n{quotes}[1:-1]"
        lines = [f"    {line!r}" for line in self.source.splitlines(keepends=True)]
        return "\n".join(["(", *lines, ")"])


@cache
def read_kernel_file(path: str) -> KernelFile | None:
    """None if the kernel can only be loaded through the suite: it has no file, or one too large to embed."""
    if not path.endswith(".py"):  # the module of an entry point
        return None
    try:
        with tokenize.open(path) as file:
            source = file.read()
        tree = ast.parse(source)
    except (OSError, SyntaxError, ValueError):  # the file was changed or removed during the run
        return None
    if len(source) > _MOST_CHARACTERS:
        return None
    packages = {name.partition(".")[0] for name in _imported_names(tree)}
    return KernelFile(
        name=Path(path).name,
        source=source,
        encoding=file.encoding,
        suite_names=sorted(_suite_names(tree) - _STOOD_IN_FOR),
        modules_left_out=sorted(filter(_is_the_users_own, packages)),
        knows_its_path=any(isinstance(node, ast.Name) and node.id == "__file__" for node in ast.walk(tree)),
    )


def _imported_names(tree: ast.Module) -> Iterator[str]:
    """Each in full, so `from a import b` gives `a.b`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _suite_names(tree: ast.Module) -> set[str]:
    """What the file imports from this package, or takes from it as an attribute."""
    prefix = f"{_PACKAGE}."
    names = {name.removeprefix(prefix) for name in _imported_names(tree) if name.startswith(prefix)}
    aliases = [node for node in ast.walk(tree) if isinstance(node, ast.alias) and node.name == _PACKAGE]
    spellings = {alias.asname or _PACKAGE for alias in aliases}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in spellings:
            names.add(node.attr)
    return names


def _is_the_users_own(package: str) -> bool:
    """Whether it is imported from outside the installed libraries."""
    if package in (_PACKAGE, "torch") or package in sys.stdlib_module_names:
        return False
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return False
    if spec is None:
        return False
    places = spec.submodule_search_locations or [spec.origin or ""]
    return not all(map(is_installed, places))
