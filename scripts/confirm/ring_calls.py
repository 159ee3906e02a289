"""ring-attention-pytorch on two processes. The call gives the output and the gradients of its squares' sum."""

import multiprocessing
import os
import tempfile

import torch


def on_one_rank(rank, folder, striped, tensors, causal):
    from ring_attention_pytorch import ring_flash_attn

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    own = [(x[:, rank::2] if striped else x.chunk(2, 1)[rank]).clone().requires_grad_() for x in tensors]
    out = ring_flash_attn(*own, None, causal, own[0].shape[1], ring_reduce_col=True, striped_ring_attn=striped)
    torch.save([out.detach(), *torch.autograd.grad(out.square().sum(), own)], f"{folder}/{rank}.pt")


def ring(striped, q, k, v, causal=False):
    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=on_one_rank, args=(rank, folder, striped, (q, k, v), causal)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        first, second = (torch.load(f"{folder}/{rank}.pt") for rank in range(2))
    pairs = zip(first, second, strict=True)
    return [torch.stack(pair, 2).flatten(1, 2) if striped else torch.cat(pair, 1) for pair in pairs]
