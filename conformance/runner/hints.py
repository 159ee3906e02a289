"""When a user's kernel fails, tries whether it is simply declared with the wrong `@kernel` options."""

from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

from attn_conformance.cases import Case
from attn_conformance.judge.expected import Expected
from attn_conformance.judge.verdicts import judge
from attn_conformance.reports.records import BROKEN, Clause, Outcome
from attn_conformance.runner.describe import Description
from attn_conformance.runner.placement import threads_for
from attn_conformance.runner.session import Session
from attn_conformance.runner.supervisor import Worker

# Ordinary cases with no two sizes alike. Edge cases are left out: a convention explains failures on these too.
_SHAPES = ("q=24,kv=24", "q=20,kv=70", "q=24,kv=24,causal={}", "q=5,kv=40,causal={}", "q=40,kv=30,causal={}")
_ORDINARY = (Clause.OUTPUT, Clause.LSE, Clause.MASK, Clause.COMPLETES)


def hints(session: Session, names: Iterable[str]) -> Iterator[str]:
    for name in sorted(names):
        backend = session.backends[name]
        if backend.is_function and not backend.info.built_in:
            with session.panel.fresh(backend) as worker:
                if options := _better_options(session, backend, worker):
                    spelt = " and ".join(f'{option}="{value}"' for option, value in options.items())
                    yield (
                        f"{name} fails ordinary cases as declared, and passes them with {spelt};"
                        " set that in @kernel if it is what the kernel means to do"
                    )


def _better_options(session: Session, backend: Description, worker: Worker) -> dict[str, str]:
    features, traits = backend.capabilities.features, backend.traits
    outcomes = _failures(session, backend, worker, {})
    if not outcomes or Outcome.TIMEOUT in outcomes:
        return {}
    changes = [("lse_base", "2" if traits.lse_base == "e" else "e")]
    if not {"br", "tl"} <= features:
        changes.append(("align", "tl" if "br" in features else "br"))
    if backend.layout in ("bshd", "bhsd"):
        changes.append(("layout", "bhsd" if backend.layout == "bshd" else "bshd"))
    if traits.precision == "fp32":
        changes += [("precision", "tf32"), ("precision", "scores16")]
    candidates = (dict(chosen) for count in range(1, 5) for chosen in combinations(changes, count))
    return next((options for options in candidates if not _failures(session, backend, worker, options)), {})


def _failures(session: Session, backend: Description, worker: Worker, options: dict[str, Any]) -> set[Outcome]:
    """How the first ordinary case to fail under these options fails."""
    capabilities = backend.capabilities
    align = options.get("align", "br" if "br" in capabilities.features else "tl")
    traits = backend.traits._replace(**{name: options[name] for name in ("precision", "lse_base") if name in options})
    d = 64 if 64 in (capabilities.head_dims or [64]) else (capabilities.head_dims or ())[0]
    for dtype in capabilities.dtypes:
        for shape in _SHAPES:
            expected = Expected(Case.parse(f"{shape.format(align)},h=3,d={d},dtype={dtype}"))
            observation = worker.observe("observe", backend.info.name, expected.case, [Clause.MASK], options)
            with threads_for(expected.case):
                verdicts = judge(expected, traits, observation).verdicts
            if found := {verdicts[c].outcome for c in _ORDINARY if c in verdicts} & {*BROKEN, Outcome.ERROR}:
                return found
    return set()
