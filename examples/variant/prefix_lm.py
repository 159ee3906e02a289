"""Causal attention in which every query also sees the whole of its sequence's prompt."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from attn_conformance import Extension, kernel


def prompt(case, rng):
    if not case.causal:
        return None  # the option means nothing here
    lengths = torch.tensor([rng.randint(0, keys) for keys in case.kv])
    return Extension(arguments={"prompt_lens": lengths}, also_visible=lambda b, h, q_idx, kv_idx: kv_idx < lengths[b])


@kernel(layout="bhsd", align="tl", backward=True, dtypes=("fp32", "bf16"), extensions=[prompt])
def prefix_lm(q, k, v, *, scale, causal, prompt_lens=None):
    if prompt_lens is None:
        return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
    query = torch.arange(q.shape[2], device=q.device)[:, None]
    key = torch.arange(k.shape[2], device=q.device)
    kept = (key <= query) | (key < prompt_lens[:, None, None, None])
    return scaled_dot_product_attention(q, k, v, kept, scale=scale, enable_gqa=True)
