import hashlib
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings

from attn_conformance import Case
from attn_conformance.cases import noise, strategies, tensors
from attn_conformance.cases.selector import Selector

BASE = "q=8,kv=8,h=2,d=16,dtype=fp32"


@pytest.mark.parametrize(
    "text",
    [
        "q=34,kv=1,h=32/8,d=128,dtype=bf16,causal=br,page=1",
        "q=0+5+3,kv=4+0+9,h=4/2,d=64,dtype=fp16,causal=br",
        "q=64,kv=8,h=4,d=128,dtype=bf16,window=:20,seed=3",
        "q=8,kv=8,h=2,d=16,dtype=fp32,causal=tl,scale=-0.5",
        "q=8,kv=9,h=2,d=16,dtype=fp32,b=3,dv=8,align=tl,window=0:0,scale=0,sinks=1",
        "q=1,kv=585,h=28/4,d=128,dtype=bf16,b=256",
        "q=1,kv=17+300+64,h=2,d=64,dtype=fp16,b=1200",
        "q=1x250+700+700,kv=33x100+90x150+700+2000,h=2,d=64,dtype=fp16",
        "q=262144,kv=262144,h=48,d=128,dtype=bf16",
        "q=97220,kv=97220,h=8,d=64,dtype=bf16,mask=blocks",
    ],
)
def test_an_id_is_its_own_spelling(text):
    assert Case.parse(text).id == text


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(strategies.cases())
def test_any_case_parses_back(case):
    assert Case.parse(case.id) == case


def test_spelling_does_not_matter():
    loose = Case.parse(" DType = BFloat16, kv=4+4 , Q=3+3,h=2/2,d=16,dv=16,seed=0,window=:,align=tl ")
    assert loose.id == "q=3,kv=4,h=2,d=16,dtype=bf16,b=2"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{BASE},windw=1:", "did you mean 'window'"),
        (f"{BASE},window=3", "L:R"),
        (f"{BASE},q=9", "given twice"),
        (f"{BASE},scale=nan", "finite"),
        (f"{BASE},parts=3+4", "add up to kv"),
        (f"{BASE},causal=br,parts=4+4", "at least q keys"),
        ("q=8,kv=8,h=2", "missing d, dtype"),
        ("q=8,kv=8,h=3/2,d=16,dtype=fp32", "do not divide"),
        ("q=1+2,kv=8,h=2,d=16,dtype=fp32", "one of each per sequence"),
        ("q=1000000000,kv=8,h=2,d=16,dtype=fp32", "limit of 1,048,576"),
        ("q=1x999999999999,kv=8,h=2,d=16,dtype=fp32", "up to 131,072"),
        ("q=1+2,kv=8,h=2,d=16,dtype=fp32,b=3", "q has 2 lengths"),
        (f"{BASE},b=1000000000", "limit of 131,072"),
        ("q=1000000,kv=1000000,h=32,d=16,dtype=fp32", "heads x queries x keys"),
    ],
)
def test_a_bad_id_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        Case.parse(text)


def test_cases_need_no_torch():
    code = f"import sys, attn_conformance as a; a.Case.parse({BASE!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_kept_noise_is_noise_and_private():
    noise.noise("cpu", None, stream=7, shape=(5, 3)).zero_()
    kept, fresh = (draw("cpu", None, stream=7, shape=(2, 4)) for draw in (noise.noise, noise.noise.__wrapped__))
    assert torch.equal(kept, fresh)
    sample = noise.noise("cpu", None, stream=1, shape=(100_000,))
    assert abs(sample.mean()) < 0.01 and abs(sample.std() - 1) < 0.01


def digest(case):
    made = tensors.build(Case.parse(case)).variables
    made |= {x: made[x] * made[f"{x}_scale"] for x in "kv" if made[f"{x}_scale"]}
    names = ("q", "k", "v", "dout", "dlse", "mask", "bias", "alibi_slopes", "sinks", "indices", "rotary_sin")
    given = [made[name] for name in names if made[name] is not None]
    return hashlib.sha256(b"".join(x.contiguous().view(torch.uint8).numpy().tobytes() for x in given)).hexdigest()[:12]


