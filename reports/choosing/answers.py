"""Every answer of the chooser and of the backends' views, for the rows of one report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.choosing.by_features import feature_lines
from attn_conformance.reports.choosing.by_model import model_lines
from attn_conformance.reports.choosing.evidence import RowEvidence
from attn_conformance.reports.choosing.faults import DeviationsOf, RowFault, faults_of_row
from attn_conformance.reports.choosing.needs import WORDS, Line, Rank
from attn_conformance.reports.phases import title
from attn_conformance.reports.records import ModelInfo
from attn_conformance.reports.rows import Row

_ONLY_MERGES = Line("It merges states, and computes no attention.", Rank.DECLINED)


@dataclass(frozen=True)
class RowAnswers:
    row: Row
    is_offered: bool  # a model's run is not, where the same release of its backend has another row to speak for it
    by_features: list[Line]
    by_model: dict[str, list[Line]]
    model_devices: dict[str, str]  # where each model that it has a run of was run
    evidence: RowEvidence
    faults: list[RowFault]


@dataclass(frozen=True)
class Answers:
    needs: list[str]  # with the dtypes and head dims that some case has
    models: dict[str, ModelInfo]  # those that have a run, by the name that links use
    rows: list[RowAnswers]


def answers_for(rows: Sequence[Row], deviations_of: DeviationsOf, cards: Mapping[int, str]) -> Answers:
    """`cards` has the id of each cause's card, by the `id` of the cause."""
    cases = [case_of(case) for case in {verdict.case for row in rows for verdict in row.verdicts}]
    needs = [*WORDS, *sorted({f"dtype={case.dtype}" for case in cases})]
    needs += [f"d={d}" for d in sorted({case.d for case in cases})]
    models = _named([row.run.header.model for row in rows if row.run.header.model])

    answers = []
    for row in rows:
        same_release = [other for other in rows if other.release == row.release]
        spokesman = next((other for other in same_release if not other.model), same_release[0])
        is_offered = not row.model or row is spokesman
        # Rows are in the order of time, so the latest run of a model stands.
        model_runs = {title(own): other for other in same_release if is_offered and (own := other.run.header.model)}
        faults = faults_of_row([*dict.fromkeys([row, *model_runs.values()])], deviations_of(row.info), cards)
        evidence = RowEvidence(row.verdicts, paged=row.info.layout == "paged")
        by_features = [*_of_the_run(row), *feature_lines(evidence, faults, needs)]
        by_model = {}
        model_devices = {}
        for name, model in models.items() if is_offered else ():
            run = model_runs.get(title(model))
            as_run = (run and run.run.header.model) or model  # two runs of a model can describe it differently
            by_model[name] = [*_of_the_run(run), *model_lines(as_run, run, evidence, faults)]
            if run:
                model_devices[name] = run.info.device
        if row.only_merges:
            by_features = [_ONLY_MERGES, *(line for line in by_features if line.fault)]
            by_model = {name: [_ONLY_MERGES] for name in by_model}
        answers.append(RowAnswers(row, is_offered, by_features, by_model, model_devices, evidence, faults))
    return Answers(needs, models, answers)


def _named(models: Sequence[ModelInfo]) -> dict[str, ModelInfo]:
    """A model that was run at several sizes is told apart by them. A comma would part a link's needs."""
    named = {}
    for model in sorted(models, key=lambda model: title(model).lower()):
        is_alone = all(title(other) == title(model) for other in models if other.name == model.name)
        named[(model.name if is_alone else title(model)).replace(",", "")] = model
    return named


def _of_the_run(row: Row | None) -> list[Line]:
    if row is None:
        return []
    gaps = [detail for word, detail in row.labels if word in ("partial", "stopped")]
    lines = [Line(f"Its run is not whole: {detail}.", Rank.UNTESTED) for detail in gaps]
    for word, detail in row.labels:
        if word == "filtered" or word.startswith("shard"):
            lines.append(Line(f"Its run is narrowed: {detail}.", Rank.PARTLY if row.model else Rank.CAVEAT))
    if row.measured_error:
        lines.append(Line(f"It rounds to int8. RMS error where the output passes: {row.measured_error}.", Rank.SAFE))
    return lines
