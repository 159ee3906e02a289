"""Finds out, in the worker, whether a backend can run here and exactly which code it would run."""

import importlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from packaging.version import Version

from attn_conformance.backends import discovery, hardware, needs
from attn_conformance.backends.base import Backend, Library
from attn_conformance.backends.call import device_of
from attn_conformance.backends.underneath import release_of
from attn_conformance.cases import Capabilities
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BackendInfo
from attn_conformance.runner.code_digest import digest_of


@dataclass(frozen=True)
class Description:
    info: BackendInfo
    source: str  # the module or file that defines the backend
    capabilities: Capabilities = field(default_factory=Capabilities)
    layout: str = "bshd"
    lse_base: str = "e"
    compiles: bool = False
    compiles_each_shape: bool = False
    ranks: int | None = None
    split: str | None = None
    learnt: Capabilities | None = None  # its domain, less what it was found to decline, once a run has been fitted


def claims_of(backend: Backend) -> tuple[Clause, ...]:
    """The properties that the backend promises."""
    claimable = [clause for clause in Clause if clause.declared.claimed_by]
    return tuple(clause for clause in claimable if getattr(backend, clause.declared.claimed_by))


def describe(backend: Backend, source: str) -> Description:
    about = backend.about
    info = BackendInfo(
        name=backend.name,
        library=about.library.name if about.library else Path(source).name,
        entry_point=about.entry_point,
        private=about.private,
        precision=backend.precision,
        claims=claims_of(backend),
        layout=backend.layout,
    )
    try:
        info = _as_found_here(info, backend, source)
    except Exception as error:
        info = replace(info, absent=str(error))
    return Description(
        info=info,
        source=source,
        capabilities=backend.capabilities,
        layout=backend.layout,
        lse_base=backend.lse_base,
        compiles=backend.compiles,
        ranks=backend.ranks,
        split=backend.split,
        compiles_each_shape=bool(about.library and about.library.compiles_each_shape),
    )


def _as_found_here(info: BackendInfo, backend: Backend, source: str) -> BackendInfo:
    """Adds the version and the device. Raises, with the reason, if the backend cannot run here."""
    about = backend.about
    device = device_of(backend)
    code = _library(about.library) if about.library else _user_code(source)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("needs a CUDA GPU, and torch finds none")
    if device.type == "cuda" and torch.cuda.device_count() < (backend.ranks or 1):
        raise RuntimeError(
            f"needs a GPU for each of {backend.ranks} ranks, and torch finds {torch.cuda.device_count()}"
        )
    gpu = hardware.gpu(device)
    if unmet := needs.why_absent(backend, gpu):
        raise RuntimeError(unmet)
    # Whether a user's kernel returns an LSE shows only when it is called.
    may_have_lse = about.library is None or bool(about.lse_layout)
    underneath = about.underneath() if callable(about.underneath) else about.underneath
    warnings = code.warnings
    if about.caveat:
        warnings += (about.caveat,)
    return replace(
        info,
        version=code.version,
        path=code.path,
        commit=code.commit,
        warnings=warnings,
        device=gpu.name if gpu else device.type,
        arch=gpu.arch if gpu else device.type,
        underneath=underneath,
        underneath_release=release_of(underneath, info.library),
        lse_base=backend.lse_base if may_have_lse else None,
        lse_layout=about.lse_layout,
        lse_dtype=about.lse_dtype if about.lse_layout else "",
    )


class _Code(NamedTuple):
    """Which code would run. A pull request has its base's version string, so the path and commit tell them apart."""

    version: str | None
    path: str | None
    commit: str | None
    warnings: tuple[str, ...]

    @classmethod
    def at(cls, path: Path, version: str | None, warnings: Iterable[str]) -> "_Code":
        if not path.is_file():
            return cls(version, None, None, tuple(warnings))
        return cls(version, str(path), _git(path, "HEAD"), tuple(warnings))


def _user_code(source: str) -> _Code:
    path = Path(source if source.endswith(".py") else sys.modules[source].__file__ or "")
    return _Code.at(path, digest_of(path), discovery.shadowed())


def _library(library: Library) -> _Code:
    found = _inspect(library)
    if isinstance(found, str):
        raise RuntimeError(found)
    return found


@cache
def _inspect(library: Library) -> _Code | str:
    """Gives the reason in place of raising it, so that an import that fails slowly is tried only once."""
    installed = _installed_version(library)
    if installed and library.oldest and Version(installed).release < Version(library.oldest).release:
        return f"{_other_release(library)}; it needs {library.oldest} or later"
    for name, value in library.environment:
        os.environ.setdefault(name, value)
    try:
        if library.locate:
            return _Code.at(*library.locate(), warnings=())
        module = importlib.import_module(library.module)
        if library.check:
            library.check()
    except Exception as error:
        return _why_absent(library, error)
    path = Path(module.__file__ or "").resolve()
    version = _installed_version(library)
    if version is None:
        package = importlib.import_module(library.module.partition(".")[0])
        own = getattr(package, "__version__", None)
        version = str(own) if own else None
    return _Code.at(path, version, _warnings(library, path))


def _why_absent(library: Library, error: Exception) -> str:
    if isinstance(error, hardware.Absent):
        return str(error)
    cause = f"{type(error).__name__}: {error}"
    if other_release := _other_release(library):
        return f"{other_release}: {cause}"
    # The module that is missing may be the library's own, or only one that it imports.
    if isinstance(error, ModuleNotFoundError) and f"{library.module}.".startswith(f"{error.name}."):
        in_part = library.module.startswith(f"{library.name}.") and error.name != library.name
        missing = library.module if in_part else library.name
        return f"{missing} is not installed ({library.install})"
    return f"{library.name} is installed but does not work: {cause}"


def _warnings(library: Library, path: Path) -> Iterator[str]:
    """Signs that the code which runs is not the code that the user means to test."""
    package = library.module.partition(".")[0]
    if root := _git(path, "--show-toplevel"):
        for name in library.prebuilt:
            origin = _origin(name)
            if origin and not origin.is_relative_to(root):
                yield f"{name} is loaded prebuilt from {origin}, not built from the checkout at {root}"
    elif (Path.cwd() / package / "__init__.py").exists():
        yield f"{library.module} is imported from {path.parent}, not from the checkout in this folder"
    if other_release := _other_release(library):
        yield other_release


def _other_release(library: Library) -> str | None:
    version = _installed_version(library)
    if not version or not library.written_for:
        return None
    release = ".".join(version.split(".")[:2])
    if release in library.written_for:
        return None
    return f"{library.name} {version} is installed, and this adapter is written for {' and '.join(library.written_for)}"


def _installed_version(library: Library) -> str | None:
    for name in library.distributions:
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


def _origin(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _is_of_a_checkout(file: Path) -> bool:
    """An installed copy is not, even if its environment, or the `--target` of pip, lies inside one."""
    for folder in file.parents:
        if (folder / ".git").exists():
            return True
        if any(folder.glob("*.dist-info")):
            return False
    return False


def _git(file: Path, what: str) -> str | None:
    if not _is_of_a_checkout(file):
        return None
    try:
        found = subprocess.run(["git", "-C", file.parent, "rev-parse", what], capture_output=True, text=True)
    except OSError:
        return None
    return found.stdout.strip() if found.returncode == 0 else None
