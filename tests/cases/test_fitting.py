"""Fitting a case, and a whole profile, to a kernel's domain; and learning a domain that is not declared."""

import hashlib
import random
from dataclasses import replace

import pytest

from attn_conformance import Capabilities, Case
from attn_conformance.backends import discovery
from attn_conformance.cases import aims, corpus, families
from attn_conformance.cases.capabilities import BASIC, FEATURES
from attn_conformance.cases.domain_search import learn
from attn_conformance.cases.drafts import cost
from attn_conformance.cases.fitting import fit
from attn_conformance.cases.moves import Lost
from attn_conformance.cases.tailoring import Target, Wanted, tailor

TIERS = [[Wanted(*each) for each in tier.items()] for tier in corpus.tiers_holding(corpus.select("standard"))]
WANTED = [each for tier in TIERS for each in tier]
ANY = Capabilities(frozenset(FEATURES))
CAUSAL = BASIC - {"noncausal"} | {"causal", "br"}
TILES = replace(ANY, length_multiple=128)
SQUARE = replace(ANY, self_attention=True)
NARROW = {
    "tutorial": Capabilities(BASIC - {"gqa"}, ("fp16",), (64,), length_multiple=128, self_attention=True),
    "gemma": Capabilities(CAUSAL | {"window", "softcap"}, ("bf16",), (256,), self_attention=True),
    "gpt-oss": Capabilities(CAUSAL | {"sinks"}, ("bf16",), (64,), heads=((8, 1), (64, 8))),
    "vit": Capabilities(BASIC, ("bf16",), (80,), self_attention=True),
}
BUILT_IN = {backend.name: backend for source in discovery.BUILT_IN for backend in discovery.built_in(source)}
LATENT_AND_APPEND = [name for name, row in BUILT_IN.items() if row.capabilities.latent or "append" in name]


def case(terms):
    usual = {"h=": "h=2", "d=": "d=64", "dtype=": "dtype=fp16"}
    return Case.parse(",".join([terms, *(term for key, term in usual.items() if f",{key}" not in f",{terms}")]))


def fitted(domain, tiers=TIERS, **more):
    return tailor(tiers, Target(domain=domain, why_not=domain.why_not, **more))


def asked(domain, tiers=TIERS):
    taken = {each.case for tier in tiers for each in tier if domain.why_not(each.case) is None}
    return taken | {each.case for each in fitted(domain, tiers).fitted}


@pytest.mark.parametrize(
    ("domain", "origin", "nearest"),
    [
        (NARROW["tutorial"], "q=20,kv=70,b=3,d=128,dtype=bf16,poison=nan", "q=256,kv=256,b=3,poison=nan"),
        (NARROW["vit"], "q=20,kv=70,logits=-100000", "q=70,kv=70,d=80,dtype=bf16,logits=-100000"),
        (NARROW["gpt-oss"], "q=4,kv=9,sinks", "q=4,kv=9,h=8/1,dtype=bf16,causal=br,sinks"),
        (TILES, "q=20,kv=40", "q=128,kv=256"),
        (TILES, "q=150,kv=150,causal=br,window=63:", "q=384,kv=384,causal=br,window=63:"),
        (TILES, "q=150,kv=150,causal=br,window=148:", "q=384,kv=384,causal=br,window=382:"),
        (TILES, "q=20,kv=70,parts=30+40", "q=128,kv=256,parts=128+128"),
        (replace(ANY, max_length=64), "q=150,kv=300,window=255:", "q=32,kv=64,window=53:"),
        (replace(ANY, always=(("append", None),)), "q=9,kv=4", "q=9,kv=9,append"),
        (replace(ANY, always=(("window", (99, None)),)), "q=1,kv=18,window=16:", "q=1,kv=101,window=99:"),
        (replace(ANY, latent=True), "q=1,kv=70", "q=1,kv=70,h=16/1,d=576,dv=512,latent"),
        (ANY.without("br"), "q=4,kv=9,causal=br", "q=4,kv=9,causal=tl"),
        (ANY.without("causal"), "q=9,kv=9,causal=br,window=3:", "q=9,kv=9,window=3:0"),
        (ANY.without("ragged"), "q=5+70,kv=9+80", "q=70,kv=80,b=2"),
    ],
)
def test_a_case_moves_to_the_nearest_that_keeps_its_aim(domain, origin, nearest):
    assert fit(case(origin), aims.PLAIN, domain) == case(nearest)