# An id must give these tensors on every machine and in every release.
PINNED = {
    BASE: "c3fa425895b6",
    "q=0+5+3,kv=4+0+9,h=4/2,d=64,dtype=fp16,mask=rows,bias=blocks,alibi=1,sinks=1,seed=3": "beb1d0e7529d",
    "q=5,kv=70,h=2,d=128,dtype=bf16,values=offset,logits=-60000": "4f2aa66a685d",
    "q=5,kv=70,h=2,d=32,dtype=fp32,values=rising,views=broadcast+plain+plain+plain": "f80b3e9c4005",
    "q=5,kv=9,h=2,d=64,dtype=bf16,fp8=1": "e9a3dd31c736",
    "q=5,kv=9,h=4/2,d=64,dtype=bf16,fp8=qkv,e5m2=1,topk=4": "4b705a102277",
    "q=5,kv=9,h=2,d=64,dtype=fp16,b=2,causal=br,mask=documents,append=1,rotary=32,shared=3": "42da701233c3",
}


def test_tensors_are_pinned():
    assert {case: digest(case) for case in PINNED} == PINNED


@pytest.mark.parametrize("level", [-100, -60000, 133120])
def test_logits_lie_where_the_id_says(level):
    case = Case.parse(f"q=5,kv=9,h=2,d=64,dtype=fp16,logits={level}")
    inputs = tensors.build(case)
    logits = torch.einsum("qhd,khd->hqk", inputs.q.double(), inputs.k.double()) * case.softmax_scale
    assert (logits - level).abs().max() < 6 + abs(level) / 1000


def test_noise_multiplies_to_the_bits_that_dividing_gives():
    # A GPU divides by a constant in that way, so this is what keeps its inputs those of the CPU.
    sums = torch.arange(-131070, 131071).double()
    assert torch.equal((sums * (1 / 37837)).float(), (sums / 37837).float())


@pytest.mark.parametrize(
    ("changes", "spelt"),
    [
        ({"causal": "tl"}, "causal=tl"),
        ({"causal": "BR"}, "causal=br"),
        ({"causal": 1, "align": "TL"}, "causal=tl"),
        ({"alibi": "0", "sinks": 1}, "sinks=1"),
        ({"window": "3:"}, "window=3:"),
        ({"window": [3, None], "scale": 1, "values": None}, "window=3:,scale=1"),
    ],
)
def test_but_reads_values_as_an_id_does(changes, spelt):
    assert Case.parse(BASE).but(**changes) == Case.parse(f"{BASE},{spelt}")


@pytest.mark.parametrize(
    "changes", [{"causal": "top"}, {"causal": "tl", "align": "br"}, {"sinks": "maybe"}, {"page": 1.5}]
)
def test_but_refuses_what_an_id_would(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        Case.parse(BASE).but(**changes)


@pytest.mark.parametrize(
    ("off", "on"),
    [
        *((f"{key}=0", f"{key}=1") for key in ("alibi", "sinks", "latent", "fp8")),
        ("window=:", "window=03:"),
        ("views=plain+plain+plain+plain", "views=Packed+plain+plain+plain"),
        ("values=normal", "values=offset"),
    ],
)
def test_a_selector_can_ask_for_a_default(off, on):
    plain, other = (Case.parse(f"q=8,kv=8,h=2,d=16,dtype=fp16,{term}") for term in (off, on))
    selected = [[Selector.parse(term).matches(case) for case in (plain, other)] for term in (off, on, f"!{off}")]
    assert selected == [[True, False], [False, True], [False, True]]


@pytest.mark.parametrize("term", ["q=4", "q=4+4", "q=4x2", "kv=5+9", "h=2/2"])
def test_a_selector_matches_lengths_however_they_are_spelt(term):
    assert Selector.parse(term).matches(Case.parse("q=4+4,kv=5+9,h=2,d=16,dtype=fp16"))
