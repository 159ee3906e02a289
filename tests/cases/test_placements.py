"""Each way to store the inputs catches the slip that it is for, and accuses no sound kernel."""

import pytest
import torch
from planted.harness import failures, run

from attn_conformance import Case, reference_attention
from attn_conformance.backends.call import Call
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import tensors

FORMAT = "h=2,d=16,dtype=fp32"


def right(q, k, v, **options):
    return reference_attention(q, k, v, **options)[0].to(q.dtype)


def by_broadcasting(q, k, v, bias):
    return right(q, k, v, bias=bias.expand(len(q), 2, -1, -1))


def first_axis_as_batch(q, k, v, bias):
    return by_broadcasting(q, k, v, bias[:, None] if bias.ndim == 3 else bias)


def scaled_by_spread(least):
    def attend(q, k, v):
        spread = (v.amax(1, keepdim=True) - v.amin(1, keepdim=True)).clamp(min=least)
        return right(q, k, v / spread) * spread

    return attend


def paged(skips_hidden_keys):
    def attend(q, k, v, block_table, kv_lens, causal, window):
        keys, values = (x[block_table[0]].flatten(0, 1)[: kv_lens[0]] for x in (k, v))
        hidden = len(keys) - 1 - window[0]
        scores = torch.einsum("qhd,khd->hqk", q, keys) / 4
        scores[..., :hidden] = -torch.inf
        first = hidden if skips_hidden_keys else 0
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., first:], values[first:])

    return attend


def with_contiguous_strides(q, k, v):
    return right(q, k, v.as_strided(v.shape, v.contiguous().stride()))


def leaking_queries(q, k, v):
    return right(q + 0 * q.roll(1, 0), k, v)


@pytest.mark.parametrize(
    ("terms", "sound", "faulty"),
    [
        ("q=5,kv=9,b=2,bias=per-head,rank=3", by_broadcasting, first_axis_as_batch),
        ("q=5,kv=9,values=flat", scaled_by_spread(1), scaled_by_spread(0)),
        ("q=1,kv=60,causal=br,window=9:,freed", paged(True), paged(False)),
        ("q=5,kv=9,views=plain+halves+halves+plain", lambda q, k, v: right(q, k, v), with_contiguous_strides),
        ("q=5,kv=9,b=2,poison=queries", lambda q, k, v: right(q, k, v), leaking_queries),
    ],
)
def test_a_slip_shows_and_its_sound_twin_passes(terms, sound, faulty):
    options = {"layout": "paged", "freed_pages": True} if "freed" in terms else {}
    case = f"{terms},{FORMAT}"
    assert not failures(run(Kernel(function=sound, device="cpu", **options), case))
    assert failures(run(Kernel(function=faulty, device="cpu", **options), case))


def test_freed_pages_go_only_to_a_kernel_that_declares_them():
    assert "freed" not in Kernel(function=paged(False), layout="paged").capabilities.features


def test_a_ragged_bias_holds_poison_past_each_sequence_and_nowhere_else():
    case = Case.parse(f"q=2+3,kv=4+6,bias=dense,poison=nan,{FORMAT}")
    backend = Kernel(function=lambda q, k, v, bias: q, device="cpu", layout="varlen")
    bias = Call(backend, case, tensors.build(case), torch.nan).options["bias"]
    assert bias[0, :, :2, :4].isfinite().all() and bias[1].isfinite().all()
    assert bias[0, :, 2:].isnan().all() and bias[0, :, :, 4:].isnan().all()