@pytest.mark.parametrize(
    ("domain", "family", "origin", "reason"),
    [
        (SQUARE, "empty-rows", "q=70,kv=5,causal=br", "as many queries as keys"),
        (SQUARE, "merge", "q=20,kv=70,parts=30+40", "as many queries as keys"),
        (TILES, "tile-edges", "q=5,kv=129", "multiples of 128"),
        (TILES, "zero-lengths", "q=5,kv=0", "multiples of 128"),
        (NARROW["vit"], "windows", "q=8,kv=8,window=2:0", "takes no window"),
        (NARROW["gpt-oss"], "head-groups", "q=9,kv=9,h=14/2", "heads of 8/1, 64/8"),
        (NARROW["gemma"], "head-dims", "q=9,kv=9,d=72", "head dims of 256"),
        (ANY.without("batch"), "paging", "q=9,kv=9,b=3,poison=nan", "takes no batches"),
        (TILES, "full/prefill", "q=1,kv=70", "multiples of 128"),
        (replace(ANY, always=(("sinks", None),)), "full/decode", "q=1,kv=70", "runs only with sinks"),
    ],
)
def test_an_aim_that_the_domain_rules_out_is_lost_with_the_reason(domain, family, origin, reason):
    with pytest.raises(Lost, match=reason):
        fit(case(origin), families.aim_of(family), domain)


def test_a_layers_edge_case_moves_to_another_phase_and_a_models_own_call_does_not():
    origin = case("q=20,kv=70,causal=br,logits=100")
    assert fit(origin, families.aim_of("full/edges"), SQUARE) == case("q=70,kv=70,causal=br,logits=100")
    with pytest.raises(Lost, match="as many queries as keys"):
        fit(origin, families.aim_of("full/chunked-prefill"), SQUARE)


def test_a_limit_that_no_domain_states_is_met_by_a_narrower_one():
    def why_not(case):
        return "takes no more queries than keys" if case.q > case.kv else None

    assert fit(case("q=70,kv=5"), aims.PLAIN, ANY, why_not) == case("q=70,kv=70")


@pytest.mark.parametrize("name", NARROW)
def test_a_narrow_kernel_gets_many_cases_of_many_kinds(name):
    cases = asked(NARROW[name])
    assert len(cases) >= 150
    kinds = {
        "batches": lambda case: case.batch > 1,
        "several tiles": lambda case: max(case.kv) > 128,
        "extreme logits": lambda case: abs(case.logits or 0) >= 1e4,
        "odd values": lambda case: case.values not in ("normal", "offset"),
        "views": lambda case: "views" in case.features,
        "seeds": lambda case: case.seed > 0,
    }
    assert [kind for kind, has in kinds.items() if sum(map(has, cases)) < 5] == []


@pytest.mark.parametrize("name", LATENT_AND_APPEND)
def test_each_latent_and_append_row_gets_150_cases(name):
    assert len(asked(BUILT_IN[name].capabilities)) >= 150


