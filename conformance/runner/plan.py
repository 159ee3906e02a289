"""Which cases a run covers, and the header that says so."""

import hashlib
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

from attn_conformance import __version__
from attn_conformance.cases import Case, corpus
from attn_conformance.cases.models import Model, length, read_model
from attn_conformance.cases.models.workload import Workload
from attn_conformance.cases.tailoring import Wanted
from attn_conformance.cases.user_input import InputError, one_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BackendInfo, Header, LayerInfo, ModelInfo
from attn_conformance.runner.recorder import now
from attn_conformance.settings import OF_MODEL, Settings, count


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What is asked, of any backend. `agenda.draw_up` fits it to each."""

    cases: corpus.Selection = field(default_factory=dict)  # of this shard
    unsharded: corpus.Selection = field(default_factory=dict)
    # All that is fitted, before any filter, so that a filter only picks among the cases of the whole run.
    tiers: Sequence[Sequence[Wanted]] = ()
    named: frozenset[Case] = frozenset()  # the cases that were asked for by id
    clauses: tuple[Clause, ...] = ()
    profile: str | None = None
    filters: dict[str, list[str]] = field(default_factory=dict)
    shard: tuple[int, int] | None = None
    model: ModelInfo | None = None
    sanitize: str | None = None
    all_scripts: bool = False

    @property
    def scripts_known_faults(self) -> bool:
        """Each script takes a new process. A pull request's gate and a model's run have no time for old news."""
        return self.all_scripts or (self.profile != corpus.GATE and self.model is None)

    @classmethod
    def of(cls, settings: Settings) -> "Plan":
        clauses = tuple(Clause(one_of("clause", clause, Clause)) for clause in settings.clause)
        workload, model = _workload(settings)
        named = [corpus.named(text) for text in settings.case]
        for file in settings.cases:
            named += corpus.read_cases(Path(file))

        profile = None
        cases: corpus.Selection = {}
        tiers = []
        if workload:
            families = [name.strip().lower() for name in settings.family]
            cases = workload.cases(families)
            tiers = [workload.cases()]
        else:
            families = [one_of("family", name, corpus.FAMILIES) for name in settings.family]
            profile = _profile(settings)
            if profile:
                cases = corpus.select(profile, families)
                tiers = corpus.tiers_holding(cases)
        cases |= {case: corpus.family_of(case) for case in named if case not in cases}
        if not cases:
            raise InputError("nothing to check: the selection holds no case")

        filters = {
            "case": _listed(named),
            "family": families,
            "clause": [str(clause) for clause in clauses],
            "model": [model.name] if model else [],
        }
        shard = settings.shard_of
        return cls(
            cases=corpus.shard(cases, *shard) if shard else cases,
            unsharded=cases,
            tiers=[[Wanted(case, family) for case, family in tier.items()] for tier in tiers],
            named=frozenset(named),
            clauses=clauses,
            profile=profile,
            filters={name: values for name, values in filters.items() if values},
            shard=shard,
            model=model,
            sanitize=settings.sanitize,
            all_scripts=settings.all_scripts,
        )

    @classmethod
    def for_fuzzing(cls, seed: int) -> "Plan":
        return cls(filters={"seed": [str(seed)]})

    def header(
        self, backends: list[BackendInfo], command: str = "run", teams: Iterable[tuple[str, ...]] = ()
    ) -> Header:
        model = self.model
        if model:
            model = replace(model, teams=tuple(sorted(set(teams))))
        return Header(
            suite=__version__,
            revision=corpus.REVISION,
            started=now(),
            backends=tuple(backends),
            command=command,
            profile=self.profile,
            filters=self.filters,
            shard=self.shard,
            cases=len(self.cases),
            machine=self._machine(),
            model=model,
        )

    def _machine(self) -> dict[str, str]:
        machine = {"python": platform.python_version(), "torch": version("torch"), "platform": platform.platform()}
        driver = Path("/proc/driver/nvidia/version")
        number = re.search(r"\d{3}\.\d+(\.\d+)?", driver.read_text()) if driver.exists() else None
        if number:
            machine["driver"] = number[0]
        if self.sanitize:
            machine["sanitizer"] = self.sanitize
        return machine


def _profile(settings: Settings) -> str | None:
    """`--case` takes the place of a profile, and `--cases` takes the place of the default one."""
    given = one_of("profile", settings.profile, corpus.PROFILE_NAMES) if settings.profile else None
    if settings.family or not (settings.case or settings.cases):
        return given or "standard"
    return None if settings.case else given


def _listed(cases: list[Case]) -> list[str]:
    ids = [case.id for case in cases]
    if len(ids) <= 20:
        return ids
    digest = hashlib.sha256(" ".join(ids).encode()).hexdigest()[:8]
    return [f"{len(ids)} cases, digest {digest}"]


def _workload(settings: Settings) -> tuple[Workload, ModelInfo] | tuple[None, None]:
    if settings.model is None:
        for name in OF_MODEL:
            if getattr(settings, name):
                raise InputError(f"{name.replace('_', '-')} describes a model's run, so it needs --model")
        return None, None
    if settings.profile:
        raise InputError("model and profile each choose the cases; give one, or make two runs")
    tp = count("tp", settings.tp or "1")
    batch = count("batch", settings.batch) if settings.batch else None
    model = read_model(settings.model, tp)
    workload = Workload.of(model, batch, _context(settings.context, model), settings.dtype, settings.kv_dtype)
    layers = []
    for layer in model.layers:
        load = workload.load(layer)
        terms = re.sub(r",dtype=\w+", "", layer.terms)
        layers.append(LayerInfo(layer.name, layer.count, terms, load.batch, load.context))
    info = ModelInfo(
        name=model.name,
        tp=tp,
        batch=workload.batch,
        context=workload.context,
        dtypes=workload.dtypes,
        layers=tuple(layers),
        notes=tuple(workload.notes()),
        kv_dtype=workload.kv_dtype,
    )
    return workload, info


def _context(text: str | None, model: Model) -> int | None:
    if text is None:
        return None
    return model.context if text.strip().lower() == "max" else length(text)
