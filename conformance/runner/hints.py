"""When a user's kernel fails, tries whether it is simply declared with the wrong `@kernel` options."""

from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

from attn_conformance.backends.layouts import LAYOUTS
from attn_conformance.cases import Case
from attn_conformance.reports.records import BROKEN, Clause, Outcome
from attn_conformance.runner.ahead import Job
from attn_conformance.runner.describe import Description
from attn_conformance.runner.placement import threads
from attn_conformance.runner.session import Session
from attn_conformance.runner.supervisor import Worker

# Ordinary cases with no two sizes alike. Edge cases are left out: a convention explains failures on these too.
_SHAPES = ("q=24,kv=24", "q=20,kv=70", "q=24,kv=24,causal={}", "q=5,kv=40,causal={}", "q=40,kv=30,causal={}")
_ORDINARY = (Clause.OUTPUT, Clause.LSE, Clause.MASK, Clause.COMPLETES)


def hints(session: Session, names: Iterable[str]) -> Iterator[str]:
    for name in sorted(names):
        backend = session.backends[name]
        if backend.is_function and not backend.info.built_in:
            with session.pool.fresh(backend) as worker:
                if options := _better_options(session, backend, worker):
                    spelt = " and ".join(f'{option}="{value}"' for option, value in options.items())
                    yield (
                        f"{name} fails ordinary cases as declared, and passes them with {spelt};"
                        " set that in @kernel if it is what the kernel means to do"
                    )


def _better_options(session: Session, backend: Description, worker: Worker) -> dict[str, str]:
    features = backend.capabilities.features
    outcomes = _failures(session, backend, worker, {})
    if not outcomes or Outcome.TIMEOUT in outcomes:
        return {}
    changes = [("lse_base", "2" if backend.lse_base == "e" else "e")]
    if not {"br", "tl"} <= features:
        changes.append(("align", "tl" if "br" in features else "br"))
    if other := LAYOUTS[backend.layout].mistaken_for:
        changes.append(("layout", other))
    if backend.info.precision == "fp32":
        changes += [("precision", "tf32"), ("precision", "scores16")]
    candidates = (dict(chosen) for count in range(1, 5) for chosen in combinations(changes, count))
    return next((options for options in candidates if not _failures(session, backend, worker, options)), {})


def _failures(session: Session, backend: Description, worker: Worker, options: dict[str, Any]) -> set[Outcome]:
    """How the first ordinary case to fail under these options fails."""
    capabilities = backend.capabilities
    align = options.get("align", "br" if "br" in capabilities.features else "tl")
    d = 64 if 64 in (capabilities.head_dims or [64]) else (capabilities.head_dims or ())[0]
    for dtype in capabilities.dtypes:
        for shape in _SHAPES:
            with threads(1):
                job = Job(Case.parse(f"{shape.format(align)},h=3,d={d},dtype={dtype}"))
                (verdicts,) = job.judge([job.attempt(worker, backend, options)])
            if found := {verdicts[c].outcome for c in _ORDINARY if c in verdicts} & {*BROKEN, Outcome.ERROR}:
                return found
    return set()
