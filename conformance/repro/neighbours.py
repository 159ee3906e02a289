"""Finds the user's own modules that a kernel file imports, without running any."""

import ast
import sys
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec, resolve_name
from pathlib import Path

from attn_conformance.repro.trimming import PACKAGE, trimmed

MOST_CHARACTERS = 50_000  # an issue on GitHub holds 65,536


class _CannotCopy(Exception):
    """Its text completes "the module, which ..."."""


def read_source(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read()


def neighbours(source: str) -> tuple[dict[str, str], dict[str, str]]:
    """The source of each by its path from the import root, and why the others cannot be copied, by their names."""
    files = dict[str, str]()
    left_out = dict[str, str]()
    for module in _imports(source, ""):
        try:
            found = dict(files)
            _gather(module, found)
            files = found
        except _CannotCopy as why:
            left_out.setdefault(module.partition(".")[0], str(why))
    # A copy of half a package would hide the whole one.
    return {path: text for path, text in files.items() if Path(Path(path).parts[0]).stem not in left_out}, left_out


def _imports(source: str, package: str) -> Iterator[str]:
    """Every name that may be a module, parents first."""
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{parent}.{alias.name}" for alias in node.names]
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _gather(module: str, files: dict[str, str]) -> None:
    if (root := _root_of(module.partition(".")[0])) is None:
        return
    stem = root.joinpath(*module.split("."))
    if any(stem.with_name(stem.name + suffix).is_file() for suffix in EXTENSION_SUFFIXES):
        raise _CannotCopy(f"needs the compiled module {module}")
    path = next(filter(Path.is_file, (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))), None)
    if path is None or (name := path.relative_to(root).as_posix()) in files:
        return
    try:
        source = files[name] = trimmed(read_source(path))
    except (OSError, SyntaxError, ValueError) as error:
        raise _CannotCopy(f"needs {name}, and that cannot be read ({type(error).__name__})") from None
    if sum(map(len, files.values())) > MOST_CHARACTERS:
        raise _CannotCopy(f"would take the copied code past {MOST_CHARACTERS:,} characters")
    for imported in _imports(source, ".".join(Path(name).parts[:-1])):
        _gather(imported, files)


def _root_of(top: str) -> Path | None:
    """The folder that a module is imported from. None for an installed one, which a reader can install too."""
    spec = None
    if top not in (PACKAGE, "torch", *sys.stdlib_module_names):
        with suppress(ImportError, ValueError):
            spec = find_spec(top)
    place = spec and next(iter(spec.submodule_search_locations or [spec.origin or ""]), None)
    return Path(place).parent if place and {"site-packages", "dist-packages"}.isdisjoint(Path(place).parts) else None
