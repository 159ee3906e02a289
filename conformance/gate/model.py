"""Whether a run of a model's cases answers "is this kernel right for my model?"."""

from collections.abc import Iterator

from attn_conformance.gate.remarks import Remark, no_verdict, note
from attn_conformance.reports.phases import Reach, is_of_a_phase, largest_batch, most_keys, reach_of
from attn_conformance.reports.records import LayerInfo, ModelInfo, Verdict
from attn_conformance.reports.results import Run


def of_model(run: Run) -> Iterator[Remark]:
    """A backend that was named answers for the whole model. Those of a glob or a file answer for it together."""
    model = run.header.model
    if model is None:
        return
    yield from map(note, model.notes)
    if not run.is_whole or run.header.shard:
        return
    reach = {backend.name: _by_layer(verdicts) for backend, verdicts in run.by_backend()}
    idle = set()
    for backend, _ in run.by_backend():
        layers = list(reach[backend.name].values())
        if layers and not any(layer.judged for layer in layers):
            idle.add(backend.name)
            said = f"{backend.name} was judged on no phase of {model.name}: {layers[0].why_not(layers[0].given)}"
            was_named = (backend.name,) in model.teams or not backend.built_in
            yield no_verdict(said) if was_named else note(said)
    for team in dict.fromkeys(model.teams):
        if len(team) > 1 or not idle.issuperset(team):
            yield from _of_team(model, team, reach)


def _of_team(model: ModelInfo, team: tuple[str, ...], reach: dict[str, dict[str, Reach]]) -> Iterator[Remark]:
    members = [name for name in team if name in reach]
    who = f"{team[0]} was not" if len(team) == 1 else f"none of {', '.join(members)} was"
    for layer in model.layers:
        reaches = [reach[name][layer.name] for name in members if layer.name in reach[name]]
        together = Reach([verdict for each in reaches for verdict in each.verdicts])
        gap = _gap(layer, together) if together.verdicts else None
        if gap:
            yield no_verdict(f"{who} judged on the {layer.name} layers{gap}")


def _by_layer(verdicts: list[Verdict]) -> dict[str, Reach]:
    """Edge cases do not count: a kernel may return from an empty call before it looks at the heads."""
    layers = reach_of(filter(is_of_a_phase, verdicts))
    return {layer: Reach([v for each in phases.values() for v in each.verdicts]) for layer, phases in layers.items()}


def _gap(layer: LayerInfo, reach: Reach) -> str | None:
    if not reach.judged:
        return f": {reach.why_not(reach.given)}; --family can leave them out"
    for size, wanted, words, option in (
        (most_keys, layer.context, "{:,} keys", "--context"),
        (largest_batch, layer.batch, "a batch of {:,}", "--batch"),
    ):
        reached = size(reach.judged)
        larger = [case for case in reach.given if size([case]) > reached]
        if reached < wanted and larger:
            return f" past {words.format(reached)}: {reach.why_not(larger)}; {option} can ask for less"
    return None
