from dataclasses import replace

import pytest

from attn_conformance.cases.user_input import InputError
from attn_conformance.reports.combine import combine

from .samples import MASKED, PLAIN, WINDOW, backend, mixed, run, verdict


def shard(index, count=3, **fields):
    return run(verdict((PLAIN, MASKED, WINDOW)[index - 1], "output"), shard=(index, count), **fields)


def test_shards_join_in_any_order_beside_other_runs():
    joined, other = combine([shard(3), mixed(), shard(1), shard(2)])
    assert [v.case for v in joined.verdicts] == [PLAIN, MASKED, WINDOW]
    assert (joined.header.shard, joined.header.cases, joined.closing.cases, joined.partial) == (None, 3, 3, False)
    assert other == mixed()


def test_whole_runs_are_never_joined():
    assert combine([mixed(), mixed()]) == [mixed(), mixed()]


@pytest.mark.parametrize(("given", "reason"), [((1, 3), "shard 2/3 is missing"), ((2,), "shards 1/3, 3/3 are missing")])
def test_a_missing_shard_makes_the_run_partial(given, reason):
    (joined,) = combine([shard(index) for index in given])
    assert joined.partial
    assert joined.closing.abandoned == {"alpha-flash": reason}


def test_an_unfinished_shard_makes_the_run_partial():
    (joined,) = combine([shard(1, 2), replace(shard(2, 2), closing=None)])
    assert joined.closing is None


def test_a_backend_abandoned_in_one_shard_stays_abandoned():
    second = shard(2, 2)
    second.closing.abandoned["alpha-flash"] = "it kept crashing"
    assert combine([shard(1, 2), second])[0].closing.abandoned == {"alpha-flash": "it kept crashing"}


def test_a_shard_given_twice_is_refused():
    with pytest.raises(InputError, match="shard 2/3 is given twice"):
        combine([shard(1), shard(2), shard(2)])


@pytest.mark.parametrize(
    "other",
    [
        {"revision": 2},
        {"profile": "deep"},
        {"filters": {"family": ["window"]}},
        {"backends": (backend(version="2"),)},
        {"backends": (backend(device="A100"),)},
    ],
)
def test_shards_of_different_runs_do_not_complete_each_other(other):
    assert [part.partial for part in combine([shard(1, 2), shard(2, 2, **other)])] == [True, True]


def test_absent_backends_do_not_keep_shards_apart():
    (joined,) = combine([shard(1, 2), shard(2, 2, backends=(backend(), backend("gamma-a", absent="no GPU")))])
    assert not joined.partial
