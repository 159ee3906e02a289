"""The versions that a script names: those that it was written with, and those that it finds when it runs."""

import re
import sys
from functools import cache
from importlib import metadata

import torch

from attn_conformance.backends.base import Library
from attn_conformance.repro import program
from attn_conformance.repro.program import Program

# The library that does the work behind these words, though no script imports it.
_LIBRARY_BEHIND = {"import jax": "jaxlib", "torch.compile": "triton"}


def print_them(script: Program, library: Library | None) -> None:
    shown = ['"torch"', "torch.__version__"]
    if library and library.distributions and library.module != library.name:
        # Several distributions install this module, so only their metadata says which one is there.
        script.imports.add("from importlib.metadata import distributions")
        names = [name.replace("_", "-") for name in library.distributions]
        shown.append(f'{{d.name: d.version for d in distributions() if d.name.replace("_", "-") in {names}}}')
    elif library and library.name != "torch" and not library.locate:
        package = library.module.partition(".")[0]
        script.imports.add(f"import {package}")
        shown += [f'"{package}"', f"{package}.__version__"]
    script.add(program.call("print", shown, {}))


def used_by(code: str) -> str:
    """Those of the libraries that the code uses, as they are here."""
    libraries = set(re.findall(r"(?m)^\s*(?:from|import) (\w+)", code))
    libraries |= {library for words, library in _LIBRARY_BEHIND.items() if words in code}
    libraries -= {program.PACKAGE, *sys.stdlib_module_names}
    versions = {library: _version_of(library) for library in sorted(libraries)}
    if torch.cuda.is_available():
        versions["CUDA"] = torch.version.cuda
    return ", ".join(f"{library} {version}" for library, version in versions.items() if version)


@cache
def _version_of(library: str) -> str | None:
    # Through `__dict__`, because a lazy module may import much to answer for an attribute.
    declared = getattr(sys.modules.get(library), "__dict__", {}).get("__version__")
    if isinstance(declared, str):
        return str(declared)
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
