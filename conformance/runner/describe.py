"""Finds out, in the worker, whether a backend can run here and exactly which code it would run."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import torch

from attn_conformance.backends import discovery
from attn_conformance.backends.base import Backend, Library
from attn_conformance.backends.call import device_of
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Capabilities
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BackendInfo


@dataclass(frozen=True)
class Description:
    info: BackendInfo
    source: str  # the module or file that defines the backend
    capabilities: Capabilities = field(default_factory=Capabilities)
    layout: str = "bshd"
    lse_base: str = "e"
    compiles: bool = False
    is_function: bool = False  # made by @kernel
    compiles_each_shape: bool = False


def claims_of(backend: Backend) -> tuple[Clause, ...]:
    claimed = {Clause.DETERMINISTIC: backend.deterministic, Clause.BATCH_INVARIANT: backend.batch_invariant}
    return tuple(filter(claimed.get, claimed))


def describe(backend: Backend, source: str) -> Description:
    about = backend.about
    info = BackendInfo(
        backend.name,
        about.library.name if about.library else Path(source).name,
        entry_point=about.entry_point,
        private=about.private,
        precision=backend.precision,
        claims=claims_of(backend),
        layout=backend.layout,
    )
    try:
        device = device_of(backend)
        found = _library(about.library) if about.library else _user_code(source)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("needs a CUDA GPU, and torch finds none")
        gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        has_lse = about.library is None or bool(about.lse_layout)
        info = replace(
            info,
            **found,  # type: ignore[arg-type]
            device=gpu.name if gpu else device.type,
            arch=f"sm{gpu.major}{gpu.minor}" if gpu else device.type,
            underneath=about.underneath() if callable(about.underneath) else about.underneath,
            lse_base=backend.lse_base if has_lse else None,
            lse_layout=about.lse_layout,
            lse_dtype=about.lse_dtype if about.lse_layout else "",
        )
        if about.caveat:
            info = replace(info, warnings=(*info.warnings, about.caveat))
    except Exception as error:
        info = replace(info, absent=str(error))
    compiles = getattr(backend, "compiles", type(backend).variant is not Backend.variant)
    return Description(
        info,
        source,
        backend.capabilities,
        backend.layout,
        backend.lse_base,
        bool(compiles),
        isinstance(backend, Kernel),
        bool(about.library and about.library.compiles_each_shape),
    )


def _user_code(source: str) -> dict[str, object]:
    """A user's kernel has no version, so a digest of its file stands in."""
    path = Path(source if source.endswith(".py") else sys.modules[source].__file__ or "")
    version = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
    return _checkout(path) | {"version": version, "warnings": tuple(discovery.shadowed())}


def _library(library: Library) -> dict[str, object]:
    found = _inspect(library)
    if isinstance(found, str):
        raise RuntimeError(found)
    return found


@cache
def _inspect(library: Library) -> dict[str, object] | str:
    for name, value in library.environment:
        os.environ.setdefault(name, value)
    try:
        module = importlib.import_module(library.module)
        if library.check:
            library.check()
    except Exception as error:
        if other_release := _other_release(library):
            return f"{other_release}: {type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and f"{library.module}.".startswith(f"{error.name}."):
            in_part = library.module.startswith(f"{library.name}.") and error.name != library.name
            missing = library.module if in_part else library.name
            return f"{missing} is not installed ({library.install})"
        return f"{library.name} is installed but does not work: {type(error).__name__}: {error}"
    path = Path(module.__file__ or "").resolve()
    versions = [*filter(None, map(_distribution_version, library.distributions))]
    version = getattr(importlib.import_module(library.module.partition(".")[0]), "__version__", None)
    found = _checkout(path) | {"version": versions[0] if versions else version and str(version)}
    if root := _git(path, "--show-toplevel"):
        found["warnings"] = tuple(
            f"{name} is loaded prebuilt from {origin}, not built from the checkout at {root}"
            for name in library.prebuilt
            if (origin := _origin(name)) and not origin.is_relative_to(root)
        )
    elif (Path.cwd() / library.module.partition(".")[0] / "__init__.py").exists():
        found["warnings"] = (f"{library.module} is imported from {path.parent}, not from the checkout in this folder",)
    if other_release := _other_release(library):
        found["warnings"] = (*found.get("warnings", ()), other_release)  # type: ignore[misc]
    return found


def _other_release(library: Library) -> str | None:
    version = next(filter(None, map(_distribution_version, library.distributions)), None)
    if not version or not library.written_for or ".".join(version.split(".")[:2]) in library.written_for:
        return None
    return f"{library.name} {version} is installed, and this adapter is written for {' and '.join(library.written_for)}"


def _distribution_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _origin(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _checkout(path: Path) -> dict[str, object]:
    """A pull request has its base's version string, so the path and commit are what tell them apart."""
    return {"path": str(path), "commit": _git(path, "HEAD")} if path.is_file() else {}


def _git(file: Path, what: str) -> str | None:
    if {"site-packages", "dist-packages"} & set(file.parts):  # a virtual environment inside some other checkout
        return None
    try:
        found = subprocess.run(["git", "-C", file.parent, "rev-parse", what], capture_output=True, text=True)
    except OSError:
        return None
    return found.stdout.strip() if found.returncode == 0 else None
