"""Judges a problem and an answer that came from a user, and says whose fault a failure is."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attn_conformance.cases.fields import dtype_name
from attn_conformance.cases.problem import GRADIENTS, Problem
from attn_conformance.clauses import RULES, STEP_NAMED, STEPS
from attn_conformance.clauses.rule import Rule
from attn_conformance.direct.bad_inputs import BadInputs, at_the_limit, overflows
from attn_conformance.direct.result import Result, Status
from attn_conformance.judge import judge_all
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.independence import data_of
from attn_conformance.measure.sections import sections
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BROKEN, Outcome

# The gradients of a loss on the output, and of one on the LSE. The judge takes each set as a whole.
_GRADIENT_SETS = (GRADIENTS, ("dq_lse", "dk_lse"))
_WHAT_TO_DO = "judge the kernel on tamer inputs too: smaller logits, -inf in place of a huge bias, or a wider dtype"
_MOST_LENGTHS_SHOWN = 6


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """The caller's autocast would narrow the judge's own products, and its autograd would record them."""
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        yield


def result_of(problem: Problem, answer: Answer) -> Result:
    has_key_gradients = len(problem.k) > 0 and not answer.main.keys().isdisjoint(("dk", "dv"))
    if not (len(problem.q) or has_key_gradients or answer.stops):
        return Result(Status.RIGHT, terms(problem), notes=("there are no queries, so the right results are empty",))

    bad = BadInputs(problem)
    if bad.notes and bad.only_hidden:
        # NaN in keys that no query sees matters only if a result shows it.
        result = result_of(bad.without_hidden(), answer)
        if result.status in (Status.RIGHT, Status.UNPROVEN):
            return result.with_notes(*(f"no query sees these: {note}" for note in bad.notes))
        if not at_the_limit(answer.main):  # the failure owes nothing to them
            return result
    return _result_beside(bad, problem, answer)


def _result_beside(bad: BadInputs, problem: Problem, answer: Answer) -> Result:
    """Judges all that neither a bad input nor an overflow reaches."""
    if bad.notes:
        parts = [*bad.untouched()]
    else:
        problem = replace(problem, data=data_of(problem))
        parts = [*sections(problem)]
    answer = _with_placeholders(problem, answer)
    may_overflow = "out" in problem.fp8 or at_the_limit(answer.main)
    too_large = overflows(problem, answer, parts) if may_overflow else {}
    excuses = (*bad.notes, *too_large.values())

    clauses = [clause for clause in clauses_for(answer) if not _is_spoilt(clause, too_large, answer)]
    if excuses:
        clauses = [clause for clause in clauses if not _sums_over_the_problem(clause)]
    clauses += [STEPS[STEP_NAMED[step]] for step in answer.stops]  # those to blame for a call that did not return
    findings = judge_all(problem, [answer], [*dict.fromkeys(clauses)], parts)[0] if clauses else {}

    call = terms(problem)
    is_wrong = any(finding.outcome in BROKEN for finding in findings.values())
    if excuses and is_wrong:
        return Result(Status.WRONG, call, findings, tuple(f"apart from that failure: {note}" for note in excuses))
    if excuses:
        return Result(Status.BAD_INPUTS if bad.notes else Status.OVERFLOW, call, notes=excuses)
    if is_wrong:
        return Result(Status.WRONG, call, findings)
    if findings and all(finding.outcome == Outcome.PASS for finding in findings.values()):
        return Result(Status.RIGHT, call, findings)
    return Result(Status.UNPROVEN, call, findings, (_WHAT_TO_DO,))


def clauses_for(answer: Answer) -> list[Clause]:
    """Those that the results at hand can show. The others need calls of their own."""
    clauses = [clause for clause, rule in RULES.items() if _can_show(answer, rule)]
    if "dq_lse" in answer.main and not answer.main["dv"].any():
        # Beside a loss on the LSE, the output's loss is a zero of our own. Only a user's dV could fail on it.
        clauses = [clause for clause in clauses if RULES[clause].needs != ("dq",)]
    return clauses


def _can_show(answer: Answer, rule: Rule) -> bool:
    has_results = {"out", *rule.needs} <= answer.main.keys()
    has_steps = all(step.main or step.name in answer.further for step in rule.steps)
    return has_results and has_steps and bool(rule.observed(answer))


def _sums_over_the_problem(clause: Clause) -> bool:
    """Whether it is on the gradient of an option, from which no sequence or head can be left out."""
    return clause.declared.of_one_feature and "backward" in clause.declared.needs


def _is_spoilt(clause: Clause, too_large: dict[str, str], answer: Answer) -> bool:
    """An overflow spreads, as NaN, to whatever is computed from it."""
    if not too_large:
        return False
    # A 16-bit LSE can overflow alone. If a float32 one does, so did the logits.
    lse_is_narrow = "lse" in answer.main and answer.main["lse"].itemsize == 2
    if "out" in too_large or ("lse" in too_large and not lse_is_narrow):
        return True
    needs = RULES[clause].needs
    return "dq" in needs or ("lse" in needs and "lse" in too_large)


def _with_placeholders(problem: Problem, answer: Answer) -> Answer:
    """The answer with the right values for each gradient that the user left out, since a diagnosis reads them all."""
    inputs = {"dq": problem.q, "dk": problem.k, "dv": problem.v}
    for losses, names in enumerate(_GRADIENT_SETS, 1):
        if answer.main.keys().isdisjoint(names):
            continue
        missing = [name for name in names if name not in answer.main]
        if not missing:
            continue
        placeholders = {name: torch.empty_like(inputs[name[:2]], dtype=torch.float64) for name in missing}
        for section in sections(problem):
            right = Expected(section).reference(answer.precision, losses).right
            for name, placeholder in placeholders.items():
                placeholder[section.tokens(name), section.heads(name)] = right[name]
        answer = replace(answer, main=answer.main | placeholders, placeholders=(*answer.placeholders, *missing))
    return answer


def terms(problem: Problem) -> str:
    """The problem's shapes and options, spelt like a case id."""
    d = problem.q.shape[2]
    dv = problem.v.shape[2]
    words = {"q": _lengths_words(problem.q_lens), "kv": _lengths_words(problem.kv_lens)}
    words["h"] = f"{problem.heads}/{problem.kv_heads}" if problem.group > 1 else str(problem.heads)
    words["d"] = str(d)
    if dv != d:
        words["dv"] = str(dv)
    words["dtype"] = dtype_name(problem.q.dtype)
    if len(problem.q_lens) != 1:
        words["b"] = str(len(problem.q_lens))

    options = dict(problem.options)
    align = options.pop("align")
    if options.pop("causal"):
        words["causal"] = align
    elif align == "tl":
        words["align"] = align
    if is_default_scale(options["scale"], d):
        del options["scale"]
    words |= {name: _option_words(value) for name, value in options.items() if value is not None}
    return ",".join(f"{key}={word}" for key, word in words.items())


def is_default_scale(scale: float, head_dim: int) -> bool:
    return abs(scale * head_dim**0.5 - 1) < 1e-9


def _lengths_words(lengths: tuple[int, ...]) -> str:
    if len(set(lengths)) <= 1:
        return str(max(lengths, default=0))
    words = "+".join(map(str, lengths[:_MOST_LENGTHS_SHOWN]))
    return f"{words}+..." if len(lengths) > _MOST_LENGTHS_SHOWN else words


def _option_words(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"[{'x'.join(map(str, value.shape))}]"
    if callable(value):
        return re.sub(r"\W+", "", getattr(value, "__name__", type(value).__name__))
    if isinstance(value, tuple):
        return ":".join("" if side is None else str(side) for side in value)
    return value if isinstance(value, str) else f"{value:g}"
