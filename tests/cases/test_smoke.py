"""Each kind of kernel gets each kind of edge from `smoke`, once that is fitted to it."""

from dataclasses import replace

import pytest

from attn_conformance import Capabilities
from attn_conformance.backends import discovery
from attn_conformance.backends.call import layout_of
from attn_conformance.cases import corpus
from attn_conformance.cases.capabilities import FEATURES
from attn_conformance.cases.tailoring import Target, Wanted, tailor

SMOKE = [Wanted(*each) for each in corpus.select("smoke").items()]
STANDARD = corpus.select("standard")


def lengths(case):
    return [(q, kv) for q, kv in zip(case.q, case.kv, strict=True) if q and kv]


def causal_alone(case, align):
    """A window would hide a fault of the plain causal path."""
    return case.causal and case.align == align and not (case.window or case.chunk)


EDGES = {
    "more queries than keys, bottom-right": lambda c: causal_alone(c, "br") and any(q > kv for q, kv in lengths(c)),
    "more queries than keys, top-left": lambda c: causal_alone(c, "tl") and any(q > kv for q, kv in lengths(c)),
    "fewer queries than keys, bottom-right": lambda c: causal_alone(c, "br") and any(q < kv for q, kv in lengths(c)),
    "fewer queries than keys, top-left": lambda c: causal_alone(c, "tl") and any(q < kv for q, kv in lengths(c)),
    "no keys": lambda c: any(q and not kv for q, kv in zip(c.q, c.kv, strict=True)),
    "no queries beside some": lambda c: 0 in c.q and any(c.q),
    "one query": lambda c: any(q == 1 for q, _ in lengths(c)),
    "one key past a tile": lambda c: any(kv > 64 and kv % 64 == 1 for _, kv in lengths(c)),
    "long KV": lambda c: any(kv > 1024 for _, kv in lengths(c)),
    "very low logits": lambda c: (c.logits or 0) < -5e4,
    "logits that overflow exp": lambda c: (c.logits or 0) >= 100,
    "a window that hides keys": lambda c: c.window and c.window[0] is not None and c.window[0] + 1 < max(c.kv),
    "empty rows of a mask": lambda c: c.mask == "rows",
    "empty rows of a bias": lambda c: c.bias == "rows",
    "a partial page": lambda c: any(kv % (c.page or 16) for kv in c.kv),
    "a poisoned neighbour": lambda c: c.poison and c.batch > 1,
    "an odd group": lambda c: c.heads // c.kv_heads in (3, 5, 7),
    "an empty part to merge": lambda c: 0 in (c.parts or ()),
    "lookahead": lambda c: "lookahead" in c.features and max(c.q) > 1,  # one query has no key ahead of it
    **{
        name: lambda c, name=name: name in c.features
        for name in ("ragged", "gqa", "chunk", "scale", "softcap", "alibi", "sinks", "views", "splits")
    },
}

PLAIN = frozenset({"prefill", "batch", "noncausal", "causal", "scale", "window"})
DECODING = frozenset(FEATURES) - {"prefill", "tl", "mask", "bias", "chunk", "lookahead"}
KINDS = {
    **{
        f"{align}, {dtype}": Capabilities(frozenset(FEATURES) - {other, "ragged", "page", "splits"}, (dtype,))
        for align, other in (("br", "tl"), ("tl", "br"))
        for dtype in ("bf16", "fp16", "fp32")
    },
    **{
        f"{align}, only {dtype} at {d}": Capabilities(PLAIN | {align}, (dtype,), (d,))
        for align in ("br", "tl")
        for dtype in ("bf16", "fp16", "fp32")
        for d in (64, 128)
    },
    **{f"decode, {dtype}": Capabilities(DECODING, (dtype,)) for dtype in ("bf16", "fp16")},
    "always causal": Capabilities(PLAIN - {"noncausal"} | {"br"}, ("bf16",)),
    "latent decode": Capabilities(DECODING | {"dv"}, ("bf16",), (576, 512), latent=True),
}
BUILT_IN = {backend.name: backend for source in discovery.BUILT_IN for backend in discovery.built_in(source)}


def edges_met(cases, domain):
    runnable = [case for case in cases if domain.why_not(case) is None]
    return {name for name, has in EDGES.items() if any(map(has, runnable))}


def fitted_smoke(domain):
    tailored = tailor([SMOKE], Target(domain=domain, why_not=domain.why_not))
    return [each.case for each in (*SMOKE, *tailored.fitted)]


def test_standard_has_every_edge():
    assert edges_met(STANDARD, Capabilities(frozenset(FEATURES))) == EDGES.keys()


def test_smoke_has_a_head_dim_that_is_no_power_of_two_in_each_dtype():
    assert {case.dtype for case, _ in SMOKE if case.d.bit_count() > 1 and not case.latent} == {"bf16", "fp16", "fp32"}


@pytest.mark.parametrize("kind", KINDS)
def test_smoke_gives_a_kind_of_kernel_every_edge_that_standard_does(kind):
    wanted = edges_met(STANDARD, replace(KINDS[kind], head_dims=None))
    assert len(wanted) >= 10
    assert wanted - edges_met(fitted_smoke(KINDS[kind]), KINDS[kind]) == set()


@pytest.mark.parametrize("name", BUILT_IN)
def test_smoke_gives_a_built_in_backend_every_edge_that_standard_does(name):
    domain = BUILT_IN[name].capabilities
    if layout_of(BUILT_IN[name]).merges:
        domain = replace(domain, always=(("parts", None),))
    assert edges_met(STANDARD, domain) - edges_met(fitted_smoke(domain), domain) == set()
