"""How a script runs its copy of a kernel's file where this package is not installed. Scripts copy these functions."""

import atexit
import pathlib
import shutil
import sys
import tempfile
import types
from typing import Any


def write_kernel_file(name: str, source: str, encoding: str) -> str:
    """Gives the path. Compilers such as Triton read a kernel's source back from its file."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = pathlib.Path(folder, name)
    path.write_text(source, encoding=encoding)
    return str(path)


def declared_functions(path: str) -> dict[str, Any]:
    """Runs a kernel's file, with a stand-in for `@kernel` that only notes each function under its name."""
    functions = {}

    def kernel(function: Any = None, /, *, name: str = "", **options: Any) -> Any:
        def declare(function: Any) -> Any:
            functions[name or function.__name__] = function
            return function

        return declare if function is None else declare(function)

    stand_in = types.ModuleType("attn_conformance")
    vars(stand_in).update(kernel=kernel, Unsupported=type("Unsupported", (Exception,), {}))
    imported = sys.modules.get(stand_in.__name__, stand_in)
    sys.modules[stand_in.__name__] = stand_in

    module = types.ModuleType("kernel_file")
    module.__file__ = path
    sys.modules[module.__name__] = module
    try:
        exec(compile(pathlib.Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.modules[stand_in.__name__] = imported
    return functions
