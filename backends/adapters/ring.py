"""ring-attention-pytorch: ring attention in plain PyTorch, on two ranks."""

from functools import partial

import torch
from torch import Tensor

from attn_conformance.backends.adapters.translations import every_score
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.cases import Case

RING = Library(
    "ring-attention-pytorch",
    "ring_attention_pytorch",
    ("ring-attention-pytorch",),
    "pip install ring-attention-pytorch",
)


def ring(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, mask: Tensor | None, striped: bool) -> Tensor:
    from ring_attention_pytorch import ring_flash_attn

    rank = torch.distributed.get_rank()
    ranks = torch.distributed.get_world_size()
    own_keys = None
    if mask is not None:
        keys = mask[:, 0, 0].expand(len(q), -1)
        own_keys = (keys[:, rank::ranks] if striped else keys.chunk(ranks, 1)[rank]).contiguous()
    # Its query head h reads KV head h % Hkv.
    interleaved = q.unflatten(2, (k.shape[2], -1)).transpose(2, 3).flatten(2, 3)
    out = ring_flash_attn(
        interleaved, k, v, own_keys, causal, bucket_size=k.shape[1], ring_reduce_col=True, striped_ring_attn=striped
    )
    return out.unflatten(2, (-1, k.shape[2])).transpose(2, 3).flatten(2, 3)


def _only_padding(case: Case) -> str | None:
    return None if case.mask in (None, "left-pad", "right-pad") else "takes a mask only of each sequence's padding"


for name, split in (("ring-pytorch", "contiguous"), ("ring-pytorch-striped", "striped")):
    kernel(
        partial(ring, striped=split == "striped"),
        name=name,
        about=About(RING, f"ring_flash_attn(ring_reduce_col=True, striped_ring_attn={split == 'striped'})"),
        device="cpu",
        ranks=2,
        split=split,
        backward=True,
        dtypes="fp32",  # its running sums are in float32, and without autocast it multiplies them with V as it is
        mask_ranks=False,
        lacks=["dv"],
        conflicts=(("mask", "causal"),),
        declines=_only_padding,
        scratch_bytes=every_score,
    )
