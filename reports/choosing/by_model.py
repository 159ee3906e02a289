"""The chooser's lines for a reader who names a model. They come from runs of that model's own calls."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from attn_conformance.cases.selector import Selector, terms
from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.choosing.by_features import MISSED, in_order, need_line
from attn_conformance.reports.choosing.evidence import Call, RowEvidence, Tally, calls_in, needs_met_by
from attn_conformance.reports.choosing.faults import RowFault
from attn_conformance.reports.choosing.needs import OPTIONS, PHASES, PROPERTIES, Line, Rank, When, asked_by, words_for
from attn_conformance.reports.phases import Reach, harms_the_model, is_of_a_phase, most_keys, reach_of
from attn_conformance.reports.records import LayerInfo, ModelInfo, Verdict
from attn_conformance.reports.rows import Row
from attn_conformance.reports.text import plural

# The model's phases behind each need, its own first, and the result that is looked at.
_SCOPES = {
    "prefill": (("prefill", "chunked-prefill", "draft", "mixed"), ""),
    "decode": (("decode",), ""),
    "backward": (("training",), "backward"),
}
# A layer settles these terms of a selector, and these keys. Lengths, values and views are the caller's.
_SETTLED = {"gqa", "odd-group", "latent", "noncausal", "lookahead", "extension", "kv_format", "d", "dv", "dtype"}
_SETTLED |= OPTIONS.keys() - {"append", "dropout"}


def model_lines(model: ModelInfo, run: Row | None, corpus: RowEvidence, faults: Sequence[RowFault]) -> Iterator[Line]:
    """`run` is the backend's run of that model, if it has one. Without one, its `corpus` can only rule it out."""
    if run is None:
        yield Line(f"It was not run on {model.name}.", Rank.UNTESTED)
        refusals = [said for layer in model.layers if (said := _refusal(layer, model, corpus))]
        yield from (
            Line(said, Rank.DECLINED if len(refusals) == len(model.layers) else Rank.UNTESTED) for said in refusals
        )
    else:
        yield from _phase_lines(model, run)
        evidence = RowEvidence([*filter(is_of_a_phase, run.verdicts)], paged=False)
        whole = RowEvidence(run.verdicts, paged=False)  # a property is checked on a few cases, which may be edges
        if evidence.calls:
            yield need_line(evidence, "lse")
            yield from (need_line(whole, need) for need in PROPERTIES)
    for fault in faults:
        yield from _fault_lines(model, run, fault)


def _refusal(layer: LayerInfo, model: ModelInfo, corpus: RowEvidence) -> str | None:
    # Each phase comes in several forms, so a kernel need not take a causal flag.
    call = f"q=1,kv=1,dtype={model.dtypes[0]},{layer.terms}"
    needs = needs_met_by(call, False) - {"causal", *PHASES}
    for need in sorted(needs, key=lambda need: ("=" in need, need)):
        if not corpus.tally(need).judged and (reason := corpus.why_declined(need, dv=case_of(call).dv)):
            return f"{layer.name.capitalize()} layers, with {words_for(need)}: declined ({reason})."
    return None


def _phase_lines(model: ModelInfo, run: Row) -> Iterator[Line]:
    reach = reach_of(run.verdicts)
    calls = calls_in(run.verdicts)
    said: dict[str, list[tuple[str, Rank]]] = {}
    for need, (names, result) in _SCOPES.items():
        phases = {layer.name: reach.get(layer.name, {}) for layer in model.layers}
        wanted = {layer: {name: own[name] for name in names if name in own} for layer, own in phases.items()}
        said[need] = [_of_layer(layer, need, own, calls, result) for layer, own in wanted.items() if own]
    # With no phase ticked, the question is about both. A kernel for one of them then serves a part of the model.
    questions = [(When.of(need), lines) for need, lines in said.items()]
    questions.append((When.of(without=PHASES), said["prefill"] + said["decode"]))
    for when, lines in questions:
        serves_a_part = any(rank != Rank.DECLINED for _, rank in lines)
        for text, rank in lines:
            yield Line(text, Rank.PARTLY if rank == Rank.DECLINED and serves_a_part else rank, (when,))
        if not lines:
            yield Line("Its run has no such case.", Rank.UNTESTED, (when,))


