"""Where backends come from: the built-in modules, users' files, and entry points."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
from collections import Counter
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import Any

from attn_conformance.backends import function
from attn_conformance.backends.base import Backend
from attn_conformance.cases.user_input import InputError

ENTRY_POINT_GROUP = "attn_conformance.backends"
# Not asked during an import, since sysconfig's first call makes one of its own.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MODULES = (
    "pytorch", "flex", "flash2", "flash3", "flash4", "flashinfer", "xformers", "ort", "jax", "cudnn", "vllm_triton",
    "vllm_cuda", "sglang", "sage", "ggml", "openvino", "mlx", "ring",
)  # fmt: skip
# The modules whose rows come from an engine's registry, each with how their names start. Only a worker can list them.
REGISTRIES = {f"{__package__}.adapters.served.{engine}_rows": f"{engine}-backend-" for engine in ("vllm", "sglang")}
BUILT_IN = (*(f"{__package__}.adapters.{name}" for name in _MODULES), *REGISTRIES)


def entry_points() -> list[str]:
    return sorted({point.module for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)})


def built_in(source: str) -> list[Backend]:
    """Importing a built-in module does not import its library, so this is safe outside a worker."""
    module = importlib.import_module(source)
    if source in REGISTRIES:
        return list(module.CHOICES)
    return [made for made in function.declared if made.about.library and _module_of(made.function) == source]


def may_register(source: str, glob: str) -> bool:
    """Whether a row that only `load` finds could match."""
    prefix = REGISTRIES.get(source)
    start, *after_a_wildcard = re.split(r"[*?\[]", glob)
    return prefix is not None and (start.startswith(prefix) or (bool(after_a_wildcard) and prefix.startswith(start)))


def _registered(source: str) -> list[Backend]:
    """None if the engine does not import. The row of its own choice is then absent, and says why."""
    module = importlib.import_module(source)
    for name, value in module.CHOICES[0].about.library.environment:
        os.environ.setdefault(name, value)
    try:
        return list(module.registered())
    except Exception:
        return []


def _module_of(adapter: Any) -> str:
    return getattr(adapter, "func", adapter).__module__  # that of a partial's function


def load(source: str) -> list[Backend]:
    """The backends that a module or a `.py` file defines. This runs its code, so call it in a worker."""
    if source in REGISTRIES:
        return built_in(source) + _registered(source)
    if source in BUILT_IN:
        return built_in(source)
    _, found = run_source(source)
    if not found:
        raise InputError(
            "it defines no kernel; decorate a function with @attn_conformance.kernel, or give a Backend subclass a name"
        )
    for backend in found:
        _check(backend)
    for name, count in Counter(backend.name for backend in found).items():
        if count > 1:
            raise InputError(f"it defines {count} kernels named {name!r}; give each its own name=")
    return found


def run_source(source: str) -> tuple[ModuleType, list[Backend]]:
    """The module, and any backends that it defines, unchecked."""
    already = len(function.declared)
    module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    # A file may import a built-in adapter to wrap it; those stay the suite's.
    found: list[Backend] = [made for made in function.declared[already:] if not made.about.library]
    for value in vars(module).values():
        if isinstance(value, Backend) and value not in found:
            found.append(value)
    instantiated = {type(backend) for backend in found}
    found += [subclass() for subclass in _named_subclasses(module) if subclass not in instantiated]
    return module, found


def _named_subclasses(module: ModuleType) -> list[type[Backend]]:
    """Those that the module itself defines. One without a name is only a base for others."""
    own = [value for value in vars(module).values() if inspect.isclass(value) and value.__module__ == module.__name__]
    return [each for each in own if issubclass(each, Backend) and hasattr(each, "name")]


def _check(backend: Backend) -> None:
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or name.endswith(".py"):
        raise InputError(f"a kernel's name must be one line of text that does not end in .py, not {name!r}")
    backend.check_options()
    try:
        backend.capabilities.check()
    except InputError as error:
        raise InputError(f"kernel {name!r}: {error}") from None


def shadowed() -> list[str]:
    """Warnings about packages that the current folder holds, and that were imported from somewhere else."""
    here = Path.cwd().resolve()
    warnings = []
    for folder in (here, here / "src", here / "python"):
        for source in sorted(folder.glob("*/__init__.py")):
            name = source.parent.name
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and Path(file).resolve() != source.resolve() and name not in sys.stdlib_module_names:
                warnings.append(f"{name} is imported from {Path(file).parent}, not from the checkout in {folder}")
    return warnings


class _FreshLoader(machinery.SourceFileLoader):
    """Python trusts its bytecode cache after an edit that keeps a file's size and second. This does not."""

    def get_data(self, path: str) -> bytes:
        if path.endswith(".pyc") and Path(path).stat().st_mtime_ns <= Path(self.path).stat().st_mtime_ns:
            raise FileNotFoundError(path)
        return super().get_data(path)


def distrust_bytecode() -> None:
    """From here on, a module that was edited after it was last compiled is compiled again. For a worker."""
    finder_of = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_FreshLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def for_the_users_folders(folder: str) -> Any:
        if is_installed(folder):  # an image may give all of its files one time
            raise ImportError(folder)
        return finder_of(folder)

    sys.path_hooks.insert(0, for_the_users_folders)
    sys.path_importer_cache.clear()


def is_installed(place: str) -> bool:
    """Whether a file or folder belongs to an installed library, or to Python's own."""
    path = Path(place)
    in_standard_library = path.is_relative_to(_STANDARD_LIBRARY)
    return in_standard_library or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _import_file(path: Path) -> ModuleType:
    # As under `python -m`, the kernel's own repository is importable; so are the file's neighbours.
    sys.path[:0] = [str(path.parent), str(Path.cwd())]
    spec = importlib.util.spec_from_file_location(f"attn_kernel_{path.stem}", path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    # Not through the loader, whose bytecode cache misses an edit that keeps the file's size and second.
    try:
        code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise InputError(f"SyntaxError: {error}") from None
    exec(code, vars(module))
    return module
