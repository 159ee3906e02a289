"""Which of a model's kinds of layer and phases each backend was judged on, and why not the others."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from attn_conformance.cases.models.edges import EDGES
from attn_conformance.cases.models.phases import PHASES
from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.clauses import Clause, Group
from attn_conformance.reports.records import BROKEN, DECLINED, DIED, Kind, Known, ModelInfo, Outcome, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.shapes import is_judged
from attn_conformance.reports.text import one_line, plural

# Any kernel can run these phases' forward calls, which are not what they are about.
_ABOUT = {"training": Clause.GRAD, "merge": Clause.MERGE}


@dataclass(frozen=True)
class Reach:
    """How far one backend got on some of a model's cases."""

    verdicts: list[Verdict]

    @property
    def judged(self) -> set[str]:
        return {verdict.case for verdict in self.verdicts if is_judged(verdict)}

    @property
    def given(self) -> set[str]:
        return {verdict.case for verdict in self.verdicts}

    def why_not(self, cases: Iterable[str]) -> str:
        """The reason given for the plainest of these cases: the others may only add a form that it does not take."""
        plainness = {case: len(case_of(case).features - {"br", "causal", "noncausal"}) for case in cases}
        least = min(plainness.values())
        reasons = Counter(verdict.message for verdict in self.verdicts if plainness.get(verdict.case) == least)
        return one_line(reasons.most_common(1)[0][0])[:200]


def harms_the_model(verdict: Verdict, known: Known | None) -> bool:
    """Whether a failure is a wrong result or a crash in a call that the model makes."""
    if not is_of_a_phase(verdict) or verdict.outcome not in BROKEN:
        return False
    if verdict.outcome != Outcome.FAIL:
        return True
    clause = verdict.clause.declared
    if known and known.kind == Kind.CONVENTION:
        # A convention about the LSE or about padding is the caller's to know. One that reaches real rows is harm.
        return clause.group == Group.ACCURACY and "lse" not in clause.needs
    return clause.of_results


def is_of_a_phase(verdict: Verdict) -> bool:
    """The other cases of a model's run are the corpus's edges at its shapes, which it may never send."""
    return verdict.family.partition("/")[2] in PHASES


def most_keys(cases: Iterable[str]) -> int:
    return max((max(case_of(case).kv) for case in cases), default=0)


def largest_batch(cases: Iterable[str]) -> int:
    return max((case_of(case).batch for case in cases), default=0)


def reach_of(verdicts: Iterable[Verdict]) -> dict[str, dict[str, Reach]]:
    """By kind of layer, and then by phase."""
    found = defaultdict[tuple[str, str], list[Verdict]](list)
    for verdict in verdicts:
        layer, _, phase = verdict.family.partition("/")
        ends_the_call = verdict.outcome in DIED or (verdict.outcome in DECLINED and verdict.clause == Clause.COMPLETES)
        if phase and (_ABOUT.get(phase, verdict.clause) == verdict.clause or ends_the_call):
            found[layer, phase].append(verdict)
    layers = dict.fromkeys(layer for layer, _ in found)
    return {kind: {p: Reach(found[kind, p]) for p in (*PHASES, EDGES) if (kind, p) in found} for kind in layers}


def title(model: ModelInfo) -> str:
    dtypes = ", ".join(model.dtypes)
    if model.kv_dtype != "model":
        dtypes += f", with KV in {model.kv_dtype}"
    return one_line(f"{model.name} at tp {model.tp}, batch {model.batch:,}, context {model.context:,}, in {dtypes}")


def phases_text(run: Run) -> str:
    model = run.header.model
    assert model
    lines = [f"Model: {title(model)}"]
    lines += [
        f"  {one_line(each.name)} ({plural(each.count, 'layer')}): {one_line(each.terms)}" for each in model.layers
    ]
    for backend, verdicts in run.by_backend():
        reach = reach_of(verdicts)
        lines += ["", one_line(backend.name)]
        for layer in model.layers:
            lines += [f"  {one_line(f'{layer.name}: {said}')}" for said in _of_layer(reach.get(layer.name, {}))]
    return "\n".join(lines)


def _of_layer(phases: dict[str, Reach]) -> Iterator[str]:
    if not phases:
        yield "no case of this run"
    if judged := [f"{p} ({len(r.judged)}/{len(r.given)})" for p, r in phases.items() if r.judged]:
        yield f"judged on {', '.join(judged)}"
    gaps = defaultdict[tuple[str, str], list[str]](list)
    for phase, reach in phases.items():
        keys = most_keys(reach.judged)
        if not reach.judged:
            gaps["", reach.why_not(reach.given)].append(phase)
        elif phase != EDGES and (longer := [case for case in reach.given if most_keys([case]) > keys]):
            gaps[f" past {keys:,} keys", reach.why_not(longer)].append(phase)
    for (limit, why), names in gaps.items():
        yield f"NOT judged on {', '.join(names)}{limit}: {why}"