def _of_layer(layer: str, need: str, phases: dict[str, Reach], calls: dict[str, Call], result: str) -> tuple[str, Rank]:
    start = f"{layer.capitalize()} layers, {need}:"
    answered = {case for case, call in calls.items() if result in call.judged}
    judged = {name: reach.given & answered for name, reach in phases.items()}
    cases = set().union(*judged.values())
    own_name, own = next(iter(phases.items()))
    if not cases:
        return f"{start} not judged ({own.why_not(own.given)}).", Rank.DECLINED
    tally = Tally(sum(result in calls[case].right for case in cases), len(cases))
    sentences = [f"{start} {tally}."]
    gaps = defaultdict(list)
    for name, reach in phases.items():
        if not judged[name]:
            gaps[reach.why_not(reach.given)].append(name)
    sentences += [f"Not judged on {', '.join(names)} ({why})." for why, names in gaps.items()]
    keys = most_keys(judged[own_name])
    longer = [case for case in own.given if most_keys([case]) > keys]
    if judged[own_name] and longer:
        # The count above it also holds prompts in chunks, which may have got further.
        subject = "A prompt in one piece is not" if own_name == "prefill" and len(phases) > 1 else "Not"
        sentences.append(f"{subject} judged past {keys:,} keys ({own.why_not(longer)}).")
    if not tally.right:
        return " ".join(sentences), Rank.FAULTY
    return " ".join(sentences), Rank.PARTLY if longer else Rank.SAFE


def _fault_lines(model: ModelInfo, run: Row | None, fault: RowFault) -> Iterator[Line]:
    of_this_run = set(map(id, run.verdicts)) if run and fault.failures else set()
    met = [verdict for verdict in fault.failures if id(verdict) in of_this_run and is_of_a_phase(verdict)]
    when = {When(asked_by(verdict.clause), frozenset(PHASES.keys() - {_phase_of(verdict)})) for verdict in met}
    for asked, selector in fault.ways:
        if any(_may_match(selector, layer, model) for layer in model.layers):
            without = selector.excluded | ({"prefill"} if "decode" in selector.required else set())
            when.add(When(asked, without.intersection(PHASES)))
    if not when:
        return
    if met:
        seen = f"Seen on {plural(len({verdict.case for verdict in met}), 'call')} of this model."
        harms = any(harms_the_model(verdict, fault.known) for verdict in met)
        rank = Rank.FAULTY if harms else max(fault.rank, Rank.CAVEAT)
    else:
        seen = "Seen on other calls." if fault.failures else MISSED
        rank = fault.rank
    yield Line(fault.title, rank, in_order(when), fault=fault.note(seen, is_unusual=fault.is_unusual and not met))


def _phase_of(verdict: Verdict) -> str:
    return "decode" if max(case_of(verdict.case).q) == 1 else "prefill"


def _may_match(selector: Selector, layer: LayerInfo, model: ModelInfo) -> bool:
    """Whether some call of the layer could be one that the selector means."""
    stored = {"model": set(), "fp8": {"fp8", "fp8-q"}, "fp8_e5m2": {"fp8", "fp8-q"}}.get(model.kv_dtype, {"kv_format"})
    required = set(filter(_is_settled, selector.required))
    excluded = set(filter(_is_settled, selector.excluded))
    for dtype in model.dtypes:
        true = terms(case_of(f"q=2,kv=2,dtype={dtype},{layer.terms}")) | stored
        if required <= true and excluded.isdisjoint(true):
            return True
    return False


def _is_settled(term: str) -> bool:
    return term.partition("=")[0] in _SETTLED
