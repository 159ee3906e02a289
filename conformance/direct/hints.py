"""When a user's tensors fail, tries whether they were only described wrongly."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch

from attn_conformance.cases import features
from attn_conformance.cases.fields import dtype_name
from attn_conformance.cases.problem import GRADIENTS, Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.clauses import RULES
from attn_conformance.direct.judging import clauses_for, undisturbed
from attn_conformance.direct.keywords import IN_THE_DTYPE, Given, tidied
from attn_conformance.direct.problems import read
from attn_conformance.measure import int8_signs, narrow_scores
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.declarations import Options, alternatives, spelt
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.independence import data_of
from attn_conformance.measure.sections import sections

_GLANCE = 48  # queries of each sequence, which rule out most alternatives


def hint_for(given: Given) -> str | None:
    tidy = tidied(given)
    if dtype := narrower_dtype(tidy):
        return f"hint: every value is exact in {dtype_name(dtype)}, and passes as that; give the tensors with no cast"
    align = tidy["align"] if _depends_on_position(tidy) else None
    lse_base = tidy["lse_base"] if "lse" in tidy else None
    for options in alternatives(tidy["layout"], align, lse_base, tidy["precision"]):
        if _is_mended_by(options, tidy):
            return f"hint: these tensors pass with {spelt(options)}; give that if it is what the kernel means to do"
    if tidy.get("causal"):
        return None
    causal = {**tidy, "causal": True}
    if passes_as(causal):
        return "hint: these tensors pass with causal=True"
    other_alignment = {"align": "tl" if tidy["align"] == "br" else "br"}
    if passes_as(causal | other_alignment):
        return f"hint: these tensors pass with causal=True and {spelt(other_alignment)}"
    return None


def _depends_on_position(tidy: Given) -> bool:
    keywords = [keyword for keyword, feature in features.BY_KEYWORD.items() if feature.positional]
    return any(tidy.get(keyword, False) is not False for keyword in keywords)


def narrower_dtype(given: Given) -> torch.dtype | None:
    """The 16-bit dtype that float32 tensors seem to have been widened from, if they are right in it."""
    if given["q"].dtype != torch.float32 or given.get("kv_format") is not None:
        return None
    tensors = {name: given[name] for name in IN_THE_DTYPE if given.get(name) is not None}
    wide = {name: tensor for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(tensor.to(dtype).float(), tensor) for tensor in wide.values()):
            narrow = {name: tensor.to(dtype) for name, tensor in wide.items()}
            return dtype if _passes(*read({**given, **narrow})) else None
    return None


def passes_as(given: Given) -> bool:
    """Whether no error shows when the call is described so."""
    try:
        problem, answer = read(given)
    except InputError:
        return False
    with undisturbed(problem.q.device):
        if not _passes(_at_a_glance(problem), _forward_only(answer)):
            return False
        return _passes(replace(problem, data=data_of(problem)), answer)


def _is_mended_by(options: Options, tidy: Given) -> bool:
    described = {**tidy, **options}
    if "precision" in options and not _shows_narrow_scores(described):
        return False
    return passes_as(described)


def _shows_narrow_scores(given: Given) -> bool:
    """A wider budget lets real faults through too, so a precision is offered only where the errors bear it out."""
    try:
        problem, answer = read(given)
    except InputError:
        return False
    strict = replace(_forward_only(answer), precision="fp32")
    if given["precision"] == "int8":
        return any(map(int8_signs.diagnose, islice(_comparisons(_at_a_glance(problem), strict), 2)))
    if (given["precision"] == "tf32") != (problem.dtype == torch.float32):
        return False
    return any(map(narrow_scores.diagnose, _comparisons(_at_a_glance(problem), strict)))


def _at_a_glance(problem: Problem) -> Problem:
    return replace(problem, sample=_GLANCE, dout=None, dlse=None)


def _forward_only(answer: Answer) -> Answer:
    main = {name: result for name, result in answer.main.items() if name in ("out", "lse")}
    return replace(answer, main=main)


def _comparisons(problem: Problem, answer: Answer) -> Iterator[Comparison]:
    return (Comparison(Expected(section), answer) for section in sections(problem))


def _passes(problem: Problem, answer: Answer) -> bool:
    """Stops at the first error, and looks for no cause."""
    lacks_a_gradient = not answer.main.keys() >= {*GRADIENTS} or ("dq_lse" in answer.main) != ("dk_lse" in answer.main)
    if lacks_a_gradient:
        answer = _forward_only(answer)
    rules = [RULES[clause] for clause in clauses_for(answer)]
    for comparison in _comparisons(problem, answer):
        if any(rule.applies(comparison.expected) and rule.measure(comparison).miss for rule in rules):
            return False
    return True
