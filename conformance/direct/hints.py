"""When a user's tensors fail, tries whether they were only described wrongly."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from attn_conformance.cases import features
from attn_conformance.cases.fields import dtype_name
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.clauses import RULES
from attn_conformance.direct.judging import clauses_for
from attn_conformance.direct.keywords import IN_THE_DTYPE, Given, tidied
from attn_conformance.direct.problems import read
from attn_conformance.measure import narrow_scores
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.declarations import Options, alternatives, spelt
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.independence import data_of
from attn_conformance.measure.sections import sections

_GLANCE = 48  # queries of each sequence, which rule out most alternatives


def hints(given: Given) -> Iterator[str]:
    tidy = tidied(given)
    if dtype := narrower_dtype(tidy):
        yield f"hint: every value is exact in {dtype_name(dtype)}, and passes as that; give the tensors with no cast"
        return
    positional = (tidy.get(keyword, False) for keyword, feature in features.BY_KEYWORD.items() if feature.positional)
    align = tidy["align"] if any(value is not False for value in positional) else None
    lse_base = tidy["lse_base"] if "lse" in tidy else None
    for options in alternatives(tidy["layout"], align, lse_base, tidy["precision"]):
        if _mends(tidy, options):
            yield f"hint: these tensors pass with {spelt(options)}; give that if it is what the kernel means to do"
            return
    for align in () if tidy.get("causal") else dict.fromkeys((tidy["align"], "br", "tl")):
        if _mends({**tidy, "causal": True}, options := {"align": align} if align != tidy["align"] else {}):
            yield f"hint: these tensors pass with {' and '.join(filter(None, ('causal=True', spelt(options))))}"
            return


def narrower_dtype(given: Given) -> torch.dtype | None:
    """The 16-bit dtype that float32 tensors seem to have been widened from, if they are right in it."""
    own = {name: given[name] for name in IN_THE_DTYPE if given.get(name) is not None}
    for dtype in (torch.bfloat16, torch.float16) if own["q"].dtype == torch.float32 else ():
        if all(torch.equal(x.to(dtype).float(), x) for x in own.values() if x.dtype == torch.float32):
            narrow = {name: x.to(dtype) for name, x in own.items() if x.dtype == torch.float32}
            return dtype if _passes(*read({**given, **narrow})) else None
    return None


def _mends(given: Given, options: Options) -> bool:
    try:
        problem, answer = read({**given, **options})
    except InputError:
        return False
    if "precision" in options and (options["precision"] == "tf32") != (problem.q.dtype == torch.float32):
        return False
    glance = replace(problem, sample=_GLANCE, dout=None, dlse=None)
    forward = replace(answer, main={name: x for name, x in answer.main.items() if name in ("out", "lse")})
    # A wider budget lets real faults through too, so a precision is offered only where the errors bear it out.
    if "precision" in options and not any(
        map(narrow_scores.diagnose, _comparisons(glance, replace(forward, precision="fp32")))
    ):
        return False
    return _passes(glance, forward) and _passes(replace(problem, data=data_of(problem)), answer)


def _comparisons(problem: Problem, answer: Answer) -> Iterator[Comparison]:
    return (Comparison(Expected(section), answer) for section in sections(problem))


def _passes(problem: Problem, answer: Answer) -> bool:
    """Stops at the first error, and looks for no cause."""
    gradients = answer.main.keys() >= {"dq", "dk", "dv"} and len(answer.main.keys() & {"dq_lse", "dk_lse"}) != 1
    if not gradients:
        answer = replace(answer, main={name: x for name, x in answer.main.items() if name in ("out", "lse")})
    rules = [RULES[clause] for clause in clauses_for(answer)]
    return not any(
        rule.applies(comparison.expected) and rule.measure(comparison).miss
        for comparison in _comparisons(problem, answer)
        for rule in rules
    )
