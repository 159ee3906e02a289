"""The plain definition of attention that repro scripts carry. It shares no code with the oracle."""

import torch
from torch import Tensor

from attn_conformance.cases import Case


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    case: Case,
    mask: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows = []
    for n, (qn, kn, vn) in enumerate(zip(q.split(case.q), k.split(case.kv), v.split(case.kv), strict=True)):  # type: ignore[arg-type, unused-ignore]
        if case.heads != case.kv_heads:
            kn, vn = (x.repeat_interleave(case.heads // case.kv_heads, 1) for x in (kn, vn))
        s = torch.einsum("qhd,khd->hqk", qn, kn) * case.softmax_scale
        if case.causal or case.window or case.alibi:
            ahead = (
                torch.arange(len(kn))
                - torch.arange(len(qn))[:, None]
                - (len(kn) - len(qn) if case.align == "br" else 0)
            )
        if case.softcap:
            s = case.softcap * torch.tanh(s / case.softcap)
        if bias is not None:
            s = s + bias[n % len(bias), :, : len(qn), : len(kn)]
        if alibi_slopes is not None:
            s = s - alibi_slopes.double()[:, None, None] * ahead.abs()
        if mask is not None:
            s = s.masked_fill(~mask[n % len(mask), :, : len(qn), : len(kn)], -torch.inf)
        if case.causal:
            s = s.masked_fill(ahead > 0, -torch.inf)
        if case.window and case.window[0] is not None:
            s = s.masked_fill(ahead < -case.window[0], -torch.inf)
        if case.window and case.window[1] is not None:
            s = s.masked_fill(ahead > case.window[1], -torch.inf)
        if sinks is not None:
            s = torch.cat([s, sinks[:, None, None].expand(-1, len(qn), 1)], 2)
        empty = s.isneginf().all(2, keepdim=True)
        lse = s.masked_fill(empty, 0).logsumexp(2, keepdim=True)
        rows.append(((s - lse).exp()[..., : len(kn)] @ vn.transpose(0, 1), lse.masked_fill(empty, -torch.inf)))
    return tuple(torch.cat(x, 1).transpose(0, 1) for x in zip(*rows, strict=True))  # type: ignore[return-value]
