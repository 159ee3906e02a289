"""Which cases a run covers, and the header that says so."""

import hashlib
import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from attn_conformance import __version__
from attn_conformance.cases import corpus
from attn_conformance.cases.words import InputError, one_of
from attn_conformance.reports.records import BackendInfo, Clause, Header
from attn_conformance.runner.recorder import now
from attn_conformance.settings import Settings


@dataclass(frozen=True)
class Plan:
    cases: corpus.Selection
    clauses: tuple[Clause, ...]
    profile: str | None
    filters: dict[str, list[str]]
    shard: tuple[int, int] | None

    @classmethod
    def of(cls, settings: Settings) -> "Plan":
        clauses = tuple(Clause(one_of("clause", clause, Clause)) for clause in settings.clause)
        families = [one_of("family", family, corpus.FAMILIES) for family in settings.family]
        named = [*map(corpus.named, settings.case)]
        saved = [case for file in settings.cases for case in corpus.read_cases(Path(file))]
        profile = settings.profile and one_of("profile", settings.profile, corpus.PROFILES)
        if families or not (named or settings.cases):
            profile = profile or "standard"
        elif named:
            profile = None
        cases = corpus.select(profile, families) if profile else {}
        cases |= {case: corpus.family_of(case) for case in named + saved if case not in cases}
        if not cases:
            raise InputError("nothing to check: the selection holds no case")
        ids = [case.id for case in named + saved]
        if len(ids) > 20:
            ids = [f"{len(ids)} cases, digest {hashlib.sha256(' '.join(ids).encode()).hexdigest()[:8]}"]
        filters = {"case": ids, "family": families, "clause": list(map(str, clauses))}
        shard = settings.shard_of
        cases = corpus.shard(cases, *shard) if shard else cases
        return cls(cases, clauses, profile, {name: values for name, values in filters.items() if values}, shard)

    @classmethod
    def for_fuzzing(cls, seed: int) -> "Plan":
        return cls({}, (), None, {"seed": [str(seed)]}, None)

    def header(self, backends: list[BackendInfo], command: str = "run") -> Header:
        machine = {"python": platform.python_version(), "torch": version("torch"), "platform": platform.platform()}
        driver = Path("/proc/driver/nvidia/version")
        if driver.exists() and (number := re.search(r"\d{3}\.\d+(\.\d+)?", driver.read_text())):
            machine["driver"] = number[0]
        return Header(
            __version__,
            corpus.REVISION,
            now(),
            tuple(backends),
            command,
            self.profile,
            self.filters,
            self.shard,
            len(self.cases),
            machine,
        )
