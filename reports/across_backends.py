"""Which faults of several backends and versions are one, for the terminal and the page alike."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

from attn_conformance.reports.causes import VAGUE, Cause
from attn_conformance.reports.joining import faults_of
from attn_conformance.reports.records import BackendInfo, Verdict

T = TypeVar("T")


class Distinct(NamedTuple):
    cause: Cause
    elsewhere: list[Cause]  # the same fault in other backends


def same_faults(seen: Iterable[tuple[BackendInfo, Cause, T]]) -> list[list[T]]:
    """One known deviation is one fault. Any other joins its backend's versions, and the same look in its library."""
    by_backend: dict[Hashable, list[tuple[BackendInfo, Cause, T]]] = defaultdict(list)
    for backend, cause, item in seen:
        by_backend[identity(cause)].append((backend, cause, item))
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for key, versions in by_backend.items():
        backend, cause, _ = versions[0]
        first = cause.smallest
        if backend.built_in and not first.known:
            where = (first.case, first.clause) if first.diagnosis in VAGUE else None
            key = backend.library, cause.fault, where, cause.gravity
        groups[key] += [item for _, _, item in versions]
    return list(groups.values())


def identity(cause: Cause) -> Hashable:
    """Equal for a fault in any run of its backend."""
    known = cause.smallest.known
    return known.identity if known else (cause.smallest.backend, cause.fault)


def distinct(verdicts: Iterable[Verdict], backends: Iterable[BackendInfo]) -> list[Distinct]:
    """The gravest first, and then by backend."""
    infos = {backend.name: backend for backend in backends}
    groups = same_faults((infos[cause.smallest.backend], cause, cause) for cause in faults_of(verdicts))
    groups.sort(key=lambda group: -max(cause.gravity for cause in group))
    return [Distinct(first, others) for first, *others in groups]
