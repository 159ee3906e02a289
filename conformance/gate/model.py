"""Whether a run of a model's cases answers "is this kernel right for my model?"."""

from collections.abc import Iterator

from attn_conformance.cases.models.edges import EDGES
from attn_conformance.gate.coverage import NO_VERDICT, NOTE, Remark
from attn_conformance.reports.phases import Reach, largest_batch, most_keys, reach_of
from attn_conformance.reports.records import LayerInfo
from attn_conformance.reports.results import Run


def of_model(run: Run) -> Iterator[Remark]:
    """A backend that was named answers for the whole model. Those of a glob or a file answer for it together."""
    model = run.header.model
    if model is None:
        return
    yield from ((NOTE, note) for note in model.notes)
    if run.partial or run.header.shard:
        return
    reach = {backend.name: _by_layer(run, backend.name) for backend, _ in run.by_backend()}
    idle = {name for name, layers in reach.items() if layers and not any(each.judged for each in layers.values())}
    for backend, _ in run.by_backend():
        if backend.name in idle:
            first = next(iter(reach[backend.name].values()))
            asked = (backend.name,) in model.teams or not backend.built_in
            said = f"{backend.name} was judged on no phase of {model.name}: {first.why_not(first.given)}"
            yield NO_VERDICT if asked else NOTE, said
    for team in dict.fromkeys(model.teams):
        members = [name for name in team if name in reach]
        if len(team) == 1 and team[0] in idle:
            continue
        who = f"{team[0]} was not" if len(team) == 1 else f"none of {', '.join(members)} was"
        for layer in model.layers:
            together = Reach([v for name in members if (own := reach[name].get(layer.name)) for v in own.verdicts])
            if together.verdicts and (gap := _gap(layer, together)):
                yield NO_VERDICT, f"{who} judged on the {layer.name} layers{gap}"


def _by_layer(run: Run, name: str) -> dict[str, Reach]:
    """Edge cases do not count: a kernel may return from an empty call before it looks at the heads."""
    layers = reach_of(verdict for verdict in run.verdicts if verdict.backend == name and not _is_edge(verdict.family))
    return {layer: Reach([v for each in phases.values() for v in each.verdicts]) for layer, phases in layers.items()}


def _is_edge(family: str) -> bool:
    return family.endswith(f"/{EDGES}")


def _gap(layer: LayerInfo, reach: Reach) -> str | None:
    if not reach.judged:
        return f": {reach.why_not(reach.given)}; --family can leave them out"
    for size, wanted, words, option in (
        (most_keys, layer.context, "{:,} keys", "--context"),
        (largest_batch, layer.batch, "a batch of {:,}", "--batch"),
    ):
        reached = size(reach.judged)
        if reached < wanted and (larger := [case for case in reach.given if size([case]) > reached]):
            return f" past {words.format(reached)}: {reach.why_not(larger)}; {option} can ask for less"
    return None
