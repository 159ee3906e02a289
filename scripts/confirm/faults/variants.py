"""Experiments on masks and biases that only one library has."""

import re

import torch
from bench import far_from, raises, textbook

from .overruns import under_memcheck


def image_wider_than_window_drops_values(b):
    """Every token lies in one image, so each query sees every key."""
    q, k, v = b.qkv(5, 96)  # few enough queries for the path that splits KV
    image = torch.tensor([[[0, 95]]], dtype=torch.int32, device=b.device)
    right = textbook(q, k, v)[0]
    assert not far_from(b.call(q, k, v, causal=True, mm_prefix_range=image)[0], right)[0]
    return far_from(b.call(q, k, v, causal=True, window=(15, 0), mm_prefix_range=image)[0], right)


def query_bias_overread(b):
    call = "b.call(*b.qkv({0}, 40), causal=True, qq_bias=torch.zeros({0}, {0}, device='cuda'))"
    said = under_memcheck(b, call.format(5))
    return bool(re.match("a read in kernel_unified_attention.* after .* of size 100 bytes", said)), said


def table_exceeds_shared_memory(b):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v = (x.transpose(1, 2).half() for x in b.qkv(150, 150, batch=2, d=64, grad=True, heads=(4, 4)))
    table = torch.randn(4, 300, device=b.device)
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 150, 150)
    attend = torch.compile(flex_attention, dynamic=True)
    return raises(lambda: attend(q, k, v, lambda s, b, h, i, j: s + table[h, j - i + 150], blocks), ["out of resource"])


def _keeps_all(b, h, q_idx, kv_idx, seqlen_info, aux_tensors):
    return kv_idx >= 0


def mask_mod_turns_band_off(b):
    """The forward pass is that of full attention, under causal masking and under a window."""
    q, k, v = b.qkv(150, 150)
    full = textbook(q, k, v)[0]
    bands = [{"causal": True}, {"window": (40, 9)}]
    gaps = [far_from(b.call(q, k, v, mask_mod=_keeps_all, **band)[0], full) for band in bands]
    return not any(is_far for is_far, _ in gaps), f"from full attention, {' and '.join(said for _, said in gaps)}"