def random_domain(seed):
    rng = random.Random(seed)
    options = {name for name in ("window", "chunk", "softcap", "sinks", "mask", "bias", "scale") if rng.random() < 0.4}
    masking = rng.choice([{"causal"}, {"noncausal"}, {"causal", "noncausal"}])
    return Capabilities(
        features=frozenset(BASIC - {"noncausal"} | masking | options | {rng.choice(["br", "tl"])}),
        dtypes=(rng.choice(["fp16", "bf16", "fp32"]),),
        head_dims=tuple(rng.sample([32, 64, 80, 128, 256], rng.choice([1, 2]))),
        heads=rng.choice([None, ((8, 2),), ((4, 4), (32, 8))]),
        length_multiple=rng.choice([1, 16, 128]),
        max_length=rng.choice([None, 256, 4096]),
        self_attention=rng.random() < 0.5,
    )


@pytest.mark.parametrize("seed", range(8))
def test_fitted_cases_lie_in_the_domain_keep_their_aim_and_stay_small(seed):
    domain = random_domain(seed)
    tailored = fitted(domain)
    assert len({each.case for each in tailored.fitted}) >= 150
    for place, stand_in, _ in tailored.fitted:
        origin, family = WANTED[place]
        assert domain.why_not(stand_in) is None and Case.parse(stand_in.id) == stand_in
        assert cost(stand_in) <= max(families.aim_of(family).cost, 2 * cost(origin), 2**22)
    assert tailored.declined.keys() == tailored.lost.keys() | (
        {each.origin for each in tailored.fitted} & tailored.declined.keys()
    )


@pytest.mark.parametrize("seed", range(40))
def test_smoke_reaches_all_that_a_kernel_declares(seed):
    domain = random_domain(seed)
    cases = asked(domain, TIERS[:1])
    assert domain.features - BASIC - {"br", "tl"} <= set().union(*(case.features for case in cases))
    assert {case.d for case in cases} == set(domain.head_dims) and any(case.batch > 1 for case in cases)
    assert set(domain.heads or ()) <= {(case.heads, case.kv_heads) for case in cases}


def test_what_smoke_gives_a_kernel_is_part_of_what_standard_does():
    assert asked(NARROW["gemma"], TIERS[:1]) < asked(NARROW["gemma"])


def test_a_general_kernel_gets_few_fitted_cases_and_few_new_variants():
    row = BUILT_IN["flashinfer-paged-fa2"]
    taken = {each.case for each in WANTED if row.capabilities.why_not(each.case) is None}
    new = {each.case for each in fitted(row.capabilities, on_gpu=True, variant=row.variant).fitted} - taken
    assert len(new) < len(taken) / 6
    assert len({*map(row.variant, taken | new)}) < 1.2 * len({*map(row.variant, taken)})


def test_fitted_smoke_is_the_same_on_every_machine():
    """Locks hold fitted cases too, so once a revision is released, a new hash needs a new `corpus.REVISION`."""
    ids = [sorted(case.id for case in asked(domain, TIERS[:1])) for domain in NARROW.values()]
    assert hashlib.sha256(repr(ids).encode()).hexdigest()[:12] == "1c52dc3a61d6"


@pytest.mark.parametrize(
    "hidden",
    [
        replace(ANY, dtypes=("fp16",), head_dims=(64,), length_multiple=128, self_attention=True).without("gqa"),
        replace(ANY, dtypes=("bf16",), head_dims=(256,), self_attention=True).without("noncausal"),
        replace(ANY, head_dims=(80,), heads=((32, 8),), max_length=300).without("batch", "ragged"),
        replace(ANY, dtypes=("bf16",), always=(("sinks", None),), length_multiple=16).without("causal"),
        replace(ANY, head_dims=(192, 128), always=(("dv", None),)),
        ANY.without("prefill"),
    ],
)
def test_the_search_finds_a_domain_that_is_hidden(hidden):
    assert learn(ANY, lambda case: hidden.why_not(case) is None) == hidden


def test_a_kernel_that_takes_everything_is_probed_little_and_one_that_takes_nothing_stays_as_declared():
    probes = []
    assert learn(ANY, lambda case: not probes.append(case)) == ANY and len(probes) < 16
    assert learn(ANY, lambda case: False) == ANY
