"""Puts [B, S, H, D] tensors into the layouts that the direct calls need, and takes results back."""

import math
from itertools import accumulate

import torch
import torch.nn.functional as F


def heads_first(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def offsets(q, k, lengths):
    lengths = lengths or ([q.shape[1]] * len(q), [k.shape[1]] * len(k))
    starts = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=q.device) for each in lengths]
    return *starts, *map(max, lengths)


def packed(*tensors):
    return [x.flatten(0, 1) for x in tensors]


def unpacked(q, out, lse):
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def paged(k, v, page=16, unused=0.0, lengths=None):
    """The two caches, the block table and the lengths. Each request owns whole pages for a multiple of 256 keys."""
    used = lengths[1] if lengths else [k.shape[1]] * len(k)
    room = 256 * max(1, math.ceil(max(used) / 256))
    caches = (
        torch.cat([F.pad(part, (0, 0, 0, 0, 0, room - len(part)), value=unused) for part in x.split(used)])
        for x in packed(k, v)
    )
    table = torch.arange(len(used) * room // page, dtype=torch.int32, device=k.device).view(len(used), -1)
    return *(x.unflatten(0, (-1, page)) for x in caches), table, table.new_tensor(used)
