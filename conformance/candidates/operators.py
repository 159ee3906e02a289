"""Sets up in a worker the custom operators that a candidate calls.

`torch.ops.mine.attend` names an operator without the module that registers it, so pickling does not bring that along.
"""

import importlib
import sys
from dataclasses import dataclass
from functools import reduce
from types import ModuleType
from typing import Any

import torch

from attn_conformance.candidates.reach import Reachable, file_of, is_found_by_name, names_in
from attn_conformance.cases.user_input import InputError


@dataclass(frozen=True, kw_only=True)
class Operators:
    names: list[str]  # as "mine.attend"
    modules: list[str]  # those imported beside the candidate, one of which should register them
    libraries: list[str]  # from `torch.ops.load_library`

    @classmethod
    def of(cls, reach: Reachable) -> "Operators":
        words = {name for function in reach.functions for name in names_in(function.__code__)}
        names = _named_by(words | _words_of(reach.operators)) if "ops" in words or reach.operators else []
        if not names:
            return cls(names=[], modules=[], libraries=[])
        return cls(names=names, modules=_modules_near(reach, words), libraries=sorted(torch.ops.loaded_libraries))

    def register(self) -> None:
        for module in self.modules:
            importlib.import_module(module)
        for library in self.libraries:
            torch.ops.load_library(library)
        for name in self.names:
            try:
                operator_named(name)
            except AttributeError:
                raise InputError(
                    f"it calls torch.ops.{name}, which no module that it imports registers; register the operator in"
                    " a module, and import that where the kernel is defined"
                ) from None


def name_of(operator: Any) -> str:
    """Of an operator, one of its overloads, or a namespace: what follows `torch.ops.`."""
    return operator.__name__.removeprefix("torch.ops.") if isinstance(operator, ModuleType) else str(operator)


def operator_named(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)


def _words_of(operators: list[Any]) -> set[str]:
    return {word for operator in operators for word in name_of(operator).split(".")}


def _named_by(words: set[str]) -> list[str]:
    names = set()
    for registered in torch._C._dispatch_get_all_op_names():
        namespace, _, overload = registered.partition("::")
        name = overload.partition(".")[0]
        if namespace != "aten" and namespace in words and name in words:
            names.add(f"{namespace}.{name}")
    return sorted(names)


def _modules_near(reach: Reachable, words: set[str]) -> list[str]:
    """What the candidate's modules have imported, or imported from, and the extensions in those packages."""
    names = words & sys.modules.keys()
    for function in reach.functions:
        for value in list(function.__globals__.values()):
            if type(value) is ModuleType:
                names.add(value.__name__)
            elif callable(value):
                names.add(getattr(getattr(value, "_init_fn", value), "__module__", ""))
        names.add(function.__module__)
    packages = {str(name).partition(".")[0] for name in names} - {"torch", "numpy"}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages and file_of(module).endswith(".so"):
            names.add(name)
    names -= {module.__name__ for module in reach.by_value}
    return sorted(name for name in names if name in sys.modules and is_found_by_name(sys.modules[name]))
