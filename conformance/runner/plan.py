"""Which cases a run covers, and the header that says so."""

import hashlib
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from attn_conformance import __version__
from attn_conformance.cases import Case, corpus
from attn_conformance.cases.models import length, read_model
from attn_conformance.cases.models.workload import Workload
from attn_conformance.cases.user_input import InputError, one_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BackendInfo, Header, LayerInfo, ModelInfo
from attn_conformance.runner.recorder import now
from attn_conformance.settings import OF_MODEL, Settings, count


@dataclass(frozen=True)
class Plan:
    cases: corpus.Selection
    clauses: tuple[Clause, ...]
    profile: str | None
    filters: dict[str, list[str]]
    shard: tuple[int, int] | None
    model: ModelInfo | None = None
    named: frozenset[Case] = frozenset()  # the cases that were asked for by id
    sanitize: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Plan":
        clauses = tuple(Clause(one_of("clause", clause, Clause)) for clause in settings.clause)
        workload, model = _workload(settings)
        families = [
            name.strip().lower() if workload else one_of("family", name, corpus.FAMILIES) for name in settings.family
        ]
        named = [*map(corpus.named, settings.case)]
        saved = [case for file in settings.cases for case in corpus.read_cases(Path(file))]
        profile = settings.profile and one_of("profile", settings.profile, corpus.PROFILES)
        if not workload and (families or not (named or settings.cases)):
            profile = profile or "standard"
        elif named:
            profile = None
        cases = workload.cases(families) if workload else corpus.select(profile, families) if profile else {}
        cases |= {case: corpus.family_of(case) for case in named + saved if case not in cases}
        if not cases:
            raise InputError("nothing to check: the selection holds no case")
        ids = [case.id for case in named + saved]
        if len(ids) > 20:
            ids = [f"{len(ids)} cases, digest {hashlib.sha256(' '.join(ids).encode()).hexdigest()[:8]}"]
        filters = {"case": ids, "family": families, "clause": list(map(str, clauses))}
        filters["model"] = [model.name] if model else []
        shard = settings.shard_of
        cases = corpus.shard(cases, *shard) if shard else cases
        filters = {name: values for name, values in filters.items() if values}
        return cls(cases, clauses, profile, filters, shard, model, frozenset(named + saved), settings.sanitize)

    @classmethod
    def for_fuzzing(cls, seed: int) -> "Plan":
        return cls({}, (), None, {"seed": [str(seed)]}, None)

    def header(
        self, backends: list[BackendInfo], command: str = "run", teams: Iterable[tuple[str, ...]] = ()
    ) -> Header:
        machine = {"python": platform.python_version(), "torch": version("torch"), "platform": platform.platform()}
        driver = Path("/proc/driver/nvidia/version")
        if driver.exists() and (number := re.search(r"\d{3}\.\d+(\.\d+)?", driver.read_text())):
            machine["driver"] = number[0]
        if self.sanitize:
            machine["sanitizer"] = self.sanitize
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
            model=self.model and replace(self.model, teams=tuple(sorted(set(teams)))),
        )


def _workload(settings: Settings) -> tuple[Workload, ModelInfo] | tuple[None, None]:
    if settings.model is None:
        for name in (name for name in OF_MODEL if getattr(settings, name)):
            raise InputError(f"{name.replace('_', '-')} describes a model's run, so it needs --model")
        return None, None
    if settings.profile:
        raise InputError("model and profile each choose the cases; give one, or make two runs")
    tp = count("tp", settings.tp or "1")
    batch = count("batch", settings.batch) if settings.batch else None
    model = read_model(settings.model, tp)
    text = settings.context
    context = None if text is None else model.context if text.strip().lower() == "max" else length(text)
    workload = Workload.of(model, batch, context, settings.dtype, settings.kv_dtype)
    layers = tuple(
        LayerInfo(
            load.layer.name, load.layer.count, re.sub(r",dtype=\w+", "", load.layer.terms), load.batch, load.context
        )
        for load in map(workload.load, model.layers)
    )
    sizes = (tp, workload.batch, workload.context)
    notes = (*workload.notes(),)
    return workload, ModelInfo(model.name, *sizes, workload.dtypes, layers, notes, kv_dtype=workload.kv_dtype)
