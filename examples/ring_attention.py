"""Ring attention on two ranks, forward and backward: attn-conformance run --backend examples/ring_attention.py

Each rank keeps its queries. K and V go round the ring, and in the backward pass their gradients go with them.
"""

import torch
import torch.distributed as dist

from attn_conformance import kernel


def positions(rank, tokens):
    """Under `zigzag`, rank r of N has chunks r and 2N - 1 - r of 2N."""
    chunks = torch.arange(tokens * dist.get_world_size()).chunk(2 * dist.get_world_size())
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def passed_on(x):
    """Sends `x` to the next rank, and gives what the one before has sent."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks == 1:  # gloo cannot send to itself
        return x
    received = torch.empty_like(x)
    sending = dist.P2POp(dist.isend, x, (rank + 1) % ranks)
    receiving = dist.P2POp(dist.irecv, received, (rank - 1) % ranks)
    for request in dist.batch_isend_irecv([sending, receiving]):
        request.wait()
    return received


def logits(q, k, step, scale, causal, window, mask):
    """Of this rank's queries with the keys that it holds at `step`. The options describe the whole sequence."""
    rows = positions(dist.get_rank(), q.shape[2]).to(q.device)
    columns = positions((dist.get_rank() - step) % dist.get_world_size(), k.shape[2]).to(q.device)
    ahead = columns - rows[:, None]
    left, right = window or (None, None)
    visible = ahead <= 0 if causal else torch.ones_like(ahead, dtype=torch.bool)
    if left is not None:
        visible &= ahead >= -left
    if right is not None:
        visible &= ahead <= right
    if mask is not None:
        length = q.shape[2] * dist.get_world_size()
        visible = visible & mask.expand(-1, -1, length, length)[:, :, rows[:, None], columns]
    return (q @ k.mT * scale).masked_fill(~visible, -torch.inf)


def weights(scores, lse):
    """A row with no keys has an LSE of -inf, and no weights."""
    return (scores - lse.nan_to_num(neginf=0.0)[..., None]).exp()


class Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, kv, *options):
        out = torch.zeros_like(q)
        lse = torch.full_like(q[..., 0], -torch.inf)
        own = kv
        for step in range(dist.get_world_size()):
            kv = passed_on(kv) if step else kv
            scores = logits(q, kv[0], step, *options)
            merged = torch.logaddexp(lse, scores.logsumexp(-1))
            out = out * weights(lse[..., None], merged) + weights(scores, merged) @ kv[1]
            lse = merged
        ctx.save_for_backward(q, own, out, lse)
        ctx.options = options
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx, dout, _):
        q, kv, out, lse = ctx.saved_tensors
        scale = ctx.options[0]
        dq = torch.zeros_like(q)
        dkv = torch.zeros_like(kv)
        for step in range(dist.get_world_size()):
            p = weights(logits(q, kv[0], step, *ctx.options), lse)
            ds = p * (dout @ kv[1].mT - (dout * out).sum(-1, keepdim=True)) * scale
            dq += ds @ kv[0]
            dkv += torch.stack([ds.mT @ q, p.mT @ dout])
            kv, dkv = passed_on(torch.stack([kv, dkv]))
        return dq, dkv, None, None, None, None


@kernel(ranks=2, split="zigzag", layout="bhsd", backward=True, mask_ranks=False, head_dims=(32, 64, 128))
def ring(q, k, v, *, scale, causal, window, mask):
    if k.shape != v.shape:
        raise ValueError("K and V travel in one tensor, so they need one head dim")
    kv = torch.stack([k, v]).float().repeat_interleave(q.shape[1] // k.shape[1], 2)
    out, lse = Ring.apply(q.float(), kv, scale, causal, window, mask)
    return out.to(q.dtype), lse
