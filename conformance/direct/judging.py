"""Judges a problem and an answer that came from a user, and says whose fault a failure is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attn_conformance.cases.fields import dtype_name
from attn_conformance.cases.problem import GRADIENTS, Problem
from attn_conformance.clauses import RULES
from attn_conformance.direct import bad_inputs
from attn_conformance.direct.result import Result, Status
from attn_conformance.judge import judge_all
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.findings import Findings
from attn_conformance.measure.independence import data_of
from attn_conformance.measure.sections import Section, sections
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BROKEN

# The clauses that one call's tensors can show. The others need calls of their own.
OF_VALUES = (Clause.OUTPUT, Clause.LSE, Clause.GRAD, Clause.LSE_GRAD, Clause.LEARNED_GRAD)
CLAUSES = (Clause.EMPTY_OUTPUT, Clause.EMPTY_LSE, Clause.EMPTY_GRAD, *OF_VALUES, Clause.CACHE)


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """The caller's autocast would narrow the judge's own products, and its autograd would record them."""
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        yield


def clauses_for(answer: Answer) -> list[Clause]:
    able = [clause for clause in CLAUSES if {"out", *RULES[clause].needs} <= answer.main.keys()]
    able = [clause for clause in able if RULES[clause].observed(answer)]
    # Beside a loss on the LSE, the gradients of the output's loss are zeros of our own.
    return [c for c in able if c not in (Clause.GRAD, Clause.EMPTY_GRAD)] if Clause.LSE_GRAD in able else able


def result_of(problem: Problem, answer: Answer) -> Result:
    call = terms(problem)
    if not len(problem.q) + len(problem.k) * answer.losses:
        return Result(Status.UNPROVEN, call, notes=("there are no queries, so there is nothing to judge",))
    bad = bad_inputs.BadInputs(problem)
    if bad.notes and bad.only_hidden:
        if (result := result_of(bad.without_hidden(), answer)).ok:
            return replace(result, notes=(*result.notes, *(f"no query sees these: {note}" for note in bad.notes)))
        if not bad_inputs.at_the_limit(answer.main):  # the failure owes nothing to them
            return result
    problem = problem if bad.notes else replace(problem, data=data_of(problem))
    parts = [*(bad.untouched() if bad.notes else sections(problem))]
    answer = _completed(problem, answer)
    may_overflow = "out" in problem.fp8 or bad_inputs.at_the_limit(answer.main)
    too_large = bad_inputs.overflows(problem, answer, parts) if may_overflow else {}
    clauses = [clause for clause in clauses_for(answer) if not _spoilt(clause, too_large, answer)]
    # That gradient sums over the whole problem, so no part of it can be left out.
    clauses = [clause for clause in clauses if clause != Clause.LEARNED_GRAD or not (bad.notes or too_large)]
    clauses += [Clause.COMPLETES] * bool(answer.stops)
    findings = judge_all(problem, [answer], clauses, parts)[0] if clauses else {}
    notes = [*bad.notes, *too_large.values()]
    if any(finding.outcome in BROKEN for finding in findings.values()):
        status = Status.WRONG
        notes = [f"apart from that failure: {note}" for note in notes]
    elif notes:
        status = Status.BAD_INPUTS if bad.notes else Status.OVERFLOW
        findings = {}
    else:
        notes = [*_too_wide(problem, clauses, findings)]
        status = Status.UNPROVEN if notes else Status.RIGHT
    return Result(status, call, findings, tuple(notes))


def _spoilt(clause: Clause, too_large: dict[str, str], answer: Answer) -> bool:
    """An overflow spreads, as NaN, to whatever is computed from it."""
    own_lse = "lse" in answer.main and answer.main["lse"].itemsize == 2
    if "out" in too_large or ("lse" in too_large and not own_lse):
        return True
    needs = RULES[clause].needs
    return bool(too_large) and ("dq" in needs or ("lse" in needs and "lse" in too_large))


def _too_wide(problem: Problem, clauses: list[Clause], findings: Findings) -> Iterator[str]:
    silent = [clause for clause in clauses if clause in OF_VALUES and clause not in findings]
    for clause in silent if silent and Expected(Section.whole(problem)).any_live else ():
        yield f"`{clause}` gets no verdict: on these inputs the budget is too wide to prove anything; zeros would pass"


def _completed(problem: Problem, answer: Answer) -> Answer:
    """With the right values in place of the gradients that the user left out, as the judge takes them together."""
    for losses, names in enumerate((GRADIENTS, ("dq_lse", "dk_lse")), 1):
        missing = [name for name in names if name not in answer.main]
        if 0 < len(missing) < len(names):
            filled = {name: torch.empty_like(getattr(problem, name[1]), dtype=torch.float64) for name in missing}
            for section in sections(problem):
                right = Expected(section).reference(answer.precision, losses).right
                for name, x in filled.items():
                    x[section.tokens(name), section.heads(name)] = right[name]
            answer = replace(answer, main=answer.main | filled)
    return answer


def terms(problem: Problem) -> str:
    """Spelt like a case id."""

    def lengths(each: tuple[int, ...]) -> str:
        shown = each[:1] if len(set(each)) == 1 else each[:6]
        return "+".join(map(str, shown or (0,))) + "+..." * (1 < len(shown) < len(each))

    def value(x: Any) -> str:
        if isinstance(x, Tensor):
            return f"[{'x'.join(map(str, x.shape))}]"
        if isinstance(x, tuple):
            return ":".join("" if side is None else str(side) for side in x)
        return f"{x:g}"

    d = problem.q.shape[2]
    dv = problem.v.shape[2]
    options = dict(problem.options)
    words = {"q": lengths(problem.q_lens), "kv": lengths(problem.kv_lens)}
    words["h"] = f"{problem.heads}{f'/{problem.kv_heads}' * (problem.group > 1)}"
    words |= {"d": str(d), **({"dv": str(dv)} if dv != d else {}), "dtype": dtype_name(problem.q.dtype)}
    words |= {"b": str(len(problem.q_lens))} if len(problem.q_lens) != 1 else {}
    align = options.pop("align")
    words |= {"causal": align} if options.pop("causal") else {"align": align} if align == "tl" else {}
    if abs(options["scale"] * d**0.5 - 1) < 1e-9:
        del options["scale"]
    words |= {name: value(x) for name, x in options.items() if x is not None}
    return ",".join(f"{key}={word}" for key, word in words.items())
