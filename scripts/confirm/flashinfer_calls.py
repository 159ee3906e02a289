"""FlashInfer's entry points, called as in calls.py."""

import math

import torch
import torch.nn.functional as F
from packing import offsets, packed, paged, unpacked


def flashinfer_call(
    entry, backend, q, k, v, causal=False, scale=None, window=None, lengths=None, mask=None, plan=None, **run
):
    import flashinfer

    options = {"sm_scale": scale, "window_left": window[0] if window else -1}
    options |= {"causal": causal, "custom_mask": None if mask is None else mask.flatten(), **(plan or {})}
    space = torch.zeros(2**27, dtype=torch.uint8, device="cuda")
    q_starts, k_starts, _, _ = offsets(q, k, lengths)
    heads = (q.shape[2], k.shape[2], q.shape[3])
    qs, ks, vs = packed(q, k, v)
    # Pages of one key, and one spare, so that the cache is never empty.
    pages = k_starts, torch.arange(len(ks), dtype=torch.int32, device="cuda"), k_starts.diff().clamp(max=1)
    cache = tuple((x if len(x) else x.new_zeros(1, *x.shape[1:]))[:, None] for x in (ks, vs))
    if entry == "single":
        out, lse = flashinfer.single_prefill_with_kv_cache(qs, ks, vs, backend=backend, return_lse=True, **options)
    elif entry in ("decode", "tensor-cores"):
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(space, use_tensor_cores=entry != "decode")
        wrapper.plan(*pages, *heads, 1, sm_scale=scale, q_data_type=q.dtype)
        out, lse = wrapper.run(qs, cache, return_lse=True)
    elif entry == "mla":  # the last 64 coordinates give the logits, and V is the latent
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(space, backend=backend)
        sizes = k_starts.diff(), heads[0], 512, 64, 1
        wrapper.plan(q_starts, *pages[:2], *sizes, causal, 0.125 if scale is None else scale, q.dtype, q.dtype)
        rotary = qs[..., -64:].contiguous(), cache[0][:, :, 0, -64:].contiguous()
        latent = F.pad(cache[1][:, :, 0], (0, 512 - heads[2]))
        out, lse = wrapper.run(qs.new_zeros(len(qs), heads[0], 512), rotary[0], latent, rotary[1], return_lse=True)
        out = out[..., : heads[2]]
    elif entry == "ragged":
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(space, backend=backend)
        wrapper.plan(q_starts, k_starts, *heads, q_data_type=q.dtype, **options)
        out, lse = wrapper.run(qs, ks, vs, return_lse=True)
    elif entry == "sinks":  # with sinks too low to take any weight
        compiled_in = {"head_dim_qk": heads[2], "head_dim_vo": heads[2], "window_left": options["window_left"]}
        wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(space, **compiled_in)
        wrapper.plan(q_starts, *pages, *heads, 1, q_data_type=q.dtype, **options)
        sinks = run.get("sinks", torch.full(heads[:1], -30.0, device="cuda"))
        return wrapper.run(qs, cache, sinks, heads[2] ** -0.5 if scale is None else scale).view(q.shape), None
    elif entry == "cascade":  # each request's first key is its first level
        wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, space)
        each = torch.arange(len(k_starts)).int().cuda()
        later = pages[1][~torch.isin(pages[1], k_starts)]
        levels = [each, k_starts - each], [k_starts[:-1], later], [pages[2]] * 2
        wrapper.plan([q_starts] * 2, *levels, *heads, 1, causal=causal, sm_scale=scale, q_data_type=q.dtype)
        return wrapper.run(qs, cache).view(q.shape), None
    else:
        layout, cache = (
            ("HND", tuple(x.transpose(1, 2).contiguous() for x in cache)) if entry == "hnd" else ("NHD", cache)
        )
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(space, layout, backend=backend)
        wrapper.plan(q_starts, *pages, *heads, 1, q_data_type=q.dtype, **options)
        out, lse = wrapper.run(qs, cache, return_lse=True, **run)
    return unpacked(q, out, lse.T * math.log(2))


def xqa(q, k, v, causal=False, scale=None, window=(-1, -1), sinks=None, unused=0.0, lengths=None, views=None):
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    *cache, table, used = paged(k, v, unused=unused, lengths=lengths)
    cache = [view(x) for view, x in zip(views, cache, strict=True)] if views else cache
    space = torch.zeros(2**28, dtype=torch.uint8, device="cuda")
    scale = q.shape[3] ** -0.5 if scale is None else scale
    options = {"bmm1_scale": scale, "window_left": window[0], "sinks": sinks}
    out = xqa_batch_decode_with_kv_cache(q.flatten(0, 1), tuple(cache), space, table, used, k.shape[1], **options)
    return out.unflatten(0, q.shape[:2]), None


def merge_of_empty_states(entry, q, k, v):
    import flashinfer

    out = torch.zeros_like(q[0])
    lse = torch.full(q.shape[1:3], -math.inf, device="cuda")
    if entry == "merge_state":
        out, lse = flashinfer.merge_state(out, lse, out, lse)
    else:
        out, lse = flashinfer.merge_states(torch.stack([out, out], 1), torch.stack([lse, lse], 1))
    return out[None], lse.T[None]
