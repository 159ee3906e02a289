"""Context-parallel kernels: the example of a ring, faults planted in it, and ranks that fail."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from attn_conformance import kernel
from attn_conformance.backends import discovery
from attn_conformance.backends.function import Kernel
from attn_conformance.backends.ranks import joining
from attn_conformance.cases import corpus, shards
from attn_conformance.cases.tailoring import Wanted
from attn_conformance.cases.user_input import InputError
from attn_conformance.runner.fitting import fit_backend

ROOT = Path(__file__).parents[2]
RING = (ROOT / "examples/ring_attention.py").read_text()
PLAIN = "q=48,kv=48,h=2,d=32,dtype=fp32"
# Each fault is an edit of the example, with a case of `at_the_edges` that shows it, and the rank that it shows on.
FAULTS = {
    "padding": ("lse.nan_to_num(neginf=0.0)", "lse", ",b=2,causal=br,mask=left-pad,values=offset", "empty-output", 0),
    "window": ("ahead >= -left", "ahead >= -left + bool(step)", ",causal=br,window=1:", "output", 1),
    "gradient": ("passed_on(torch.stack([kv, dkv]))", "passed_on(kv), dkv", "", "grad", 0),
}
DOCUMENTS = """
import torch
import torch.distributed.nn.functional as collectives
from attn_conformance import kernel, reference_attention

def gathered(q, k, v, cu_seqlens_k, local):
    rank, tokens = torch.distributed.get_rank(), len(q)
    own_place = (torch.arange(3) == rank).view(3, 1, 1)
    k, v = (collectives.all_reduce((x[:, None] * own_place).flatten(0, 1)) for x in (k, v))
    document = torch.bucketize(torch.arange(len(k)), cu_seqlens_k, right=True)
    own = document[:tokens] if local else document[rank::3]
    return reference_attention(q[None], k[None], v[None], mask=own[:, None] == document)[0][0].float()

@kernel(ranks=3, split="striped", layout="varlen", device="cpu", backward=True)
def right(q, k, v, *, cu_seqlens_k):
    return gathered(q, k, v, cu_seqlens_k, local=False)

@kernel(ranks=3, split="striped", layout="varlen", device="cpu")
def local_positions(q, k, v, *, cu_seqlens_k):
    return gathered(q, k, v, cu_seqlens_k, local=True)
"""
FAILING = """
import os, time, torch
from pathlib import Path
from attn_conformance import Unsupported, kernel, reference_attention

@kernel(ranks=2, device="cpu", refuses=lambda error: "odd" in str(error))
def failing(q, k, v, *, mask):
    Path(__file__).with_name(f"{os.getpid()}.pid").touch()
    if torch.distributed.get_rank() == 1:
        match q.shape[1]:
            case 1: os.abort()
            case 2: time.sleep(600)
            case 3: raise IndexError("mine")
            case 4: raise ValueError("odd")
            case 5: raise Unsupported("not that")
            case 6: q.add_(1)
            case 7: q = q[:, 1:]
            case 8: mask.logical_not_()
    torch.distributed.barrier()
    return torch.zeros_like(q)
"""
PESTERED = """
import ctypes, time, torch
from attn_conformance.backends.ranks.group import Group, send

def slow(q, k, v):
    until = time.monotonic() + 2
    match torch.distributed.get_rank():
        case 0:
            while time.monotonic() < until:
                sum(map(lambda n: sum(each for each in range(n)), range(99)))
        case 1:  # -1 if a signal cuts it short
            q = q + ctypes.CDLL(None).usleep(2_000_000)
        case 2:  # holds the GIL
            q = q + ctypes.PyDLL(None).usleep(2_000_000)
    return q

group = Group(slow, 3, "cpu")
for connection in group.connections:
    send(connection, (1, [], [torch.zeros(1)] * 3, {}))
places = set()
while not all(connection.poll() for connection in group.connections):
    places.update(group.whereabouts({}).split("; "))
