"""A domain that a kernel's caller has stated, and that the kernel may not narrow by declining.

Such a backend has the caller's capabilities, and a `StatedDomain` as its attribute `stated_domain`.
"""

import copy
import traceback
from dataclasses import dataclass

from attn_conformance.backends.base import Backend
from attn_conformance.backends.call import Call, layout_of
from attn_conformance.backends.limits import why_not
from attn_conformance.cases import Case
from attn_conformance.cases.problem import Results
from attn_conformance.measure.answer import Stop
from attn_conformance.reports.records import DECLINED, Outcome
from attn_conformance.runner.exceptions import classify

_KERNEL_RUNS_IN = {Call.attend.__code__, Call.differentiate.__code__, Call.learned_gradient.__code__}


@dataclass(frozen=True, kw_only=True)
class StatedDomain:
    own: Backend  # as the kernel declares itself
    stated: Backend  # as its caller does
    needs_lse: bool

    def excuses(self, case: Case) -> bool:
        """The contract lets any kernel refuse an optional case, but not for a head dim that the caller has listed."""
        if not case.optional or self.stated.capabilities.head_dims is None:
            return case.optional
        if case.dv != case.d and not case.latent:
            return True
        # Not through `but`, since other head dims may not suit the rest of the case.
        usual = copy.copy(case)
        vars(usual).update(d=64, dv=64)
        return usual.optional


class _NoLse(Exception):
    pass


def binds(backend: Backend) -> bool:
    return _domain_of(backend) is not None


def as_stated(backend: Backend) -> Backend:
    """The backend whose limits hold."""
    domain = _domain_of(backend)
    return domain.stated if domain else backend


def lifted(backend: Backend) -> Backend:
    """The backend, free to decline, for a trial under other options than it has."""
    return backend.with_options(stated_domain=None)


def own_objection(backend: Backend, case: Case) -> str | None:
    """Why the kernel's own keywords and options rule out a case."""
    domain = _domain_of(backend)
    return why_not(domain.own, case) if domain else None


def of_declaration(backend: Backend, case: Case) -> Stop | None:
    """For a case in the stated domain, before any call."""
    domain = _domain_of(backend)
    objection = own_objection(backend, case)
    if domain is None or objection is None:
        return None
    return Stop(Outcome.UNSUPPORTED, objection) if domain.excuses(case) else _declined(objection)


def require_lse(backend: Backend, results: Results) -> None:
    domain = _domain_of(backend)
    if domain and domain.needs_lse and "lse" not in results:
        raise _NoLse


def of_exception(backend: Backend, case: Case, error: BaseException) -> Stop | None:
    """None where the exception means what it would of any kernel."""
    domain = _domain_of(backend)
    if domain is None:
        return None
    if isinstance(error, _NoLse):
        return Stop(Outcome.RAISED, "the kernel returned no LSE, and its caller asked for one")
    # The suite declines in the same way, as for a graph on the CPU.
    is_the_kernels = any(frame.f_code in _KERNEL_RUNS_IN for frame, _ in traceback.walk_tb(error.__traceback__))
    is_the_kernels |= layout_of(backend).merges
    stop = classify(error, backend, case)
    if not is_the_kernels or stop.outcome not in (*DECLINED, Outcome.RAISED):
        return stop
    if isinstance(error, Exception) and domain.stated.refuses(error):
        return Stop(Outcome.REFUSED, stop.message)
    if stop.outcome == Outcome.RAISED or domain.excuses(case):
        return stop
    return _declined(stop.message)


def _declined(why: str) -> Stop:
    return Stop(Outcome.RAISED, f"the kernel declined a case inside the stated domain: {why}")


def _domain_of(backend: Backend) -> StatedDomain | None:
    return vars(backend).get("stated_domain")
