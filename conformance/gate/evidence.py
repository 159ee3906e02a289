"""Green needs evidence: each thing that a kernel declares must have been judged."""

from collections.abc import Iterable, Iterator

from attn_conformance.cases import features
from attn_conformance.cases.selector import terms
from attn_conformance.gate import lock
from attn_conformance.gate.remarks import Remark, no_verdict, note, red
from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.records import DIED, BackendInfo, Header, Verdict
from attn_conformance.reports.shapes import is_judged

_LISTS = {"dtype": "dtypes", "d": "head_dims", "dv": "head_dims", "h": "heads", "page": "page_sizes"}
_OPTIONS = {
    "backward": "leave out backward=True",
    "batch": "have `declines` refuse every batch of more than one",
    "br": "drop the keyword align, and give the option align=",
    "tl": "drop the keyword align, and give the option align=",
}


def judged_terms(verdicts: Iterable[Verdict]) -> set[str]:
    """In the words of `BackendInfo.declares`, all that some result was judged on. To have returned is not enough."""
    cases = set()
    found: set[str] = set()
    for verdict in verdicts:
        clause = verdict.clause.declared
        if verdict.outcome in DIED or (is_judged(verdict) and clause.of_results):
            cases.add(verdict.case)
            found.update(clause.needs)
    return found.union(*(terms(case_of(case)) for case in cases))


def of_declarations(backend: BackendInfo, verdicts: list[Verdict], *, is_failing: bool) -> Iterator[Remark]:
    """For a run with no filter. A kernel that fails is red whatever else it might have shown."""
    judged = judged_terms(verdicts)
    missing = [term for term in backend.declares if term not in judged]
    if missing:
        remedies = "; ".join(dict.fromkeys(map(_how_to_rule_out, missing)))
        said = (
            f"{backend.name} declares {', '.join(missing)}, and was never judged on that. If it does not take that,"
            f" {remedies}. If it does, give the limits that it declines by as options of @kernel, such as head_dims,"
            " heads, length_multiple or self_attention, so that cases can be fitted to it"
        )
        yield note(said) if is_failing else no_verdict(said)


def _how_to_rule_out(term: str) -> str:
    key, _, value = term.partition("=")
    if key == "extension":
        return f"leave {value} out of extensions=, or have it return an Extension for some case"
    if value:
        return f"leave it out of {_LISTS.get(key, key)}="
    for feature in features.ALL:
        if term in feature.words and feature.option:
            return f"leave out {feature.option}=True"
        if term in feature.words and feature.keywords and term not in _OPTIONS:
            unlocking = [keyword for keyword, word in feature.unlocks.items() if word == term]
            return f"drop the keyword {(unlocking or feature.keywords)[0]}"
    return _OPTIONS.get(term, f"drop the keyword that asks for {term}")


def of_narrowing(header: Header, backend: BackendInfo, locked: lock.Locked) -> Iterator[Remark]:
    """Fitted cases move with the domain, so a narrower kernel can lose coverage and still have every check pass."""
    if not backend.aims:  # it was given only the cases that were named, and its domain was not looked into
        return
    dropped = [term for term in locked.declares if term not in backend.declares]
    if dropped:
        yield red(f"{backend.name} was accepted with {', '.join(dropped)}, and now rules that out; `accept` if meant")
    accepted = locked.aims.get(header.profile or "", 0)
    asked = sum(family.asked for family in backend.aims)
    if asked < accepted and not dropped and not header.filters and locked.revision == header.revision:
        yield red(
            f"{backend.name} was asked {accepted:,} aims of {header.profile} when accepted, and now takes only"
            f" {asked:,}; `accept` if that is meant"
        )
