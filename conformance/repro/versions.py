"""The versions of the libraries that a script uses, as they are where it is written."""

import re
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import torch

# What does the work behind these words, though no script imports it.
_BEHIND = {"import jax": "jaxlib", "torch.compile": "triton"}


def versions_in(script: str) -> dict[str, str]:
    imported = re.findall(r"(?m)^\s*(?:from|import) (\w+)", script)
    names = {*imported, *(name for words, name in _BEHIND.items() if words in script)} - sys.stdlib_module_names
    found = {name: _version(name) for name in sorted(names - {__name__.partition(".")[0]})}
    found["CUDA"] = torch.version.cuda if torch.cuda.is_available() else None
    return {name: number for name, number in found.items() if number}


@cache
def _version(name: str) -> str | None:
    if isinstance(number := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"), str):
        return str(number)
    with suppress(PackageNotFoundError):
        return version(name)
    return None
