"""Dumps exactly as release 0.1.0 wrote them: two from `watch(save=...)`, and one that `check --backend` shrank."""

from pathlib import Path

import pytest

from attn_conformance.direct import dumps

STORED = Path(__file__).parent / "stored"
WATCHED = (
    "q k v out lse bias causal window scale",
    "the kernel is wrong on q=3,kv=6,h=2/1,d=8,dtype=bf16,causal=br,window=2:,scale=0.3,bias=[1x1x3x6]",
    "`output` fail: out[seq=0, query=0, head=0, dim=0]: expected -0.3478819, got 0.08154297",
    "`lse` fail: lse[seq=0, query=0, head=0]: expected 0.9153131, got 1.157477",
    "window keeps 4 keys, 3 asked [window-off-by-one]",
)
SHRUNK = (
    "q k v dout out lse dq dk dv causal align scale layout precision lse_base",
    "the kernel is wrong on q=1,kv=1,h=1,d=8,dtype=bf16,causal=br",
    "`grad` fail: dv[seq=0, key=0, head=0, dim=0]: expected -1.125, got -2.25",
    "`output` pass",
    "`lse` pass",
)


@pytest.mark.parametrize(
    ("name", "held"), [("watched.safetensors", WATCHED), ("watched.pt", WATCHED), ("shrunk.safetensors", SHRUNK)]
)
def test_it_opens_whole_and_gives_the_same_answer(check, name, held):
    entries, *said = held
    assert dumps.load(STORED / name).keys() == set(entries.split())
    status, text = check(STORED / name)
    assert status == 1 and "not used" not in text
    assert [words for words in said if words not in text] == []
