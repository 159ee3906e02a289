"""The fuzzer reaches the sizes that models run, at a bounded cost, and shrinks back down."""

from functools import cache

import pytest
from hypothesis import HealthCheck, Phase, find, given, seed, settings
from hypothesis import strategies as st

from attn_conformance import Capabilities, Case
from attn_conformance.cases import strategies, stretching

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def group(case):
    return case.heads // case.kv_heads


REACHED = {
    "an odd group": lambda case: group(case) in (5, 7),
    "a large group": lambda case: group(case) > 16,
    "many heads": lambda case: case.heads > 128,
    "a batch in the thousands": lambda case: case.batch > 1024,
    "a serving step": lambda case: case.q.count(1) > 30 and max(case.q) > 16,
    "long keys": lambda case: max(case.kv) > 65536,
    "long queries": lambda case: max(case.q) > 2048,
    "several waves": lambda case: case.batch * case.heads > 600,
    "a rarer head dim": lambda case: case.d in (80, 88, 112, 160),
    "192/128": lambda case: (case.d, case.dv) == (192, 128),
}


@cache
def short_run(number):
    """As the fuzzer draws them. Hypothesis varies each case several times, so a run has about ten sets of sizes."""
    cases = []
    strategy = strategies.cases(limit=strategies.GPU_LIMIT)
    seed(number)(settings(SEEDED, max_examples=60)(given(strategy)(lambda case: cases.append(case))))()
    return cases


def drawn(runs):
    for number in range(runs):
        yield from short_run(number)


@pytest.mark.parametrize("axis", REACHED)
def test_the_strategy_draws_from_each_axis(axis):
    # The rarest of these is in about one set of sizes in sixty. The search ends at the first.
    assert any(map(REACHED[axis], drawn(runs=50)))


def test_most_cases_stay_small():
    cases = [*drawn(runs=12)]
    assert sum(stretching.cost(case) < 2**18 for case in cases) > 0.6 * len(cases)


@settings(SEEDED, max_examples=100)
@given(
    strategies.cases(limit=0),
    st.dictionaries(st.sampled_from(list(stretching.AXES)), st.integers(1, 8), min_size=1, max_size=2),
    st.sampled_from([strategies.CPU_LIMIT, strategies.GPU_LIMIT]),
)
def test_a_stretched_case_is_within_its_limit(case, fractions, limit):
    large = stretching.stretched(case, {name: stretching.AXES[name].most // n for name, n in fractions.items()}, limit)
    assert large is case or stretching.cost(large) <= limit


def test_the_other_axes_give_way_before_the_stretched_one():
    case = Case.parse("q=200,kv=70,h=6/3,d=32,dtype=fp32,b=3,parts=35+35")
    large = stretching.stretched(case, {"keys": 2**17}, strategies.CPU_LIMIT)
    assert (large.kv, large.kv_heads, large.parts) == ((2**17,), 1, (2**16, 2**16))
    wide = stretching.stretched(case.but(d=128, dv=128), {"keys": 2**17}, strategies.CPU_LIMIT)
    assert 2**14 < wide.kv[0] <= 2**15


@pytest.mark.parametrize(
    ("size", "edge"),
    [(lambda case: case.batch, 256), (lambda case: max(case.kv), 8192), (lambda case: max(case.q), 1024), (group, 16)],
    ids=["batch", "keys", "queries", "group"],
)
def test_a_failure_past_a_size_shrinks_to_about_that_size(size, edge):
    strategy = strategies.cases(Capabilities(dtypes=("fp32",), head_dims=(16,)))
    phases = [Phase.generate, Phase.shrink]
    case = find(strategy, lambda case: size(case) > edge, settings=settings(SEEDED, max_examples=500, phases=phases))
    assert edge < size(case) <= 1.1 * edge
    assert case.scores == size(case)
