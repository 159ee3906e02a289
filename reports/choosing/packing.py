"""The answers as the page takes them. Many rows have the same line or list of sets, so each is held once."""

from collections.abc import Hashable, Sequence
from typing import Any

from attn_conformance.reports.changes import Upgrade
from attn_conformance.reports.choosing import backend_view
from attn_conformance.reports.choosing.answers import Answers, RowAnswers
from attn_conformance.reports.choosing.by_features import MISSED
from attn_conformance.reports.choosing.needs import FEATURES, HEADINGS, PHASES, Line, Needs, Rank, words_for
from attn_conformance.reports.phases import title
from attn_conformance.reports.records import ModelInfo


class _Table(dict[Any, int]):
    def place(self, item: Hashable) -> int:
        return self.setdefault(item, len(self))


def packed_answers(answers: Answers, upgrades: Sequence[Upgrade]) -> dict[str, Any]:
    lines = _Table()
    sets = _Table()
    row_numbers = {each.row: number for number, each in enumerate(answers.rows, 1)}
    positions = {need: position for position, need in enumerate(answers.needs)}

    def of_needs(needs: Needs) -> int:
        # A need that no reader can have gets a position that no chosen need has.
        return sets.place(tuple(sorted(positions.get(need, -1) for need in needs)))

    def of_line(line: Line) -> dict[str, Any]:
        return {
            "text": line.text,
            "rank": line.rank,
            "when": [(of_needs(when.needs), of_needs(when.without)) for when in line.when],
            "onlyWithin": line.only_within and [*map(of_needs, line.only_within)],
            "unlessWithin": [*map(of_needs, line.unless_within)],
            "fault": line.fault and line.fault._asdict(),
        }

    def of_row(own: RowAnswers) -> dict[str, Any]:
        by_subject = {"": own.by_features, **own.by_model} if own.is_offered else {}
        missed = [fault for fault in own.faults if not fault.failures]
        return {
            "lines": {subject: [*map(lines.place, each)] for subject, each in by_subject.items()},
            "modelDevices": own.model_devices,
            "support": backend_view.support_of(own, answers.needs),
            "spotChecks": backend_view.spot_checks_of(own.row),
            "relatives": backend_view.relatives_of(own.row, answers),
            "changes": [
                (row_numbers[each.new], each.span, each.summary) for each in upgrades if own.row in (each.old, each.new)
            ],
            "missed": [
                lines.place(Line(fault.title, fault.rank, fault=fault.note(MISSED, is_unusual=fault.is_unusual)))
                for fault in missed
            ],
        }

    rows = [*map(of_row, answers.rows)]
    packed_lines = [*map(of_line, lines)]
    return {
        "needs": [(need, words_for(need)) for need in answers.needs],
        "phases": list(PHASES),
        "features": list(FEATURES),
        "models": {name: _of_model(model) for name, model in answers.models.items()},
        "headings": [HEADINGS[rank] for rank in Rank],
        "rows": rows,
        "lines": packed_lines,
        "sets": list(sets),
    }


def _of_model(model: ModelInfo) -> dict[str, Any]:
    layers = [(f"{layer.name.capitalize()} layers", layer.terms) for layer in model.layers]
    return {"title": title(model), "layers": layers, "notes": model.notes}
