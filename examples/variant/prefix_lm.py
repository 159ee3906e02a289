"""Causal attention in which every query also sees the whole of its sequence's prompt."""

import torch

from attn_conformance import Extension, kernel


def prompt(case, rng):
    if not case.causal:
        return None  # the option means nothing here
    lengths = torch.tensor([rng.randint(0, keys) for keys in case.kv])
    return Extension(arguments={"prompt_lens": lengths}, also_visible=lambda b, h, q_idx, kv_idx: kv_idx < lengths[b])


@kernel(layout="bhsd", align="tl", backward=True, dtypes=("fp32", "bf16"), extensions=[prompt])
def prefix_lm(q, k, v, *, scale, causal, prompt_lens=None):
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = scale * (q.float() @ keys.mT)
    if causal:
        key = torch.arange(k.shape[2], device=q.device)
        kept = key <= torch.arange(q.shape[2], device=q.device)[:, None]
        if prompt_lens is not None:
            kept = kept | (key < prompt_lens[:, None, None, None])
        scores = scores.masked_fill(~kept, -torch.inf)
    return (scores.softmax(3) @ values).to(q.dtype)
