"""Pickles a candidate as it is in the caller's memory, for a worker to load."""

import hashlib
import importlib
import inspect
import io
import linecache
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from attn_conformance.candidates.operators import Operators, name_of, operator_named
from attn_conformance.candidates.reach import Reachable, is_found_by_name, names_in
from attn_conformance.cases.case import DTYPES
from attn_conformance.cases.user_input import InputError

MOST_BYTES = 2**29
_MOST_BYTES_OF_A_GLOBAL = 2**24  # a larger one, such as a workspace, is left as importing its module makes it
# The arguments of `triton.jit`, by the attribute of a kernel that keeps each.
_JIT_OPTIONS = {
    "do_not_specialize": "do_not_specialize",
    "do_not_specialize_on_alignment": "do_not_specialize_on_alignment",
    "debug": "debug",
    "noinline": "noinline",
    "launch_metadata": "launch_metadata",
    "_repr": "repr",
}
_registering = threading.Lock()


def dumps(value: object) -> bytes:
    """Two pickles, one after the other: what must be set up first, and then the value."""
    reach = Reachable(value)
    with _sent_by_value(reach.by_value):
        live = [each for each in reach.live_values if _is_worth_sending(each.value)]
        try:
            pickled = _pickled((value, live))
        except Exception as error:
            raise InputError(_cannot_be_sent(reach, error)) from None
    if len(pickled) > MOST_BYTES:
        raise InputError(
            f"the kernel and the data that it refers to take {len(pickled) >> 20:,} MiB, and the limit is"
            f" {MOST_BYTES >> 20} MiB; have it make or load large tensors when it is first called"
        )
    return pickle.dumps((sys.path, _sources(reach.functions), Operators.of(reach))) + pickled


def loads(data: bytes) -> Any:
    stream = io.BytesIO(data)
    path, sources, operators = pickle.load(stream)
    sys.path[:0] = path
    for file, lines in sources.items():
        _keep_source(file, lines)
    operators.register()
    value, live = _Unpickler(stream).load()
    for each in live:
        setattr(each.owner, each.name, each.value)
    return value


@contextmanager
def _sent_by_value(modules: Iterable[ModuleType]) -> Iterator[None]:
    """cloudpickle keeps one such list for the whole process, so it is left as it was."""
    with _registering:
        already = cloudpickle.list_registry_pickle_by_value()
        added = [module for module in modules if module.__name__ not in already]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Kernels that Triton or torch has wrapped hold locks and compiled code, so they are found or wrapped again."""

    def persistent_id(self, value: object) -> str | None:
        """A backend has stated no dtypes if they are this very tuple, and not a copy of it."""
        return "DTYPES" if value is DTYPES else None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if _is_a_special_module(value):
            return importlib.import_module, (value.__name__,)
        if kind.__module__ == "torch._ops" and kind.__name__ in ("_OpNamespace", "OpOverloadPacket", "OpOverload"):
            return operator_named, (name_of(value),)
        inner = _wrapped_function(value)
        if inner is None:
            return super().reducer_override(value)
        if place := _where_to_import(value, inner):
            return getattr, place
        attributes = vars(value)
        if "_torchdynamo_orig_callable" in attributes:
            return _compiled, (inner, _compile_options(value))
        if kind.__name__ in ("JITFunction", "GluonJITFunction", "InterpretedFunction"):
            options = {name: attributes[key] for key, name in _JIT_OPTIONS.items() if attributes.get(key)}
            source = attributes.get("raw_src")  # as it was when the kernel was defined
            return _triton_kernel, (kind, inner, source, attributes.get("kwargs", options))
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> object:
        return DTYPES


def _is_a_special_module(value: Any) -> bool:
    """Such as `torch.ops` and `torch.backends.cudnn`, which cloudpickle does not take for modules."""
    kind = type(value)
    return kind is not ModuleType and issubclass(kind, ModuleType) and sys.modules.get(value.__name__) is value


def _wrapped_function(value: Any) -> FunctionType | None:
    """Of a Triton kernel, a custom operator, or what `torch.compile` gave."""
    if type(value) is FunctionType:
        inner = vars(value).get("_torchdynamo_orig_callable")
        # A decorator on top copies the attribute, and must not be lost.
        return inner if vars(value).get("_torchdynamo_wrapper_id", id(value)) == id(value) else None
    if type(value).__module__.startswith(("triton.", "torch._library.")):
        attributes = getattr(value, "__dict__", {})
        inner = attributes.get("base_fn") or attributes.get("fn") or attributes.get("_init_fn")
        return inner if isinstance(inner, FunctionType) else None
    return None


def _where_to_import(value: Any, inner: FunctionType) -> tuple[ModuleType, str] | None:
    module = sys.modules.get(inner.__module__)
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return None
    for name, each in vars(module).items():
        if each is value and is_found_by_name(module):
            return module, name
    return None


def _compile_options(compiled: FunctionType) -> dict[str, Any]:
    """The arguments that `torch.compile` was given. Only torch's internals have them, so other forms are refused."""
    context = inspect.getclosurevars(compiled).nonlocals["self"]
    compiler = context.callback
    while type(compiler).__name__ not in ("_TorchCompileInductorWrapper", "_TorchCompileWrapper"):
        inner = getattr(compiler, "_torchdynamo_orig_backend", getattr(compiler, "_torchdynamo_orig_callable", None))
        if inner is None:
            raise TypeError("cannot tell how torch.compile was called")
        compiler = inner
    options = {"dynamic": compiler.dynamic, "fullgraph": getattr(context, "fullgraph", False)}
    if compiler.compiler_name == "inductor":
        return options | {"options": compiler.config}
    return options | {"backend": compiler.compiler_fn, **compiler.kwargs}


