"""Makes backends of a candidate and the options that its caller gave."""

import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import partial, update_wrapper
from inspect import Parameter
from typing import Any

import torch

from attn_conformance.backends import function as functions
from attn_conformance.backends.base import Backend
from attn_conformance.backends.function import Kernel, kernel
from attn_conformance.backends.layouts import LAYOUTS
from attn_conformance.cases import features
from attn_conformance.cases.user_input import InputError, one_of
from attn_conformance.runner.stated_domain import StatedDomain

# The options of `@kernel` that say which cases a kernel takes.
_OF_THE_DOMAIN = frozenset(
    {"dtypes", "head_dims", "page_sizes", "heads", "length_multiple", "max_length", "self_attention", "always_causal"}
    | {"gqa", "latent", "e5m2", "head_scales", "freed_pages", "mask_ranks", "backward", "declines", "refuses"}
)
_declaring = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Demands:
    """What the caller says of the kernel."""

    options: Mapping[str, Any]  # of `@kernel`
    keywords: tuple[str, ...] = ()  # those that it must take
    lse: bool = False

    @property
    def state_a_domain(self) -> bool:
        stated = {name for name in self.options if name in _OF_THE_DOMAIN}
        if not self.options.get("backward"):  # which only asks for less
            stated.discard("backward")
        return bool(stated or self.keywords or self.lse)

    def check(self) -> None:
        """Raises an InputError for what is wrong whatever the kernel is."""
        kernel(**self.options)
        valid = {*features.BY_KEYWORD, *(name for layout in LAYOUTS.values() for name in layout.all_keywords)}
        for keyword in self.keywords:
            one_of("keyword", keyword, sorted(valid))


@dataclass(frozen=True)
class Function:
    """A kernel's function, and the options with which it was declared. Unlike a `Kernel`, it survives pickling."""

    function: Callable[..., Any]
    options: Mapping[str, Any]

    @classmethod
    def of(cls, made: Kernel) -> "Function":
        values = {option.name: getattr(made, option.name) for option in fields(made)}
        values["declines"] = values["declines"].args[0]  # without the layout's limits, which `Kernel` has added
        values["backward"] = values.pop("backward_on") or made.backward
        defaults = {option.name: option.default for option in fields(made)}
        options = {name: value for name, value in values.items() if value is not defaults.get(name, MISSING)}
        # As lists, for a generator that was given has been used up.
        for name in options.keys() & {"dtypes", "head_dims", "page_sizes", "heads"}:
            options[name] = list(getattr(made.capabilities, name))
        return cls(options.pop("function"), options)


Candidate = Function | Backend


def candidates_of(given: object) -> list[Candidate]:
    """A function that `@kernel` has declared under several names is several candidates."""
    if inspect.isclass(given) and issubclass(given, Backend):
        return [given()]
    if isinstance(given, Kernel):
        return [Function.of(given)]
    if isinstance(given, Backend):
        return [given]
    if not callable(given):
        raise InputError(f"the kernel must be a function, a Backend or a file's path, not {type(given).__name__}")
    if isinstance(given, torch.nn.Module):  # whose own signature names no keyword
        return [Function(update_wrapper(partial(given), given.forward), {})]
    with _declaring:
        latest = {made.name: made for made in functions.declared if made.function is given}
    return [*map(Function.of, latest.values())] or [Function(given, {})]


def backend_of(candidate: Candidate, demands: Demands) -> Backend:
    if not demands.state_a_domain:
        return _with_options(candidate, demands.options)
    of_the_domain = {name: value for name, value in demands.options.items() if name in _OF_THE_DOMAIN}
    others = {name: value for name, value in demands.options.items() if name not in _OF_THE_DOMAIN}
    # A plain function has said nothing of itself, so these only tell how it is to be called.
    inherited = {name: value for name, value in of_the_domain.items() if _is_left_unsaid(candidate, name)}
    own = _with_options(candidate, others | inherited)
    stated = _stated(own, of_the_domain, demands.keywords)
    if "backward" in of_the_domain:
        own = own.with_options(backward=stated.backward, differentiates=stated.differentiates)
    domain = StatedDomain(own=own, stated=stated, needs_lse=demands.lse or "lse_base" in demands.options)
    # These are all that can keep a case from a kernel, or excuse it from showing evidence.
    limits = {name: getattr(stated, name) for name in ("capabilities", "declines", "scratch_bytes", "about")}
    if "extensions" not in demands.options:  # its own may add cases, and may not take the place of any
        limits["required_arguments"] = ()
    return own.with_options(stated_domain=domain, **limits)


def _is_left_unsaid(candidate: Candidate, option: str) -> bool:
    return isinstance(candidate, Function) and option not in candidate.options


def _with_options(candidate: Candidate, options: Mapping[str, Any]) -> Backend:
    if isinstance(candidate, Function):
        return _kernel(candidate.function, {"name": _name_of(candidate.function), **candidate.options, **options})
    changed = candidate.with_options(**options)
    if not hasattr(changed, "name"):
        changed.name = type(candidate).__name__
    changed.check_options()
    return changed


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _kernel(function: Callable[..., Any], options: Mapping[str, Any]) -> Kernel:
    """What `@kernel` makes, without leaving it among those that have been declared."""
    with _declaring:
        kernel(function, **options)
        made = next(each for each in reversed(functions.declared) if each.function is function)
        functions.declared.remove(made)
    return made


def _stated(own: Backend, options: Mapping[str, Any], keywords: Iterable[str]) -> Kernel:
    """A kernel that takes all that the caller has stated. It is asked what it takes, and never called."""
    layout = LAYOUTS[own.layout]
    names = dict.fromkeys([*_keywords_of(own), *keywords])
    parameters = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("ab" if layout.merges else "qkv")]
    parameters += [Parameter(name, Parameter.KEYWORD_ONLY) for name in names]

    def never_called() -> None:
        raise AssertionError

    vars(never_called)["__signature__"] = inspect.Signature(parameters)
    align = "br" if "br" in own.capabilities.features else "tl"
    as_own: dict[str, Any] = {"name": own.name, "layout": own.layout, "align": align, "extensions": own.extensions}
    as_own |= {"device": own.device, "kv_format": own.kv_format, "ranks": own.ranks, "split": own.split}
    return _kernel(never_called, {**as_own, **options})


def _keywords_of(backend: Backend) -> Iterable[str]:
    """A subclass of `Backend` is given every keyword, so its features say which it heeds."""
    if isinstance(backend, Kernel) or not backend.keywords:
        return backend.keywords
    taken = backend.capabilities.features
    layout = LAYOUTS[backend.layout]
    names = list(layout.keywords)
    for word, group in layout.extras.items():
        if word in taken:
            names += group
    for feature in features.ALL:
        needed = feature.words.keys() - feature.unlocks.values()
        if needed and needed <= taken:
            names += [name for name in feature.keywords if feature.unlocks.get(name, next(iter(needed))) in taken]
    return names
