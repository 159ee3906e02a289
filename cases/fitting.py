"""`fit`: the nearest case that a kernel takes and that keeps a case's aim. It needs no torch."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from attn_conformance.cases.aims import Aim
from attn_conformance.cases.capabilities import Capabilities
from attn_conformance.cases.case import Case
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.moves import Lost, finished, moved

# Why a kernel does not take a case, or None if it does.
WhyNot = Callable[[Case], str | None]

_PATIENCE = 8


def fit(case: Case, aim: Aim, domain: Capabilities, why_not: WhyNot | None = None) -> Case:
    """The case itself if the kernel takes it, and otherwise the nearest that it takes. Raises `Lost` if there is none.

    `why_not` knows limits that the domain does not state. Those are met by trying narrower domains.

    >>> tutorial = Capabilities(dtypes=("fp16",), head_dims=(64,), length_multiple=128, self_attention=True)
    >>> fit(Case.parse("q=20,kv=70,b=3,h=2,d=128,dtype=bf16,poison=nan"), aims.PLAIN, tutorial)
    Case.parse('q=256,kv=256,h=2,d=64,dtype=fp16,b=3,poison=nan')
    """
    return Fitter(domain, why_not).fit(case, aim)


class Fitter:
    """Fits many cases to one kernel, and remembers which of its further limits no narrower domain meets."""

    def __init__(self, domain: Capabilities, why_not: WhyNot | None = None) -> None:
        self.domain = domain
        self._further = why_not
        self._narrower = [*_narrower(domain)]
        self._failures: dict[str, int] = {}

    def why_not(self, case: Case) -> str | None:
        reason = self.domain.why_not(case)
        if reason is None and self._further:
            return self._further(case)
        return reason

    def fit(self, case: Case, aim: Aim) -> Case:
        if self.why_not(case) is None:
            return case
        return self.settle(case, aim, moved(case, aim, self.domain))

    def settle(self, origin: Case, aim: Aim, draft: Fields) -> Case:
        """The case that `draft` stands for if the kernel takes it, or else one from a narrower domain."""
        nearest = finished(draft)
        reason = self.why_not(nearest)
        if reason is None:
            return nearest
        # A limit that no narrower domain has met so far is most likely about an option, which no move changes.
        if self._failures.get(reason, 0) < _PATIENCE:
            for domain in self._narrower:
                try:
                    other = moved(origin, aim, domain)
                    if vars(other) != vars(draft) and self.why_not(finished(other)) is None:
                        self._failures[reason] = -_PATIENCE
                        return finished(other)
                except Lost:
                    continue
            self._failures[reason] = self._failures.get(reason, 0) + 1
        raise Lost(reason)


def _narrower(domain: Capabilities) -> Iterator[Capabilities]:
    """The commonest limits that a kernel has and does not declare, with those that lose least first."""
    for feature in ("ragged", "noncausal", "causal", "dv", "gqa", "batch"):
        if feature in domain.features:
            yield domain.without(feature)
    if domain.page_sizes is None and "page" in domain.features:
        yield replace(domain, page_sizes=(16, 64, 256))
    if "prefill" in domain.features and not domain.self_attention:
        yield replace(domain, self_attention=True)
        yield domain.without("prefill")
    for most in (1024, 256):
        if domain.length_multiple <= most < (domain.max_length or 2**20):
            yield replace(domain, max_length=most)
