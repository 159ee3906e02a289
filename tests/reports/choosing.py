"""Asks the chooser as its page does, without a browser."""

from attn_conformance.reports.choosing.answers import answers_for
from attn_conformance.reports.choosing.needs import PHASES, Rank
from attn_conformance.reports.findings import findings_of
from attn_conformance.reports.rows import rows_of


def answers_of(runs, deviations_of=lambda backend: ()):
    rows = rows_of(runs)
    cards = {id(cause): finding.id for finding in findings_of(rows) for _, cause in finding.sightings}
    return answers_for(rows, deviations_of, cards)


def is_shown(line, needs):
    holds = any(when.needs <= needs and not when.without & needs for when in line.when)
    within = line.only_within is None or any(needs <= each for each in line.only_within)
    return holds and within and not any(needs <= each for each in line.unless_within)


def ask(own, *needs, model=""):
    """The row's rank, and the lines that it shows."""
    others = set(needs) - PHASES.keys()
    questions = [others | {phase} for phase in PHASES if phase in needs] or [others]
    lines = own.by_model[model] if model else own.by_features
    shown = [line for line in lines if any(is_shown(line, question) for question in questions)]
    return max((line.rank for line in shown), default=Rank.SAFE), shown
