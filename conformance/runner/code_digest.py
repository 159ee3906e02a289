"""A user's kernel has no version, so a digest stands in: of its file, and of the modules of theirs that it uses."""

import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# This module is imported before any kernel's file, and after torch and the suite.
_NOT_THE_USERS = {name.partition(".")[0] for name in sys.modules} | sys.stdlib_module_names
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_IMPORT = re.compile(r"(?m)^\s*(?:from\s+(\w+)|import\s+([\w., ]+))")


def digest_of(kernel_file: Path) -> str:
    """By content alone, so that a copy of the checkout on another machine has the same."""
    own = kernel_file.resolve()
    others = {*_loaded_files(), *_named_beside(own)} - {own}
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
        if isinstance(file, str) and not _INSTALLED.search(file) and Path(file).is_file():
            yield Path(file).resolve()


def _named_beside(kernel_file: Path) -> set[Path]:
    """The files beside it that it imports, directly or not. An import inside a function has not run yet."""
    found = {kernel_file}
    waiting = [kernel_file]
    while waiting:
        statements = _IMPORT.findall(waiting.pop().read_text(errors="replace"))
        names = {name for statement in statements for name in re.findall(r"\w+", " ".join(statement))}
        new = {path for name in names if (path := kernel_file.with_name(f"{name}.py")).is_file()} - found
        found |= new
        waiting += new
    return found
