"""Fits a selection to a backend. It runs in the backend's worker, because only there can the kernel be asked."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import cast

from attn_conformance.backends import extending
from attn_conformance.backends.base import Backend
from attn_conformance.backends.call import Call, device_of, layout_of
from attn_conformance.backends.function import Kernel
from attn_conformance.backends.limits import why_not
from attn_conformance.backends.memory import finish_on_device
from attn_conformance.cases import Capabilities, Case, domain_search, tensors
from attn_conformance.cases.capabilities import BASIC, FEATURES
from attn_conformance.cases.crossing import Crossing, cross, with_extension
from attn_conformance.cases.few_variants import on_few_variants
from attn_conformance.cases.kv_formats import CUSTOM
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.tailoring import Tailored, Target, Wanted, tailor
from attn_conformance.cases.variant_axes import triton_variant
from attn_conformance.reports.records import DECLINED, Outcome
from attn_conformance.runner import ranks, stated_domain
from attn_conformance.runner.compiling import Launches, triton_launches_skipped
from attn_conformance.runner.exceptions import classify
from attn_conformance.runner.problems import variant_of

# A kernel has these without naming them, and may decline them without contradicting itself.
_IMPLIED = BASIC | {"lookahead", "br", "tl", "learned", "rank", "graph", "extension"}


@dataclass(frozen=True)
class Fit:
    domain: Capabilities  # as declared, less what the kernel was found to decline
    tailored: Tailored
    declares: tuple[str, ...]
    compiles: bool  # on demand, as it declares or was seen to
    likeness: Hashable | None = None  # equal for kernels that get the same cases; None where that cannot be told


class DeviceSpoilt(Exception):
    """A probe left the process unusable."""


def fit_backend(
    backend: Backend,
    tiers: Sequence[Sequence[Wanted]],
    *,
    may_call: bool,
    fatal: Collection[str],
    announce: Callable[[Case | None], None],
    few_variants: bool = False,
) -> Fit:
    """`announce` hears each case before the kernel is called on it, and None after. `fatal` ids are not tried again."""
    # The built-in adapters state their limits, and what they raise depends on more than a search would vary.
    calls = may_call and backend.about.library is None and not layout_of(backend).merges
    on_gpu = device_of(backend).type != "cpu"
    if stated_domain.binds(backend) and not on_gpu:  # there is nothing to learn, not even whether it uses Triton
        calls = False
    declined_in_a_call = False

    def takes(case: Case) -> bool:
        nonlocal declined_in_a_call
        case = _as_given(backend, case)
        if why_not(backend, case):
            return False
        if not calls or case.id in fatal:
            return True
        announce(case)
        declined = _declines_in_the_call(backend, case)
        announce(None)
        declined_in_a_call |= declined
        return not declined

    with triton_launches_skipped() if calls and on_gpu else nullcontext(Launches()) as launches:
        domain = domain_search.learn(_declared(backend), takes)
    target = Target(
        domain=domain,
        why_not=lambda case: why_not(backend, _as_given(backend, case)),
        on_gpu=on_gpu,
        lists_count=backend.about.library is None,
        in_doubt=declined_in_a_call,
        most_variants=backend.about.library.gate_variants if backend.about.library else None,
        variant=partial(variant_of, backend) if backend.compiles else None,
    )
    tailored = tailor(tiers, target)
    if few_variants:
        tailored = on_few_variants([each for tier in tiers for each in tier], tailored, target)
    if backend.ranks:
        ranks.add_edges(backend, tiers, tailored, target)
    compiles = backend.compiles or launches.count > 0
    if backend.extensions:
        variant = target.variant or (triton_variant if compiles else None)
        _cross(backend, tiers, tailored, variant=variant, few_variants=few_variants)
    return Fit(
        domain=domain,
        tailored=tailored,
        declares=declarations(backend, domain),
        compiles=compiles,
        likeness=_likeness(backend, target),
    )


def _as_given(backend: Backend, case: Case) -> Case:
    """A kernel that cannot do without an extension takes a case if it does so with any."""
    if not backend.required_arguments or case.extension:
        return case
    with_each = (with_extension(case, name) for name in backend.capabilities.extensions)
    return next((each for each in with_each if each and not why_not(backend, each)), case)


def _cross(
    backend: Backend,
    tiers: Sequence[Sequence[Wanted]],
    tailored: Tailored,
    *,
    variant: Callable[[Case], Hashable] | None,
    few_variants: bool,
) -> None:
    """Adds the extensions' cases. A fault in an extension is found here, before the kernel is called with it."""
    crossing = Crossing(
        lambda case: not why_not(backend, case), variant, few_variants, bool(backend.required_arguments)
    )
    crossed = cross(tiers, tailored, backend.capabilities.extensions, crossing)
    extending.check_all(backend, crossed)


