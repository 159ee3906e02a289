"""Derives each answer of the chooser and of a backend's view again, from a row's verdicts and by other means."""

import re
from collections import Counter, defaultdict
from itertools import product

from attn_conformance.cases.selector import terms
from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.choosing import backend_view
from attn_conformance.reports.choosing.needs import OPTIONS, PHASES, PROPERTIES, RESULTS, Rank, When
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BROKEN, DECLINED

from .choosing import ask, is_shown

SHOWS_IT_RIGHT = {"": "output", "lse": "lse", "backward": "grad", **{name: name for name in PROPERTIES}}
PHASES_OF = {
    "prefill": ("prefill", "chunked-prefill", "draft", "mixed"),
    "decode": ("decode",),
    "backward": ("training",),
}
# The result or property that each clause is about. That of `lse-grad` is neither alone.
ABOUT = {c: str(c) if c.declared.is_property else "+".join(c.declared.needs) for c in Clause}


class Facts:
    def __init__(self, row, needs):
        self.passed = defaultdict(set)  # cases, by clause
        self.broken = defaultdict(set)  # the same
        self.failed = defaultdict(set)  # cases, by result
        self.declined = defaultdict(set)  # cases, by message
        self.family = defaultdict(set)
        for verdict in row.verdicts:
            if verdict.outcome in DECLINED:
                self.declined[verdict.message].add(verdict.case)
                continue
            self.family[verdict.family].add(verdict.case)
            if verdict.outcome == "pass":
                self.passed[verdict.clause].add(verdict.case)
            elif verdict.outcome in BROKEN or verdict.outcome == "varies":
                self.broken[verdict.clause].add(verdict.case)
                self.failed[ABOUT[verdict.clause]].add(verdict.case)
        self.paged = row.info.layout == "paged"
        self.needs = set(needs)
        self.cases_with = defaultdict(set)
        for case in self.passed["output"] | self.failed[""]:
            for need in self.needs_of(case):
                self.cases_with[need].add(case)

    def needs_of(self, case):
        return (terms(case_of(case)) | ({"page"} if self.paged else set())) & self.needs

    def count(self, result, among=None):
        passed = self.passed[SHOWS_IT_RIGHT[result]]
        right = passed - self.failed[result] - (set() if result in PROPERTIES else self.failed[""])
        judged = passed | self.failed[result]
        return (len(right), len(judged)) if among is None else (len(right & among), len(judged & among))


def numbers_in(text):
    return tuple(int(n.replace(",", "")) for n in re.search(r"on ([\d,]+) of ([\d,]+) case", text).groups())


def check_row(own, answers, entries):
    support = backend_view.support_of(own, answers.needs)
    if own.row.only_merges:
        assert not support and all(ask(own, model=model)[0] == Rank.DECLINED for model in ("", *answers.models))
        return
    facts = Facts(own.row, answers.needs)
    standings = {each.need: standing for standing, supports in support.items() for each in supports}
    for need in answers.needs:
        check_need(own, facts, need, standings.get(need))
    check_faults(own, facts, entries)
    check_combinations(own, facts)
    check_safe_options(own, facts)
    for clause, counts in backend_view.spot_checks_of(own.row).items():
        assert counts.get("pass", 0) == len(facts.passed[clause])
    for name, model in answers.models.items():
        check_model(own, facts, name, model)


def check_need(own, facts, need, standing):
    (line,) = (line for line in own.by_features if line.when == (When.of(need),) and not line.fault)
    right, judged = facts.count(need) if need in SHOWS_IT_RIGHT else facts.count("", facts.cases_with[need])
    if not judged:
        assert standing in (backend_view.DECLINED, backend_view.UNTESTED, None)
        assert line.rank == (Rank.UNTESTED if "no such case" in line.text else Rank.DECLINED)
    elif need in PROPERTIES:
        assert line.rank == (Rank.SAFE if right == judged else Rank.DECLINED) and f"{judged:,} case" in line.text
    else:
        assert numbers_in(line.text) == (right, judged), line.text
        assert standing == (backend_view.PASSED if right else backend_view.FAILED)
        assert (line.rank == Rank.FAULTY) == (not right)
    if not judged and need not in (*RESULTS, *PROPERTIES):  # a reason is one that only cases with the need were given
        for cases in (cases for why, cases in facts.declined.items() if line.text.endswith(f"declined ({why}).")):
            assert all(need in facts.needs_of(case) for case in cases), line.text


def check_faults(own, facts, entries):
    """Each entry that names the row is told of, and a reader who would make a failing call is warned of its fault."""
    assert {line.text for line in own.by_features if line.fault} == {entry.known.title for entry in entries}
    asked = set()
    for verdict in own.row.verdicts:
        if verdict.outcome in BROKEN and verdict.clause != Clause.DECODE_INVARIANT:
            needs = facts.needs_of(verdict.case) | set(filter(None, ABOUT[verdict.clause].split("+")))
            if verdict.clause in (Clause.ISOLATION, Clause.BOUNDS, Clause.COMPLETES):  # which may be of any result
                needs |= RESULTS.keys()
            asked.add((verdict.known, frozenset(needs)))
    for known, needs in asked:
        rank, lines = ask(own, *needs)
        assert known.title in [line.text for line in lines], (known.title, needs)
        assert rank > Rank.SAFE or not known.sent


def check_combinations(own, facts):
    """Two needs are called safe together only if one case had both, and was right."""
    right = facts.passed["output"] - facts.failed[""]
    common = [need for need, _ in Counter({n: len(c) for n, c in facts.cases_with.items()}).most_common(14)]
    lines = [line for line in own.by_features if line.unless_within]
    for first in common:
        for second in (need for need in common if need < first and not {need, first} <= PHASES.keys()):
            has_both = bool(facts.cases_with[first] & facts.cases_with[second] & right)
            assert has_both == (not any(is_shown(line, {first, second}) for line in lines)), (first, second)


def check_safe_options(own, facts):
    """No option is called safe with a result that is wrong on most of its cases."""
    for option, result in product(OPTIONS, ("", *RESULTS)):
        passed = facts.passed[SHOWS_IT_RIGHT[result]] & facts.cases_with[option]
        if len(passed) < len(facts.broken[SHOWS_IT_RIGHT[result]] & facts.cases_with[option]):
            assert ask(own, option, *filter(None, [result]))[0] > Rank.SAFE, (option, result)


def check_model(own, facts, name, model):
    for need, phases in PHASES_OF.items():
        _, lines = ask(own, need, model=name)
        for layer in model.layers:
            among = set().union(*(facts.family[f"{layer.name}/{phase}"] for phase in phases))
            counted = facts.count(need if need in RESULTS else "", among)
            said = [line for line in lines if line.text.startswith(f"{layer.name.capitalize()} layers, {need}:")]
            if counted[1]:
                assert [numbers_in(line.text) for line in said] == [counted]
            else:
                assert all(line.rank > Rank.CAVEAT and "not judged" in line.text for line in said)
    rank, lines = ask(own, model=name)
    for verdict in own.row.verdicts:
        if verdict.clause == "output" and verdict.outcome in BROKEN and not verdict.family.endswith("/edges"):
            assert rank >= Rank.FAULTY and verdict.known.title in [line.text for line in lines]
