"""What must hold of every clause and every feature, so that a new one cannot be left half done."""

import importlib
from pathlib import Path

import pytest
from planted.faults import FAULTS
from planted.harness import failures, run, why_not
from planted.styles import FEATURE_STYLES, STYLES

from attn_conformance import features as meanings
from attn_conformance.cases import corpus, features, tensors
from attn_conformance.clauses import RULES, STEP_NAMED, STEPS, WATCHED
from attn_conformance.clauses.rule import Stage
from attn_conformance.judge import exercised
from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.reports.diagnoses import DIAGNOSES

ROOT = Path(__file__).parents[2]
SMOKE = sorted(corpus.select("smoke"), key=lambda case: case.size)
KERNELS = [*STYLES.values(), *(kernel for kernels in FEATURE_STYLES.values() for kernel in kernels)]


@pytest.mark.parametrize("clause", Clause)
def test_a_clause_agrees_with_its_declaration(clause):
    declared, rule = clause.declared, RULES[clause]
    assert declared.promise.endswith(".") and f"`{clause}`" in (ROOT / "docs/contract.md").read_text()
    assert ("lse" in rule.needs) == ("lse" in declared.needs)
    assert "dq" not in rule.needs or "backward" in declared.needs
    assert all((step.stage is Stage.SPOT_CHECK) == declared.spot_check for step in rule.steps)
    assert declared.is_property or not declared.claimed_by
    assert all(STEPS[step] is clause and STEP_NAMED[step.name] is step for step in rule.steps)
    assert not rule.scripted or rule.scripted in STEP_NAMED
    assert all(WATCHED[tool] is clause for tool in rule.watchers)


@pytest.mark.parametrize("clause", Clause)
def test_a_clause_does_not_follow_from_itself(clause):
    causes = set(RULES[clause].follows)
    for _ in Clause:
        causes |= {earlier for cause in causes for earlier in RULES[cause].follows}
    assert clause not in causes


@pytest.mark.parametrize("clause", Clause)
def test_smoke_exercises_a_clause(clause):
    assert any(clause in exercised(tensors.outline(case), SPOT_CHECKS) for case in SMOKE)


@pytest.mark.parametrize("clause", [c for c in Clause if c.declared.of_results and not c.declared.spot_check])
def test_a_clause_on_results_has_a_planted_fault(clause):
    assert clause in {fault.clause for fault in FAULTS.values()}


def test_the_judge_and_the_runner_name_no_clause():
    runner = ["evidence", "guarding", "retries", "sanitizer", "scheduler", "session", "spot_checks", "worker"]
    for module in ("judge", *(f"runner.{name}" for name in runner)):
        source = Path(importlib.import_module(f"attn_conformance.{module}").__file__).read_text()
        assert [clause for clause in Clause if f"Clause.{clause.name}" in source] == [], module


@pytest.mark.parametrize("keyword", meanings.MEANINGS)
def test_a_feature_with_a_meaning_is_judged_and_names_its_own_diagnoses(keyword):
    feature = features.BY_KEYWORD[keyword]
    cases = (case for case in sorted(corpus.select("standard"), key=lambda case: case.size) if feature.is_on(case))
    cases = (case for case in cases if min(case.q) > 1 and min(case.kv) > 4 and not case.logits)
    case, kernel = next((case, kernel) for case in cases for kernel in KERNELS if not why_not(kernel, case))
    verdicts = run(kernel, case)
    assert not failures(verdicts) and verdicts[Clause.OUTPUT].outcome == "pass"

    problem = tensors.build(case)
    (meaning,) = (each for each in meanings.in_use(problem.options) if type(each) is meanings.MEANINGS[keyword])
    named = {each.id for each in (*meaning.hypotheses(problem), *meaning.other_lses())}
    assert named <= set(feature.diagnoses) <= set(DIAGNOSES)


# An extension is a kernel's own, so tests/variants has its cases and its faults.
@pytest.mark.parametrize("feature", [f for f in features.ALL if f.key != "extension"], ids=lambda feature: feature.key)
def test_a_feature_is_in_the_corpus_and_each_of_its_diagnoses_is_planted(feature):
    assert any(feature.is_on(case) for case in corpus.select("standard"))
    assert set(feature.diagnoses) <= {fault.diagnosis for fault in FAULTS.values()}
