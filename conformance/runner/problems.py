"""What a worker makes of a case for one backend: its problem, the clauses that it exercises, and its variant."""

from collections.abc import Hashable
from dataclasses import replace

import torch

from attn_conformance.backends import extending
from attn_conformance.backends.base import Backend
from attn_conformance.backends.call import device_of
from attn_conformance.cases import Case, tensors
from attn_conformance.cases.problem import Data, Problem
from attn_conformance.cases.sampling import sampled
from attn_conformance.judge import exercised
from attn_conformance.measure.independence import score_mod_keeps_spread
from attn_conformance.measure.sections import sample_size
from attn_conformance.reports.clauses import Clause
from attn_conformance.runner.resources import is_large


def problem_for(backend: Backend, case: Case) -> Problem:
    device = device_of(backend)
    on_gpu = device.type == "cuda" and torch.cuda.is_available()
    large = is_large(case, on_gpu)
    problem = extending.extended(tensors.build(case, device if large and on_gpu else "cpu"), backend, case)
    with extending.blaming_extension(case):
        if case.extension and problem.data is Data.INDEPENDENT and not score_mod_keeps_spread(problem):
            problem = replace(problem, data=Data.UNKNOWN)
        return sampled(problem, sample_size(problem)) if large else problem


def clauses_of(problem: Problem, case: Case, asked: tuple[Clause, ...]) -> tuple[Clause, ...]:
    """`asked` was worked out without the case's extension, which can empty a row or give it keys."""
    if not case.extension or not asked:
        return asked
    with extending.blaming_extension(case):
        return tuple(exercised(problem, asked))


def variant_of(backend: Backend, case: Case) -> Hashable | None:
    """A kernel's `variant` need not know that it is compiled for each function."""
    variant = backend.variant(case)
    if variant is None or not case.has_functions:
        return variant
    return variant, case.mask_mod, case.score_mod, case.extension
