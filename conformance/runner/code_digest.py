"""A user's kernel has no version, so a digest stands in: of its file, and of the code of theirs that it uses."""

import hashlib
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from attn_conformance.backends.discovery import is_installed

# This module is imported before any kernel's file, and after torch and the suite.
_NOT_THE_USERS = {name.partition(".")[0] for name in sys.modules} | sys.stdlib_module_names
# Parsing would be exact, and would take many seconds in a checkout of an engine.
_IMPORT = re.compile(r"(?m)^[ \t]*(?:from[ \t]+(\.*)([\w.]*)[ \t]+)?import[ \t]+(\([^)]*\)|[^\n#]+)")
_COMPILED_SOURCE = re.compile(r"""["']([\w./-]+\.(?:c|cc|cpp|cu|cuh|h|hpp|hip|metal))["']""")


def digest_of(kernel_file: Path) -> str:
    """By content alone, so that a copy of the checkout on another machine has the same."""
    own = kernel_file.resolve()
    others = _with_all_they_name({own, *_loaded_files()}) - {own}
    digest = hashlib.sha256(own.read_bytes())
    for each in sorted(hashlib.sha256(path.read_bytes()).digest() for path in others):
        digest.update(each)
    return digest.hexdigest()[:8]


def _loaded_files() -> Iterator[Path]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _NOT_THE_USERS:
            continue
        # Through `__dict__`, because a lazy module may import much to answer for an attribute.
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not is_installed(file) and Path(file).is_file():
            yield Path(file).resolve()


def _with_all_they_name(files: set[Path]) -> set[Path]:
    """An import inside a function has not run yet, and a C++ or CUDA source is never a module."""
    found = set(files)
    waiting = [path for path in files if path.suffix == ".py"]
    while waiting:
        new = {path.resolve() for path in _named_in(waiting.pop()) if path.is_file()} - found
        found |= new
        waiting += new
    return found


def _named_in(file: Path) -> Iterator[Path]:
    """Most of these do not exist."""
    text = file.read_text(errors="replace")
    for name in _COMPILED_SOURCE.findall(text):
        yield from (file.parent / name, Path(name))
    for dots, origin, listed in _IMPORT.findall(text):
        for name in re.findall(r"\w[\w.]*", listed):
            parts = f"{origin}.{name}".strip(".").split(".")
            folders = file.parents[len(dots) - 1 : len(dots)] if dots else _folders_with(parts[0])
            for folder in folders:
                for depth in range(1, len(parts) + 1):
                    module = folder.joinpath(*parts[:depth])
                    yield from (Path(f"{module}.py"), module / "__init__.py")


def _folders_with(package: str) -> tuple[Path, ...]:
    """Where a module or package of the user's own would be imported from. This imports nothing."""
    if package in _NOT_THE_USERS:
        return ()
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return ()
    if spec is None:
        return ()
    places = spec.submodule_search_locations or [spec.origin or ""]
    return tuple(Path(place).parent for place in places if not is_installed(place))
