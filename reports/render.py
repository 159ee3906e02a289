"""Renders the self-contained HTML page from the templates, style and scripts in `page/`."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import groupby

from jinja2 import Environment, FunctionLoader, StrictUndefined

from attn_conformance.reports import conventions, matrix, payload
from attn_conformance.reports.changes import upgrades_among
from attn_conformance.reports.choosing.answers import answers_for
from attn_conformance.reports.choosing.faults import DeviationsOf
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.findings import TIERS, findings_of
from attn_conformance.reports.marks import LOOKS, NO_EVIDENCE, NOT_RUN, TROUBLE
from attn_conformance.reports.results import Run
from attn_conformance.reports.rows import Row, scope, sections_of
from attn_conformance.reports.text import plural, web_link

_STYLES = ("base.css", "matrix.css", "panel.css", "views.css", "touch.css")
_SCRIPTS = (
    "dom.js", "data.js", "matrix.js", "picture.js", "panel.js", "findings.js", "chooser.js", "backend.js",
    "changes.js", "scrolling.js", "main.js",
)  # fmt: skip


def render(runs: Sequence[Run], rows: list[Row], absent: dict[str, list[str]], deviations_of: DeviationsOf) -> str:
    cells = dict(zip(rows, matrix.cells(rows), strict=True))
    findings = findings_of(rows)
    changes = {upgrade.new: upgrade for upgrade in upgrades_among(rows)}
    cards = {id(cause): finding.id for finding in findings for _, cause in finding.sightings}
    answers = answers_for(rows, deviations_of, cards)
    template = _environment().get_template("index.html")
    return template.render(
        runs=runs,
        rows=rows,
        sections=sections_of(rows),
        cells=cells,
        marks={mark for line in cells.values() for cell in line.values() for mark in cell.counts},
        absent=absent,
        offered=[each.row for each in answers.rows if each.is_offered],
        findings=findings,
        finding_of={id(cause): finding for finding in findings for _, cause in finding.sightings},
        changes=changes,
        case_count=len({verdict.case for row in rows for verdict in row.verdicts}),
        check_count=sum(len(b.verdicts) for row in rows for b in row.buckets if b.mark not in NO_EVIDENCE),
        data=payload.pack(rows, findings, list(changes.values()), answers),
        style="\n".join(map(_source, _STYLES)),
        script="\n".join(map(_source, _SCRIPTS)),
    )


@cache
def _environment() -> Environment:
    """Kept, since compiling the templates takes longer than filling them for a small run."""
    environment = Environment(
        loader=FunctionLoader(_source), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(number="{:,}".format, plural=plural, web_link=web_link, digest=_digest)
    environment.globals.update(
        looks=LOOKS,
        not_run=NOT_RUN,
        trouble=TROUBLE,
        clauses={clause: clause.declared.promise for clause in Clause},
        spans=[(group, len(list(columns))) for group, columns in groupby(Clause, lambda c: c.declared.group)],
        conventions=conventions,
        tiers=TIERS,
        scope=scope,
        id=id,
    )
    return environment


def _source(name: str) -> str:
    return (files("attn_conformance.reports") / "page" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    """Lets the content security policy allow this inline text and nothing else."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