print(*(out.item() for (out,), _ in group.answers("cpu")))
print(*places, sep="\\n")
"""


def written(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    return str(tmp_path / "mine.py")


def on_the_cpu(source):
    return source.replace("ranks=2,", 'ranks=2, device="cpu",')


def test_the_example_is_right_where_its_faults_are_planted(tmp_path, judge_cases):
    finished = judge_cases(written(tmp_path, on_the_cpu(RING)), [PLAIN + fault[2] for fault in FAULTS.values()])
    assert finished.status == 0 and [*finished.outcomes("grad").values()] == ["pass"] * 3
    assert not finished.outcomes("bounds")  # which no guard in the worker could judge


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_across_ranks_is_caught_and_its_rank_named(name, tmp_path, judge_cases):
    right, wrong, options, clause, rank = FAULTS[name]
    assert RING.count(right) == 1
    source = written(tmp_path, on_the_cpu(RING).replace(right, wrong))
    finished = judge_cases(source, [PLAIN + options], f"--clause={clause}")
    (verdict,) = finished.run.verdicts
    assert verdict.outcome == "fail" and verdict.message.startswith(f"on rank {rank}, ")
    if name == "gradient":
        (tmp_path / "script.py").write_text(verdict.script)
        done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 1 and "AssertionError" in done.stderr, done.stderr


def test_smoke_gains_the_cases_at_the_ranks_edges(tmp_path):
    (ring,) = discovery.load(written(tmp_path, on_the_cpu(RING)))
    smoke = [Wanted(*each) for each in corpus.select("smoke").items()]
    fit = fit_backend(ring, [smoke], may_call=False, fatal=(), announce=print)
    assert {corpus.named(PLAIN + fault[2]) for fault in FAULTS.values()} <= {each.case for each in fit.tailored.fitted}


def test_documents_that_cross_three_striped_ranks(tmp_path, judge_cases):
    finished = judge_cases(written(tmp_path, DOCUMENTS), ["q=9+21+6,kv=9+21+6,h=2,d=32,dtype=fp32"])
    outcomes = {(v.backend, v.clause): v.outcome for v in finished.run.verdicts}
    assert (outcomes["right", "output"], outcomes["right", "grad"]) == ("pass", "pass")
    assert outcomes["local_positions", "output"] == "fail"


def test_a_rank_that_fails_is_named_and_leaves_no_process(tmp_path, judge_cases):
    cases = [f"q={2 * n},kv={2 * n},h=2,d=32,dtype=fp32" for n in range(1, 9)]
    cases[-1] += ",mask=random"
    finished = judge_cases(written(tmp_path, FAILING), cases, "--timeout=2", "--clause=completes", "--clause=isolation")
    first = {v.case: v for v in reversed(finished.run.verdicts) if v.outcome != "pass"}
    first |= {v.case: v for v in finished.run.verdicts if v.outcome not in ("pass", "unsupported")}
    said = [f"{first[case].outcome}: {first[case].message}" for case in cases]
    wanted = [
        "crash: rank 1 was killed by SIGABRT",
        r"timeout: .*rank 0 waits in barrier at mine.py:19; rank 1 is at mine.py:12",
        r"raised: rank 1 raised IndexError: mine \(at mine.py:13\)",
        "refused: rank 1 raised ValueError: odd",
        "unsupported: not that",
        "fail: .*changed",
        "error: rank 1's output has shape",
        "fail: .*changed .*mask",
    ]
    assert [words for words, pattern in zip(said, wanted, strict=True) if not re.match(pattern, words)] == []
    ranks = [psutil.Process(int(path.stem)) for path in tmp_path.glob("*.pid") if psutil.pid_exists(int(path.stem))]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(ranks, 2)[1])


def test_asking_where_a_rank_is_does_not_disturb_it(tmp_path):
    """In a new interpreter, since this one has threads and so cannot safely fork."""
    done = subprocess.run([sys.executable, written(tmp_path, PESTERED)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    results, *places = done.stdout.splitlines()
    assert results == "0.0 0.0 0.0"
    assert {"rank 0 is at mine.py:10", "rank 1 is at mine.py:12", "rank 2 is at an unknown place"} <= {*places}


def test_the_example_of_the_docs_runs_in_new_interpreters_as_beside_a_gpu(tmp_path, monkeypatch):
    source = (ROOT / "docs/ranks.md").read_text().split("```python")[1].split("```")[0]
    (row,) = discovery.load(written(tmp_path, on_the_cpu(source)))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    q, k, v = (torch.randn(1, 2, 8, 16) for _ in range(3))
    try:
        out = row.attend((q, k, v), {"scale": 0.25, "causal": True})
        monkeypatch.undo()
        want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.testing.assert_close(out, want)
    finally:
        joining.groups().popitem()[1].end()


def test_ring_attention_pytorch_has_the_right_output_and_the_wrong_dk(judge_cases):
    pytest.importorskip("ring_attention_pytorch")
    finished = judge_cases("ring-*", ["q=8,kv=8,h=4/2,d=32,dtype=fp32,causal=br"], "--clause=output", "--clause=grad")
    assert finished.status == 0
    assert [(v.clause, v.outcome) for v in finished.run.verdicts] == [("output", "pass"), ("grad", "fail")] * 2


@pytest.mark.parametrize(
    ("split", "tokens"), [("contiguous", [4, 5, 6, 7]), ("zigzag", [2, 3, 8, 9]), ("striped", [1, 4, 7, 10])]
)
def test_which_tokens_the_second_of_three_ranks_has(split, tokens):
    assert shards.tokens_of(1, 3, split, 12) == tokens
    assert [n for n in range(12) if shards.rank_of(n, 3, split, 12) == 1] == tokens


@pytest.mark.parametrize("split", shards.SPLITS)
@pytest.mark.parametrize(("ranks", "multiple"), [(1, 1), (3, 1), (4, 128), (64, 1)])
def test_the_cases_at_the_edges_can_be_split(split, ranks, multiple):
    domain = Kernel(function=lambda q, k, v: q, ranks=ranks, split=split, length_multiple=multiple).capabilities
    lengths = {length for case, _ in shards.at_the_edges(ranks, split, domain) for length in case.kv}
    assert all(length and length % multiple == 0 == length % shards.chunks_of(ranks, split) for length in lengths)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"ranks": 0}, "from 1 to 64, not 0"),
        ({"ranks": "2"}, "from 1 to 64, not '2'"),
        ({"ranks": 2, "split": "zig-zag"}, "did you mean 'zigzag'"),
        ({"split": "zigzag"}, "needs ranks"),
        ({"ranks": 2, "layout": "paged"}, "ranks needs layout"),
    ],
)
def test_bad_options(options, said):
    with pytest.raises(InputError, match=said):
        kernel(lambda q, k, v: q, **options)
