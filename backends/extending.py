"""Calls a kernel's extensions, and checks what they give. A fault in one is an InputError, and never the kernel's."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from attn_conformance.backends import signature
from attn_conformance.backends.base import Backend
from attn_conformance.backends.extension import Extension
from attn_conformance.backends.layouts import LAYOUTS
from attn_conformance.cases import Case
from attn_conformance.cases.features.mods import extension_name
from attn_conformance.cases.mod_checks import FUNCTIONS, blaming, evaluated, try_functions
from attn_conformance.cases.patterns import PATTERNS
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError

Maker = Callable[[Case, Random], Extension | None]

_CHECKED_AHEAD = 8  # cases of each extension. The others are checked in their turn
_SEQUENCES_COMPARED = 3
_ROWS_COMPARED = 16
_UNHIDES = "a score_mod may make a number of a bias's -inf, so either answer could be right"


def by_name(makers: Iterable[Any]) -> dict[str, Maker]:
    """Each under the name that case ids give it."""
    named: dict[str, Maker] = {}
    for maker in makers:
        if isinstance(maker, Extension | type) or not signature.takes_arguments(maker, 2):
            raise InputError(f"extensions takes functions of (case, rng) that return an Extension, not {maker!r}")
        own = getattr(maker, "__name__", None) or getattr(
            maker.func if isinstance(maker, partial) else maker, "__name__", ""
        )
        try:
            name = extension_name(own)
        except ValueError:
            raise InputError(f"an extension is known by its name, so define it with def; one is {maker!r}") from None
        if name in named:
            raise InputError(f"two extensions are called {name}; give each function a __name__ of its own")
        named[name] = maker
    return named


@contextmanager
def blaming_extension(case: Case) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not case.extension:
            raise
        raise InputError(f"the extension {case.extension} is at fault on {case}: {error}") from None


def _made(backend: Backend, case: Case) -> Extension | None:
    maker = backend.extensions[backend.capabilities.extensions.index(str(case.extension))]
    with blaming("it"):
        made = maker(case, Random(case.id))
    if made is None:
        return None
    if not isinstance(made, Extension):
        raise InputError(
            f"it must return an Extension, or None where the case does not suit; not {type(made).__name__}"
        )
    if not isinstance(made.arguments, Mapping) or not all(isinstance(name, str) for name in made.arguments):
        raise InputError("its arguments must be a dict, by the names of the kernel's keywords")
    return made


def why_not(backend: Backend, case: Case) -> str | None:
    if case.score_mod and case.bias in PATTERNS:
        return _UNHIDES
    if not case.extension:
        return "runs only with an extension" if backend.required_arguments else None
    with blaming_extension(case):
        made = _made(backend, case)
    if made is None:
        return f"its extension {case.extension} does not suit the case"
    if made.score_mod and case.dropout:
        return "what dropout keeps cannot be read back under a score_mod"
    if made.score_mod and case.bias in PATTERNS:
        return _UNHIDES
    if made.also_visible and case.freed:
        return "its extension may open keys whose pages the window has freed"
    return None


@lru_cache(maxsize=4)
def _checked(backend: Backend, case: Case) -> Extension:
    with blaming_extension(case):
        made = _made(backend, case)
        again = _made(backend, case)
        if made is not None and again is not None:
            _check_names(backend, made.arguments)
            try_functions(made._asdict(), case.q, case.kv, heads=case.heads, device=torch.device("cpu"))
            if _are_equal(_observed(made, case), _observed(again, case)):
                return made
        raise InputError("it gives something else each time; draw only from rng, and seed torch's generator from that")


def _check_names(backend: Backend, arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        if name not in backend.keywords and not signature.takes_own(backend.function, LAYOUTS[backend.layout], name):
            raise InputError(f"it gives the argument {name!r}, which is no keyword of {backend.name}")
    for name in backend.required_arguments:
        if name not in arguments:
            raise InputError(f"it gives no argument {name!r}, which {backend.name} has no default for")


def _observed(made: Extension, case: Case) -> Any:
    """Its arguments, and the values of its functions on some rows."""
    values = []
    live = (n for n in range(case.batch) if case.q[n] and case.kv[n])
    for n in islice(live, _SEQUENCES_COMPARED):
        rows = torch.linspace(0, case.q[n] - 1, min(case.q[n], _ROWS_COMPARED)).long()
        indices = (torch.tensor([n]), torch.arange(case.heads), rows, torch.arange(case.kv[n]))
        for name in FUNCTIONS:
            if (function := getattr(made, name)) is not None:
                scores = [torch.full((), 0.75, dtype=torch.float64)] if name == "score_mod" else []
                with torch.no_grad():
                    values.append(evaluated(name, function, *scores, *indices))
    return dict(made.arguments), values


def _are_equal(first: Any, second: Any) -> bool:
    leaves, shape = tree_flatten(first)
    others, other_shape = tree_flatten(second)
    return shape == other_shape and all(map(_is_equal, leaves, others))


def _is_equal(first: Any, second: Any) -> bool:
    """An object of any other kind, such as a function, cannot be compared."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor | np.ndarray):
        return first.shape == second.shape and bool(((first == second) | (first != first) & (second != second)).all())
    return not isinstance(first, int | float | str | np.generic) or repr(first) == repr(second)


def extended(problem: Problem, backend: Backend, case: Case) -> Problem:
    """The case's problem, with what its extension adds, if it has one."""
    if not case.extension:
        return problem
    made = _checked(backend, case)
    functions = {name: getattr(made, name) for name in FUNCTIONS}
    options = {**problem.options, **functions, "extension": case.extension}
    return replace(problem, options=options, arguments=made.arguments)


def check_all(backend: Backend, cases: Mapping[str, Sequence[Case]]) -> None:
    """Tries each extension on some of its cases. A parameter that none gives is then held to the usual rules."""
    given: set[str] = set()
    for own in cases.values():
        for case in own[:: max(1, len(own) // _CHECKED_AHEAD)]:
            given.update(_checked(backend, case).arguments)
    if cases and all(cases.values()):
        signature.check_own(backend.function, LAYOUTS[backend.layout], given=given)
