import hashlib
from collections import Counter
from dataclasses import replace
from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_conformance import Capabilities, Case
from attn_conformance.backends import discovery
from attn_conformance.cases import corpus, families, strategies
from attn_conformance.cases.capabilities import BASIC, FEATURES
from attn_conformance.cases.families import crossings
from attn_conformance.cases.selector import Selector
from attn_conformance.cases.tailoring import Target, Wanted, tailor

STANDARD = corpus.select("standard")
BUILT_IN = [backend for source in discovery.BUILT_IN for backend in discovery.built_in(source)]


def test_profiles_nest():
    smoke, deep = corpus.select("smoke"), corpus.select("deep")
    assert smoke.keys() == set(map(Case.parse, families.SMOKE))
    assert smoke.keys() < STANDARD.keys() < deep.keys()
    assert len(STANDARD) >= 2000
    assert set(deep.values()) == set(corpus.FAMILIES)


def test_a_change_to_the_corpus_is_deliberate():
    """Once a revision is released, a new hash needs a new `corpus.REVISION`."""
    ids = [sorted(case.id for case in corpus.select(profile)) for profile in corpus.PROFILES]
    assert hashlib.sha256(repr(ids).encode()).hexdigest()[:12] == "c1cd2b20e65d"


def test_the_three_reports_go_by_name():
    assert corpus.named("flashinfer-4452").id == "q=34,kv=1,h=32/8,d=128,dtype=bf16,causal=br,page=1"
    assert all(corpus.named(name) in corpus.select("smoke") for name in families.REPORTS)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_every_pair_of_features_meets(dtype):
    def features(case):
        return case.features | ({"decode"} if "prefill" not in case.features else set())

    met = {pair for case in STANDARD if case.dtype == dtype for pair in combinations(sorted(features(case)), 2)}
    assert set(combinations(sorted(families.FEATURES), 2)) <= met


def test_every_three_values_of_the_axes_meet():
    stored = set(crossings.crossings())
    choices = [*product(*(range(len(axis)) for axis in crossings.AXES))]
    met = set().union(*(crossings.triples(choice) for choice in choices if crossings.case_id(choice) in stored))
    assert met == set().union(*map(crossings.triples, choices))
    assert all(case.scores <= 2**20 for case in corpus.family("crossings"))


@pytest.mark.parametrize(
    "terms",
    [
        "q=128,kv=128,b=2,d=64,dtype=fp16",
        "q=2,kv=4100,fp8=qkv",
        "q>kv,gqa,causal=br,q>kv>=64,!q>128,!window",
        "q=66000,kv=66000,mask",
        "mask,rank=3",
        "values=flat,kv=512",
        "freed",
        "views=plain+halves-permuted+halves-permuted+plain",
    ],
)
def test_each_kind_of_the_public_reports_is_in_standard(terms):
    assert any(map(Selector.parse(terms).matches, STANDARD))


SIZES = {
    "an odd group": lambda case: case.heads // case.kv_heads in (5, 7),
    "more than 128 heads": lambda case: case.heads > 128,
    "a batch of hundreds": lambda case: case.batch >= 256,
    "more than 8,192 keys": lambda case: max(case.kv) > 8192,
    "several waves": lambda case: case.batch * case.heads > 528,
    "head dim 256": lambda case: case.d == 256,
    "head dims 192/128": lambda case: (case.d, case.dv) == (192, 128),
}
USES = {
    "decode": lambda case: set(case.q) == {1},
    "draft tokens": lambda case: case.causal and 1 < max(case.q) <= 8 and case.q != case.kv,
    "chunked prefill": lambda case: case.causal and any(8 < q < kv for q, kv in zip(case.q, case.kv, strict=True)),
    "prefill": lambda case: case.q == case.kv and max(case.q) > 1,
    "pages": lambda case: case.page,
    "a window": lambda case: case.window,
}


@pytest.mark.parametrize("size", SIZES)
def test_each_size_meets_each_use(size):
    large = list(filter(SIZES[size], STANDARD))
    assert [name for name, use in USES.items() if not any(map(use, large))] == []


NEEDS = {
    "windows": {"window", "lookahead"},
    "alignment": {"causal"},
    "chunks": {"chunk"},
    "empty-rows": {"window", "lookahead"},
    "paging": {"page"},
    "modifiers": {"softcap"},
    "pairs": {"causal"},
    "gqa": {"gqa"},
    "head-groups": {"gqa"},
    "head-dims": {"causal"},
    "mask-ranks": {"bias", "rank"},
    "structured-masks": {"mask"},
    "mixed-dtypes": {"bias"},
    "top-k": {"topk"},
    "dropout": {"dropout"},
    "learned": {"bias", "learned"},
    "serving-steps": {"causal", "br", "ragged", "gqa"},
}
FOR_OTHER_KERNELS = {"stored-formats", "reports", "latent", "fp8", "append", "draft-windows", "low-logits", "mods"}
FOR_OTHER_KERNELS |= {"strides", "idle-lanes", "one-query-tiles", "far-pages"}


@pytest.mark.parametrize("align", ["br", "tl"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_a_plain_dense_kernel_can_run_some_of_every_family(dtype, align):
    for name in families.STANDARD.keys() - FOR_OTHER_KERNELS - ({"head-dims"} if dtype == "fp32" else set()):
        plain = Capabilities(BASIC - {"gqa", "dv"} | {align} | NEEDS.get(name, set()), (dtype,))
        if name == "odd-parameters":
            plain = replace(plain, features=plain.features | {"scale"})
        assert any(plain.why_not(case) is None for case in corpus.family(name)), name


@pytest.mark.parametrize("backend", BUILT_IN, ids=lambda backend: backend.name)
def test_every_feature_of_a_built_in_backend_is_exercised(backend):
    domain = backend.capabilities
    smoke = [Wanted(*each) for each in corpus.select("smoke").items()]
    runnable = [each.case for each in tailor([smoke], Target(domain=domain, why_not=domain.why_not)).fitted]
    runnable += [case for case in corpus.select("deep") if domain.why_not(case) is None]
    unused = domain.features.difference(*(case.features for case in runnable))
    assert not unused & {*families.FEATURES, "fp8", "graph"} - {"dv"}


@pytest.mark.parametrize("count", [1, 3, 16])
def test_shards_partition_the_selection_evenly(count):
    shards = [corpus.shard(STANDARD, index, count) for index in range(1, count + 1)]
    assert Counter(case for shard in shards for case in shard) == Counter(STANDARD.keys())
    assert max(map(len, shards)) < 1.2 * len(STANDARD) / count


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.data(), st.sampled_from(BUILT_IN), st.booleans())
def test_the_strategy_builds_only_what_a_backend_can_express(data, backend, few_variants):
    assert backend.capabilities.why_not(data.draw(strategies.cases(backend.capabilities, few_variants))) is None


def test_the_strategy_aims_at_the_edges():
    seen = Counter()

    @settings(max_examples=400, derandomize=True, database=None, deadline=None)
    @given(strategies.cases(Capabilities(frozenset(FEATURES))))
    def count(case):
        pairs = list(zip(case.q, case.kv, strict=True))
        seen.update(tall=any(q > kv for q, kv in pairs), no_keys=0 in case.kv, window=case.window is not None)

    count()
    assert seen["tall"] > 80 and seen["window"] > 50 and seen["no_keys"] > 8
