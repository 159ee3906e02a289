"""Finds the code of the user's own that a candidate reaches, and what a fresh import of that code would miss.

A worker imports a module by name where it can, since only that repeats what importing does, such as loading an
extension. But the kernel to be judged is the one in the caller's memory. So a module goes by value where its file
cannot be imported or holds other code, and an imported one is given the values that its globals have here.
"""

import dis
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import psutil

from attn_conformance.backends import discovery

_PACKAGE = __name__.partition(".")[0]
_OF_TRITON = ("__globals__", "used_global_vals", "device_caches")
_is_installed = cache(discovery.is_installed)
_CLOCK_SLACK = 2.0  # seconds: the system gives a process's start only roughly


class Value(NamedTuple):
    """An attribute of a module, a class or a function, as it is in the caller's process."""

    owner: Any
    name: str
    value: Any


class Reachable:
    def __init__(self, root: object) -> None:
        self.functions: list[FunctionType] = []
        self.operators: list[Any] = []  # those of `torch.ops` that a variable holds
        self._modules: dict[str, ModuleType] = {}
        self._values: dict[tuple[int, str], tuple[str, Value]] = {}  # each with the name of its module
        self._seen: dict[int, object] = {}  # it holds each, so that no id is used again
        self._waiting = [root]
        while self._waiting:
            self._visit(self._waiting.pop())
        self.by_value = [module for module in self._modules.values() if not self._can_be_imported(module)]

    @property
    def live_values(self) -> list[Value]:
        """Those of the modules that a worker imports. What the kernel itself assigns is its own state, and is not."""
        sent = {module.__name__ for module in self.by_value}
        assigned = {(function.__module__, name) for function in self.functions for name in _assigned(function)}
        return [
            value
            for module, value in self._values.values()
            if module not in sent and (module, value.name) not in assigned
        ]

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind = type(value)  # and not `isinstance`, which would wake a lazy proxy
        if kind is FunctionType:
            self._visit_function(value)
        elif kind.__module__ == "torch._ops":
            self.operators.append(value)
        elif issubclass(kind, ModuleType):
            self._is_own(value.__name__)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind in (MethodType, staticmethod, classmethod):
            self._waiting += [value.__func__, getattr(value, "__self__", None)]
        elif kind is property:
            self._waiting.append(value.fget)
        elif kind is partial:
            self._waiting += [value.func, value.args, value.keywords]
        elif issubclass(kind, dict):
            self._waiting += value.values()
        elif issubclass(kind, list | tuple):
            self._waiting += value
        elif self._is_own(kind.__module__) or callable(value) or kind.__module__.startswith(("triton.", _PACKAGE)):
            self._waiting += [kind, *_attributes(value)]

    def _visit_function(self, function: FunctionType) -> None:
        self._waiting.append(vars(function).get("__wrapped__"))
        enclosed = list(_enclosed(function))
        self._waiting += enclosed
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if home is not None and vars(home) is not function.__globals__:  # as for one that `exec` made
            home = None
        if home is not None and not self._is_own(home.__name__):
            return
        self.functions.append(function)
        self._waiting += [function.__defaults__, function.__kwdefaults__]
        names = names_in(function.__code__)
        if home is not None:
            self._note_plain(home.__name__, function, ("__defaults__", "__kwdefaults__"))
            self._visit_globals(home, names, set())
        nearby: list[Any] = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
        for value in nearby + enclosed:
            self._waiting.append(value)
            if issubclass(type(value), ModuleType):
                self._visit_globals(value, names, set())

    def _visit_globals(self, module: ModuleType, names: set[str], done: set[str]) -> None:
        """Code that names a module may use any of `names` as its attributes."""
        if module.__name__ in done or not self._is_own(module.__name__):
            return
        done.add(module.__name__)
        for name in sorted(names & vars(module).keys()):
            value = vars(module)[name]
            self._waiting.append(value)
            if issubclass(type(value), ModuleType):
                self._visit_globals(value, names, done)
            elif not name.startswith("__") and type(value) is not object:  # a copy of a sentinel is not that sentinel
                self._values[id(module), name] = (module.__name__, Value(module, name, value))

    def _visit_class(self, kind: type) -> None:
        if self._is_own(kind.__module__):
            members = [name for name in vars(kind) if not name.startswith("_")]
            self._note_plain(kind.__module__, kind, members)
            self._waiting += [*kind.__bases__, *vars(kind).values()]

    def _note_plain(self, module: str, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            value = getattr(owner, name) if isinstance(owner, FunctionType) else vars(owner)[name]
            if value is not None and _is_plain(value):
                self._values[id(owner), name] = (module, Value(owner, name, value))

    def _is_own(self, name: str) -> bool:
        """Whether the module is the user's, and not an installed library. It is then noted as reached."""
        module = sys.modules.get(name)
        if module is None or not _is_the_users(module):
            return False
        self._modules[name] = module
        return True

    def _can_be_imported(self, module: ModuleType) -> bool:
        # pytest has a loader of its own, and a module that is still being imported would call us again.
        spec = module.__spec__
        if spec is None or getattr(spec, "_initializing", False) or not is_found_by_name(module):
            return False
        if not file_of(module).endswith(".py"):
            return True
        return isinstance(spec.loader, SourceFileLoader) and self._is_as_its_file(module)

    def _is_as_its_file(self, module: ModuleType) -> bool:
        path = Path(file_of(module))
        if path.stat().st_ctime < psutil.Process().create_time() - _CLOCK_SLACK:
            return True
        try:
            in_file = set(_codes_in(compile(path.read_bytes(), path, "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):
            return False
        codes = [function.__code__ for function in self.functions]
        return all(code in in_file for code in codes if code.co_filename == str(path))


def _is_the_users(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    if package in (_PACKAGE, "torch", "triton"):
        return False
    file = file_of(module)
    if file:
        return module.__name__ == "__main__" or not _is_installed(file)
    if module.__name__ == "__main__":
        return True
    # One that a program has made. A library makes such modules too, but under its own name.
    stands_alone = package == module.__name__ or package not in sys.modules
    return stands_alone and package not in sys.stdlib_module_names


def is_found_by_name(module: ModuleType) -> bool:
    """Whether a fresh process that imports the module's name gets the module's file."""
    name = module.__name__
    if name == "__main__":
        return False
    parent_name = name.rpartition(".")[0]
    folders = None
    if parent_name:
        parent = sys.modules.get(parent_name)
        folders = getattr(parent, "__path__", None)
        if parent is None or folders is None or not is_found_by_name(parent):
            return False
    for finder in sys.meta_path:
        if spec := finder.find_spec(name, folders):
            return (spec.origin if spec.has_location else "") == file_of(module)
    return False


def file_of(module: object) -> str:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


def _attributes(value: object) -> list[Any]:
    """A Triton kernel holds the whole of its module's globals, which it does not all reach."""
    attributes = getattr(value, "__dict__", {})
    return [each for name, each in attributes.items() if name not in _OF_TRITON]


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) is tuple or type(value) is list:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str) or type(value).__name__ == "dtype"


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def names_in(code: CodeType) -> set[str]:
    """Of globals, attributes and imports alike."""
    return {name for each in _codes_in(code) for name in each.co_names}


def _assigned(function: FunctionType) -> Iterator[str]:
    for code in _codes_in(function.__code__):
        yield from (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL")
