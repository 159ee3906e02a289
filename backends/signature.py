"""Reads from a function's signature which keywords it takes. A keyword's name always means that keyword."""

import inspect
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from functools import partial
from inspect import Parameter
from typing import Any

from attn_conformance.backends.layouts import LAYOUTS, Layout
from attn_conformance.cases import features
from attn_conformance.cases.user_input import InputError, unknown

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_PLACEMENT_GROUPS = [group for layout in LAYOUTS.values() for group in layout.extras.values()]
KEYWORDS = {*features.BY_KEYWORD, *(name for layout in LAYOUTS.values() for name in layout.all_keywords)}
_IF_YOUR_OWN = "if it is a parameter of the kernel's own, give it another name"

# What other libraries call the keywords. Left to its default, such a parameter would go untested.
_OTHER_NAMES = {name: feature.keywords[0] for feature in features.ALL for name in feature.other_names}

# See `Feature.off_defaults`.
_OFF_DEFAULTS: dict[str, tuple[int, ...]] = {name: (0,) for group in _PLACEMENT_GROUPS for name in group}
# The keywords that a kernel must name along with each.
_COMPANIONS = {name: group for group in _PLACEMENT_GROUPS for name in group}
for _feature in features.ALL:
    _OFF_DEFAULTS.update(_feature.off_defaults)
    _COMPANIONS.update(_feature.companions)


def takes_arguments(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def read_keywords(function: Callable[..., Any], layout: Layout, *, extended: bool = False) -> dict[str, Parameter]:
    """The parameters of `function` that are keywords of the suite. Raises an InputError for one that is a mistake.

    The other parameters of an `extended` function may be its extensions' to give, so `check_own` looks at those later.
    """
    if layout.merges:
        if not takes_arguments(function, 2):
            raise InputError('layout="states" calls it with outs and lses, and nothing else')
        return {}

    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        raise InputError("its parameters cannot be read; call it from a Python function that names them") from None
    if sum(parameter.kind in _POSITIONAL for parameter in parameters) < 3:
        raise InputError("it must take q, k and v as its first three parameters")
    further = parameters[3:]
    if len(further) == 1 and further[0].kind == Parameter.VAR_KEYWORD:
        raise InputError(f"name each keyword that it supports; **{further[0].name} names none")

    named = {parameter.name: parameter for parameter in further if parameter.kind not in _VARIADIC}
    valid = [*features.BY_KEYWORD, *layout.all_keywords]
    keywords = {name: parameter for name, parameter in named.items() if name in valid}
    for parameter in keywords.values():
        _check_keyword(parameter, named)
    if not extended:
        check_own(function, layout)
    return keywords


def own_parameters(function: Callable[..., Any], layout: Layout) -> dict[str, Parameter]:
    """Those after q, k and v that are no keywords of the suite, and that no `partial` has bound."""
    others = {*features.BY_KEYWORD, *layout.all_keywords, *(function.keywords if isinstance(function, partial) else ())}
    further = list(inspect.signature(function).parameters.values())[3:]
    return {each.name: each for each in further if each.kind not in _VARIADIC and each.name not in others}


def takes_own(function: Callable[..., Any], layout: Layout, name: str) -> bool:
    """Whether it takes an argument of this name that is no keyword of the suite."""
    parameters = inspect.signature(function).parameters
    if name in parameters:
        return name in own_parameters(function, layout)
    return name not in KEYWORDS and any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def check_own(function: Callable[..., Any], layout: Layout, *, given: Collection[str] = ()) -> None:
    """`given` are the names that an extension has given an argument for."""
    named = inspect.signature(function).parameters
    valid = [*features.BY_KEYWORD, *layout.all_keywords]
    for name, parameter in own_parameters(function, layout).items():
        if name not in given:
            _check_own_parameter(parameter, named, valid)


def own_ways_to_say_off(keywords: Mapping[str, Parameter]) -> frozenset[str]:
    """The keywords that have a default such as `dropout_p=0.0`. The function may not understand None for those."""
    ambiguous = keywords.keys() & _OFF_DEFAULTS.keys()
    return frozenset(name for name in ambiguous if _has_a_value(keywords[name]))


def _has_a_value(parameter: Parameter) -> bool:
    return parameter.default is not None and parameter.default is not Parameter.empty


def _could_be(keyword: str, parameter: Parameter) -> bool:
    """False where the default shows that the parameter means something else, as `chunk=64` does for a tile size."""
    if keyword not in _OFF_DEFAULTS or not _has_a_value(parameter):
        return True
    return isinstance(parameter.default, int | float) and parameter.default in _OFF_DEFAULTS[keyword]


def _check_keyword(parameter: Parameter, named: Collection[str]) -> None:
    name = parameter.name
    if not _could_be(name, parameter):
        raise InputError(
            f"{name} is a keyword of the suite, and its default of {parameter.default!r} does not turn it off;"
            f" make the default None, or {_IF_YOUR_OWN}"
        )
    for companion in _COMPANIONS.get(name, ()):
        if companion not in named:
            raise InputError(f"the keyword {name} needs the keyword {companion} too; {_IF_YOUR_OWN}")


def _check_own_parameter(parameter: Parameter, named: Collection[str], valid: list[str]) -> None:
    """A parameter with a default is the function's own business, unless it looks like a keyword gone wrong."""
    name = parameter.name
    for layout in LAYOUTS.values():
        if name in layout.all_keywords:
            raise InputError(f'the keyword {name} needs layout="{layout.name}"; {_IF_YOUR_OWN}')
    meant = _OTHER_NAMES.get(name)
    if meant and meant not in named:
        raise InputError(f"unknown keyword {name!r}; did you mean {meant!r}?")
    possible = [keyword for keyword in valid if _could_be(keyword, parameter)]
    if parameter.default is Parameter.empty or get_close_matches(name, possible, cutoff=0.7):
        raise unknown("keyword", name, possible)