def _likeness(backend: Backend, target: Target) -> Hashable | None:
    """All that fitting reads of a kernel, unless some of that is a function of the user's."""
    stated = stated_domain.as_stated(backend)
    if not (isinstance(backend, Kernel) and isinstance(stated, Kernel)) or backend.about.library or backend.extensions:
        return None
    if CUSTOM in backend.capabilities.kv_formats or backend.ranks:
        return None
    own_declines = cast(partial[str], stated.declines).args[0]
    if own_declines is not Kernel.declines or backend.backward_on or stated.backward_on or backend.compiles:
        return None
    declared = (backend.capabilities, backend.layout, stated.keywords, backend.precision, backend.backward)
    return declared, device_of(backend).type, target.domain, target.in_doubt


def _declared(backend: Backend) -> Capabilities:
    declared = backend.capabilities
    if layout_of(backend).merges:
        return replace(declared, always=(*declared.always, ("parts", None)))
    return declared


@lru_cache(maxsize=16)
def _probe(case: Case) -> Problem:
    """Most kernels get the same few. A call has its own copy of the tensors."""
    return tensors.build(case)


def _declines_in_the_call(backend: Backend, case: Case) -> bool:
    """A kernel that fails on a case has taken it. The run will report that."""
    problem = extending.extended(_probe(case), backend, case)
    try:
        call = Call(backend, case, problem)
        call.attend()
        if call.out.is_cuda:
            finish_on_device()
    except BaseException as error:
        outcome = classify(error, backend, case).outcome
        if outcome == Outcome.CRASH:
            raise DeviceSpoilt(case.id) from error
        return outcome in DECLINED and not stated_domain.binds(backend)
    return False


def declarations(backend: Backend, domain: Capabilities) -> tuple[str, ...]:
    """What a user's kernel says it supports, for the gate to demand evidence of: selector terms, and "backward".

    What it has only by default counts as far as `domain` has it: to decline all of that is to rule it out.
    """
    if backend.about.library:
        return ()
    declared = backend.capabilities
    named = declared.features - _IMPLIED - layout_of(backend).features(())
    terms = [name for name in FEATURES if name in named]
    if {"br", "tl"} <= declared.features and named & {"causal", "window"} and not domain.self_attention:
        terms += ["br", "tl"]

    terms += [f"dtype={dtype}" for dtype in (declared if backend.lists_dtypes else domain).dtypes]
    if declared.head_dims and (domain.latent or ("dv", None) in domain.always):
        terms += [f"d={max(declared.head_dims)}", f"dv={min(declared.head_dims)}"]
    else:
        terms += [f"d={width}" for width in declared.head_dims or ()]
    for heads, kv_heads in declared.heads or ():
        terms.append(f"h={heads}" if heads == kv_heads else f"h={heads}/{kv_heads}")
    terms += [f"page={page}" for page in declared.page_sizes or ()]
    terms += [f"kv_format={name}" for name in declared.kv_formats if name]

    terms += [f"extension={name}" for name in declared.extensions]

    if backend.backward:
        terms.append("backward")
    if "batch" in domain.features:
        terms.append("batch")
    return tuple(terms)