def _compiled(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return torch.compile(function, **options)


def _triton_kernel(kind: Any, function: FunctionType, source: list[str] | None, options: dict[str, Any]) -> Any:
    """Triton compiles a function's text, which it reads back from the function's file."""
    if source:
        code = function.__code__
        digest = hashlib.sha256("".join(source).encode()).hexdigest()[:8]
        file = f"{code.co_filename}@{code.co_firstlineno}-{digest}"
        _keep_source(file, ["\n"] * (code.co_firstlineno - 1) + source)
        function.__code__ = code.replace(co_filename=file)
    return kind(function, **options)


def _sources(functions: Iterable[FunctionType]) -> dict[str, list[str]]:
    """The text that only this process has, such as that of a notebook's cells. linecache keeps it without a time."""
    files = {function.__code__.co_filename for function in functions}
    entries: dict[str, Any] = {file: linecache.cache.get(file, ()) for file in files}
    return {file: entry[2] for file, entry in entries.items() if len(entry) == 4 and entry[1] is None}


def _keep_source(file: str, lines: list[str]) -> None:
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


def _pickled(value: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


def _is_worth_sending(value: object) -> bool:
    if isinstance(value, torch.Tensor) and value.nbytes > _MOST_BYTES_OF_A_GLOBAL:  # without copying it off the GPU
        return False
    try:
        return len(_pickled(value)) <= _MOST_BYTES_OF_A_GLOBAL
    except Exception:
        return False


def _why_not_pickled(value: object) -> Exception | None:
    try:
        _pickled(value)
    except Exception as error:
        return error
    return None


def _cannot_be_sent(reach: Reachable, error: Exception) -> str:
    """Names the variable at fault. A function that uses it is at fault too, so data comes first."""
    faults = []
    for function in reach.functions:
        if _why_not_pickled(function) is None:
            continue
        for name, value in _variables(function).items():
            if _why_not_pickled(value):
                faults.append((isinstance(value, FunctionType | type), function.__name__, name, type(value).__name__))
    culprit = ""
    if faults:
        _, user, name, kind = min(faults)
        culprit = f"{user} uses `{name}`, a {kind}: "
    return (
        f"the kernel cannot be sent to a worker process: {culprit}{type(error).__name__}: {error}. Make that object"
        " inside the function, or define the kernel in a module that can be imported, or give its file's path"
    )


def _variables(function: FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    variables = {name: scope[name] for name in names_in(function.__code__) if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            variables[name] = cell.cell_contents
    return variables
