"""`check_kernel` and `assert_kernel`."""

import ast
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from attn_conformance.backends.base import Backend
from attn_conformance.candidates import hosts, parcel
from attn_conformance.candidates.declaring import Demands, backend_of, candidates_of
from attn_conformance.candidates.result import KernelResult
from attn_conformance.cases import Case
from attn_conformance.cases.user_input import InputError
from attn_conformance.settings import Settings, seconds, split_backend

AnyPath = str | os.PathLike[str]
AnyKernel = Callable[..., Any] | Backend | AnyPath
Words = str | Iterable[str]

_PACKAGE = __name__.partition(".")[0]
_DEFAULT_PROFILE = "gate"


def check_kernel(
    kernel: AnyKernel,
    /,
    profile: str | None = None,
    *,
    fail_fast: bool = False,
    cases: Case | AnyPath | Iterable[Case | AnyPath] | None = None,
    families: Words = (),
    clauses: Words = (),
    model: AnyPath | None = None,
    expectations: AnyPath | None = None,
    strict: bool = False,
    timeout: float = Settings.timeout,
    out: AnyPath | None = None,
    verbose: bool = False,
    keywords: Words = (),
    lse: bool = False,
    **options: Any,
) -> KernelResult:
    """Judges a kernel, in processes of its own, and returns the gate's ruling. It prints nothing.

    `kernel` is a function, with or without `@kernel`, a `Backend`, or the path of a file. `options` are those of
    `@kernel`. If they state a domain, or `keywords` or `lse` is given, a kernel that declines inside it fails.
    docs/from-python.md has every argument.

    >>> def attend(q, k, v, *, scale):
    ...     return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)
    >>> result = check_kernel(attend, profile="smoke", layout="bhsd", dtypes="fp32")
    >>> result.ok, result.causes
    (True, [])
    """
    if hosts.IN_A_WORKER in os.environ:
        raise InputError(
            'check_kernel was called while a kernel was being loaded; put it under `if __name__ == "__main__":`'
        )
    demands = Demands(options=_without_generators(options), keywords=_several(keywords), lse=lse)
    demands.check()
    ids, files = _ids_and_files(cases)
    if profile is None and cases is None and model is None:
        profile = _DEFAULT_PROFILE
    pattern, packed = _source(kernel, demands)
    settings = Settings(
        backend=(pattern,) if pattern else (),
        profile=profile,
        case=ids,
        cases=files,
        model=None if model is None else os.fspath(model),
        family=_several(families),
        clause=_several(clauses),
        expectations=None if expectations is None else os.fspath(expectations),
        strict=strict,
        fail_fast=fail_fast,
        timeout=seconds("timeout", timeout),
        out="" if out is None else str(Path(out)),
    )
    order = hosts.Order(
        settings=settings,
        parcel=packed,
        called=os.fspath(kernel) if isinstance(kernel, str | os.PathLike) else "the kernel",
        verbose=verbose,
        folder=Path.cwd(),
        path=list(sys.path),
        environment=dict(os.environ),
    )
    return hosts.run(order)


def assert_kernel(kernel: AnyKernel, /, profile: str | None = None, **arguments: Any) -> KernelResult:
    """`check_kernel`, which raises an AssertionError with the result's text unless the result is ok.

    >>> def test_my_kernel():
    ...     assert_kernel(attend, layout="bhsd", dtypes=("fp16", "bf16"), head_dims=(64, 128), backward=True)
    """
    __tracebackhide__ = True
    result = check_kernel(kernel, profile, **arguments)
    if not result.ok:
        raise AssertionError(str(result))
    return result


def _source(kernel: AnyKernel, demands: Demands) -> tuple[str | None, hosts.Parcel | None]:
    """A value for `--backend`, or else a kernel file."""
    if not isinstance(kernel, str | os.PathLike):
        candidates = candidates_of(kernel)
        backends = [backend_of(each, demands) for each in candidates]  # so a mistake in the call is raised here
        return None, parcel.pack(candidates, demands, backends[0].name)

    pattern = os.fspath(kernel)
    file, names = split_backend(pattern)
    as_it_stands = not demands.options and not demands.state_a_domain
    if not file:
        if Path(pattern).exists() or os.sep in pattern:
            raise InputError(f"{pattern}: a kernel file's name ends in .py")
        if not as_it_stands:
            raise InputError(f"{pattern!r} is no .py file, and an installed backend takes no options of @kernel")
        return pattern, None
    if not Path(file).is_file():
        raise InputError(f"{file}: no such kernel file")
    if as_it_stands and _declares_kernels(Path(file)):  # so its scripts can hold it as it is
        return pattern, None
    in_file = parcel.InFile(str(Path(file).resolve()), names)
    return None, parcel.pack(in_file, demands, f"{Path(file).stem} {names}")


def _declares_kernels(file: Path) -> bool:
    """As far as its imports show. Only a worker may run it."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # the worker says so
        return False
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module == _PACKAGE]
    return any(alias.name in ("kernel", "Backend") for node in imports for alias in node.names)


def _several(words: Words) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else tuple(words)


def _without_generators(options: dict[str, Any]) -> dict[str, Any]:
    """A generator among them becomes a tuple, which can be read again and pickled."""
    return {name: tuple(value) if isinstance(value, Iterator) else value for name, value in options.items()}


def _ids_and_files(cases: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if cases is None:
        return (), ()
    ids = []
    files = []
    for each in [cases] if isinstance(cases, Case | str | os.PathLike) else cases:
        if isinstance(each, Case):
            ids.append(each.id)
        elif isinstance(each, os.PathLike) or (isinstance(each, str) and "=" not in each and Path(each).is_file()):
            files.append(os.fspath(each))
        elif isinstance(each, str):
            ids.append(each)
        else:
            raise InputError(f"cases takes ids, `Case`s and the paths of case files, not {each!r}")
    if not ids and not files:
        raise InputError("cases is empty, so there is nothing to check")
    return tuple(ids), tuple(files)
