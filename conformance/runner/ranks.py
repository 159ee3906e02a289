"""What a run adds for a context-parallel kernel: cases at its ranks' edges, and the rank that a failure lies on."""

from collections.abc import Sequence
from dataclasses import replace

from attn_conformance.backends.base import Backend
from attn_conformance.cases import Case, shards
from attn_conformance.cases.problem import PER_KEY
from attn_conformance.cases.tailoring import Fitted, Tailored, Target, Wanted, tailor
from attn_conformance.measure.findings import Lead
from attn_conformance.reports.records import Verdict
from attn_conformance.runner.describe import Description


def add_edges(backend: Backend, tiers: Sequence[Sequence[Wanted]], tailored: Tailored, target: Target) -> None:
    """Each follows the first case of its family, so a run without that family, such as a model's, has none."""
    assert backend.ranks and backend.split
    wanted = [each for tier in tiers for each in tier]
    firsts = {family: place for place, (_, family) in reversed(list(enumerate(wanted)))}
    edges = [each for each in shards.at_the_edges(backend.ranks, backend.split, target.domain) if each.family in firsts]
    fit = tailor([edges], replace(target, lists_count=False))
    taken = [(place, case) for place, (case, _) in enumerate(edges) if place not in fit.declined]
    # One that lost the option that it aims with would only repeat another.
    moved = [(place, case) for place, case, _ in fit.fitted if place in fit.declined and case.q == edges[place].case.q]
    known = {each.case for each in wanted} | {each.case for each in tailored.fitted}
    for case, place in {case: place for place, case in (*taken, *moved)}.items():
        if case not in known:
            tailored.fitted.append(Fitted(firsts[edges[place].family], case, tier=1))


def with_its_rank(verdict: Verdict, lead: Lead | None, backend: Description, case: Case) -> Verdict:
    """Names the rank that holds the first bad element."""
    if not (backend.ranks and backend.split and lead and lead.index):
        return verdict
    lengths = case.kv if lead.result in PER_KEY else case.q
    length = sum(lengths) if backend.layout == "varlen" else lengths[0]
    rank = shards.rank_of(lead.index[0] % length, backend.ranks, backend.split, length)
    return replace(verdict, message=f"on rank {rank}, {verdict.message}")
