"""Each entry point called as its library's own examples would. Nothing here comes from the adapters.

Each takes [B, S, H, D] tensors and returns `(out, lse)`: out as q is, and the natural-log LSE as [B, H, Sq] or None.
Entry points for packed sequences read `lengths`, the lists of query and key lengths, when B is 1.
"""

from contextlib import nullcontext
from functools import partial

import engine_calls
import layer_calls
import ort_calls
import quantised_calls
import ring_calls
import torch
import torch.nn.functional as F
from flashinfer_calls import flashinfer_call, merge_of_empty_states, xqa
from packing import heads_first, offsets, packed, paged, unpacked

aten = torch.ops.aten


def sdpa(kernel, q, k, v, causal=False, scale=None, mask=None, bias=None):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.bias import causal_lower_right

    given = causal_lower_right(q.shape[1], k.shape[1]) if causal else bias if mask is None else mask
    grouped = {"enable_gqa": True} if q.shape[2] != k.shape[2] else {}
    with sdpa_kernel(getattr(SDPBackend, kernel)) if kernel else nullcontext():
        out = F.scaled_dot_product_attention(*heads_first(q, k, v), given, scale=scale, **grouped)
    return out.transpose(1, 2), None


def unforced(kernel, *inputs, **options):
    """Fails unless PyTorch takes `kernel`. The kernels that it would prefer on these inputs are turned off."""
    torch.backends.cuda.enable_cudnn_sdp(kernel == "cudnn")
    torch.backends.cuda.enable_flash_sdp(kernel != "efficient")
    with torch.autograd.profiler.profile() as trace:
        out = sdpa(None, *inputs, **options)
    ops = {event.name for event in trace.function_events if "_attention" in event.name}
    assert any(f"{kernel}_attention" in op for op in ops), ops
    return out


def cpu_flash(q, k, v, causal=False, scale=None, bias=None):
    op = aten._scaled_dot_product_flash_attention_for_cpu
    out, lse = op(*heads_first(q, k, v), is_causal=causal, attn_mask=bias, scale=scale)
    return out.transpose(1, 2), lse


def cuda_flash(q, k, v, causal=False, scale=None, window=(-1, -1)):
    sides = {"window_size_left": window[0], "window_size_right": window[1]}
    sizes = q.shape[1], k.shape[1]
    return aten._flash_attention_forward(q, k, v, None, None, *sizes, 0.0, causal, False, scale=scale, **sides)[:2]


def cuda_efficient(q, k, v, causal=False, scale=None, window=None, bias=None):
    options = {"scale": scale, "window_size": window and window[0] + 1}
    out, lse, *_ = aten._efficient_attention_forward(q, k, v, bias, *[None] * 4, 0.0, 2 * causal, True, **options)
    return out, lse[..., : q.shape[1]]


def cuda_cudnn(q, k, v, causal=False, scale=None, bias=None, dropout=0.0):
    op = aten._scaled_dot_product_cudnn_attention
    out, lse, *_ = op(*heads_first(q, k, v), bias, True, dropout, causal, scale=scale)
    return (None, None) if out is None else (out.transpose(1, 2), lse.flatten(2))


def flex(q, k, v, causal=False):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, q.shape[1], k.shape[1]) if causal else None
    out = torch.compile(flex_attention)(*heads_first(q, k, v), block_mask=blocks, enable_gqa=True)
    return out.transpose(1, 2), None


def torch_varlen(q, k, v, causal=False, scale=None, window=(-1, -1), lengths=None):
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    options = {"return_aux": AuxRequest(lse=True), "scale": scale, "window_size": (-1, 0) if causal else window}
    return unpacked(q, *varlen_attn(*packed(q, k, v), *offsets(q, k, lengths), **options))


def flash(version, entry, q, k, v, causal=False, scale=None, window=None, lengths=None, unused=0.0, **more):
    module = __import__({2: "flash_attn", 3: "flash_attn_interface", 4: "flash_attn.cute"}[version], fromlist=["*"])
    options = {"softmax_scale": scale, "causal": causal, **more, **({"window_size": window} if window else {})}
    if entry == "dense":
        return module.flash_attn_func(
            q, k, v, **options, **{"return_lse" if version == 4 else "return_attn_probs": True}
        )[:2]
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    varlen = dict(zip(names, offsets(q, k, lengths), strict=True))
    varlen["return_lse" if version == 4 else "return_attn_probs"] = True
    if entry == "varlen":
        return unpacked(q, *module.flash_attn_varlen_func(*packed(q, k, v), **options, **varlen)[:2])
    used = torch.full((len(q),), k.shape[1], dtype=torch.int32, device=q.device)
    if "paged" in entry:
        k, v, table, used = paged(k, v, 128 if version == 4 else 256, unused, lengths)
        options["block_table" if version == 2 else "page_table"] = table
    elif unused or not k.shape[1]:
        k, v = (F.pad(x, (0, 0, 0, 0, 0, 256), value=unused) for x in (k, v))
    if version == 4:
        varlen |= {"cu_seqlens_k": None, "seqused_k": used}
    if entry == "varlen-paged" or version == 4:
        return unpacked(q, *module.flash_attn_varlen_func(q.flatten(0, 1), k, v, **options, **varlen)[:2])
    return module.flash_attn_with_kvcache(q, k, v, cache_seqlens=used, return_softmax_lse=True, **options)[:2]


def cudnn_frontend(entry, q, k, v, causal=False, scale=None, window=None, lengths=None, unused=0.0, **more):
    import cudnn

    options = {"scale": scale, "is_causal": causal, "causal_bottom_right": bool(causal or window), **more}
    options |= {"window_left": window[0] + 1, "window_right": window[1]} if window else {}
    if entry == "dense":
        out, lse = cudnn.sdpa_torch(*heads_first(q, k, v), return_lse=True, **options)
        return out.transpose(1, 2), lse[..., 0]
    names = ("cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv")
    options |= dict(zip(names, offsets(q, k, lengths), strict=True))
    if entry == "paged":
        k, v, table, used = paged(k, v, 16, unused, lengths)
        options |= {"cu_seqlens_kv": None, "block_table": table, "seq_len_kv": used}
    out, lse = cudnn.sdpa_torch(
        q.flatten(0, 1), *((k, v) if entry == "paged" else packed(k, v)), return_lse=True, **options
    )
    return unpacked(q, out, lse[..., 0].T)


def xformers_call(op, blocks, q, k, v, causal=False, scale=None, window=None, bias=None, lengths=None):
    from xformers.ops import fmha

    masks = fmha.attn_bias
    ops = getattr(fmha, op)
    shape = q.shape
    lengths = lengths or ([q.shape[1]] * len(q), [k.shape[1]] * len(k))
    if blocks:
        bias = masks.BlockDiagonalMask.from_seqlens(*lengths)
        bias = bias.make_local_attention(window[0] + 1) if window else bias.make_causal() if causal else bias
    elif window:
        bias = masks.LocalAttentionFromBottomRightMask(*window)
    elif causal:
        bias = masks.LowerTriangularFromBottomRightMask()
    if blocks:
        q, k, v = (x[None] for x in packed(q, k, v))
    with torch.no_grad():
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, bias, scale=scale, op=ops.FwOp)
    if q.requires_grad:
        out = fmha.memory_efficient_attention(q, k, v, bias, scale=scale, op=(ops.FwOp, ops.BwOp))
    if blocks and op == "cutlass":
        lse = torch.cat([row[:, :length] for row, length in zip(lse, lengths[0], strict=True)], 1)[None]
    return unpacked(torch.empty(shape), out[0], lse[0]) if blocks else (out, lse[..., : shape[1]])


def xformers_packed(q, k, v, bias, scale):
    from xformers.ops import fmha

    inputs = (x[None] for x in packed(q, k, v))
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*inputs, bias, scale=scale, op=fmha.flash.FwOp)
    return unpacked(q, out[0], lse[0])


def xformers_padded(q, k, v, causal=False, scale=None):
    from xformers.ops.fmha import attn_bias as masks

    kind = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask if causal else masks.BlockDiagonalPaddedKeysMask
    bias = kind.from_seqlens([q.shape[1]] * len(q), 256, [k.shape[1]] * len(k))
    return xformers_packed(q, *(F.pad(x, (0, 0, 0, 0, 0, 256 - x.shape[1])) for x in (k, v)), bias, scale)


def xformers_split_k(q, k, v, window):
    from xformers.ops import fmha

    lengths = [q.shape[1]] * len(q), k.shape[1], [k.shape[1]] * len(k)
    bias = fmha.attn_bias.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local(*lengths, *window)
    queries = q.flatten(0, 1).unflatten(1, (k.shape[2], -1))[None]
    keys, values = (x.flatten(0, 1)[None, :, :, None].expand(-1, -1, -1, queries.shape[3], -1) for x in (k, v))
    out = fmha.memory_efficient_attention_forward(queries, keys, values, bias, op=fmha.triton_splitk.FwOp)
    return out.reshape(q.shape), None


def xformers_gappy(q, k, v, causal=False, scale=None, lengths=None):
    from xformers.ops.fmha import attn_bias as masks

    kind = masks.BlockDiagonalCausalWithOffsetGappyKeysMask if causal else masks.BlockDiagonalGappyKeysMask
    queries, keys = offsets(q, k, lengths)[:2]
    bias = kind.from_seqlens(queries.diff().tolist(), keys.tolist(), keys.diff().tolist())
    return xformers_packed(q, k, v, bias, scale)


def jax_call(implementation, q, k, v, causal=False, scale=None, window=None, bias=None, mask=None, gradients=False):
    import jax
    import numpy as np

    def over(x):
        dtype = None if x is None else {torch.bfloat16: "bfloat16", torch.bool: "bool"}.get(x.dtype, "float32")
        return None if x is None else jax.numpy.asarray(x.detach().float().cpu().numpy()).astype(dtype)

    def back(x):
        return torch.tensor(np.asarray(x.astype("float32")))

    attend = partial(
        jax.nn.dot_product_attention,
        bias=over(bias),
        mask=over(mask),
        scale=scale,
        is_causal=causal,
        local_window_size=window,
        implementation=implementation,
    )
    with jax.default_device(jax.devices("cpu" if implementation == "xla" else "cuda")[0]):
        if gradients:
            return [
                *map(
                    back, jax.grad(lambda *qkv: attend(*qkv).astype("float32").sum(), (0, 1, 2))(*map(over, (q, k, v)))
                )
            ]
        out, lse = attend(*map(over, (q, k, v)), return_residual=True)
    return back(out), back(lse).mT


# For each backend: the distribution whose version decides which deviations apply, the device, and the call.
CALLS = {
    **quantised_calls.CALLS,
    **layer_calls.CALLS,
    "torch-math": ("torch", "cpu", partial(sdpa, "MATH")),
    "torch-sdpa-cpu-flash": ("torch", "cpu", partial(sdpa, "FLASH_ATTENTION")),
    "torch-auto-cpu-flash": ("torch", "cpu", partial(sdpa, None)),
    "torch-cpu-flash": ("torch", "cpu", cpu_flash),
    "torch-sdpa-flash": ("torch", "cuda", partial(sdpa, "FLASH_ATTENTION")),
    "torch-sdpa-efficient": ("torch", "cuda", partial(sdpa, "EFFICIENT_ATTENTION")),
    "torch-sdpa-cudnn": ("torch", "cuda", partial(sdpa, "CUDNN_ATTENTION")),
    "torch-auto-flash": ("torch", "cuda", partial(unforced, "flash")),
    "torch-auto-efficient": ("torch", "cuda", partial(unforced, "efficient")),
    "torch-auto-cudnn": ("torch", "cuda", partial(unforced, "cudnn")),
    "torch-cuda-flash": ("torch", "cuda", cuda_flash),
    "torch-cuda-efficient": ("torch", "cuda", cuda_efficient),
    "torch-cuda-cudnn": ("torch", "cuda", cuda_cudnn),
    "torch-flex": ("torch", "cuda", flex),
    "torch-varlen": ("torch", "cuda", torch_varlen),
    **{
        f"flash-attn-{version}{suffix}": (distribution, "cuda", partial(flash, version, suffix[1:] or "dense"))
        for version, distribution in ((2, "flash-attn"), (3, "flash_attn_3 fa3-fwd"), (4, "flash-attn-4"))
        for suffix in ("", "-varlen", "-paged", *{2: ("-kvcache", "-varlen-paged"), 3: ("-kvcache",), 4: ()}[version])
    },
    **{
        f"flashinfer-{name}": ("flashinfer-python", "cuda", partial(flashinfer_call, *name.split("-")))
        for name in ("paged-fa2", "paged-fa3", "paged-auto", "ragged-fa2", "ragged-fa3", "single-fa2", "mla-fa3")
    },
    "flashinfer-paged-hnd-fa2": ("flashinfer-python", "cuda", partial(flashinfer_call, "hnd", "fa2")),
    "flashinfer-decode-tensor-cores": ("flashinfer-python", "cuda", partial(flashinfer_call, "tensor-cores", "fa2")),
    "flashinfer-sinks": ("flashinfer-python", "cuda", partial(flashinfer_call, "sinks", "auto")),
    "flashinfer-cascade": ("flashinfer-python", "cuda", partial(flashinfer_call, "cascade", "auto")),
    "flashinfer-xqa": ("flashinfer-python", "cuda", xqa),
    "flash-attn-2-deterministic": ("flash-attn", "cuda", partial(flash, 2, "dense", deterministic=True)),
    "flashinfer-paged-fixed-fa2": (
        "flashinfer-python",
        "cuda",
        partial(flashinfer_call, "paged", "fa2", plan={"fixed_split_size": 2048}),
    ),
    "flashinfer-decode": ("flashinfer-python", "cuda", partial(flashinfer_call, "decode", "fa2")),
    "flashinfer-mla": ("flashinfer-python", "cuda", partial(flashinfer_call, "mla", "fa2")),
    "flashinfer-merge-state": ("flashinfer-python", "cuda", partial(merge_of_empty_states, "merge_state")),
    "flashinfer-merge-states": ("flashinfer-python", "cuda", partial(merge_of_empty_states, "merge_states")),
    "xformers-cutlass": ("xformers", "cuda", partial(xformers_call, "cutlass", None)),
    "xformers-cutlass-varlen": ("xformers", "cuda", partial(xformers_call, "cutlass", "varlen")),
    "xformers-flash": ("xformers", "cuda", partial(xformers_call, "flash", None)),
    "xformers-flash-varlen": ("xformers", "cuda", partial(xformers_call, "flash", "varlen")),
    "xformers-flash-padded": ("xformers", "cuda", xformers_padded),
    "xformers-splitk-padded": ("xformers", "cuda", xformers_split_k),
    "xformers-flash-gappy": ("xformers", "cuda", xformers_gappy),
    **{
        f"cudnn-{entry}": ("nvidia-cudnn-frontend", "cuda", partial(cudnn_frontend, entry))
        for entry in ("dense", "ragged", "paged")
    },
    **{
        f"vllm-{name}": ("vllm", "cuda", call)
        for name, call in {
            "fa3-paged": partial(engine_calls.vllm_fa3, "paged", num_splits=0),
            "fa3-paged-graph": partial(engine_calls.vllm_fa3, "paged", num_splits=32),
            "fa3-varlen": partial(engine_calls.vllm_fa3, "varlen"),
            "fa3-mla": partial(engine_calls.vllm_fa3, "mla"),
            "flashmla": engine_calls.flashmla,
            "flashmla-sparse": engine_calls.flashmla_sparse,
            "cuda-merge": partial(engine_calls.vllm_merge_of_empty_states, "_custom_ops"),
        }.items()
    },
    **{
        name: (name.partition("-")[0], engine_calls.DEVICE, call)
        for name, call in {
            "vllm-triton-unified": partial(engine_calls.vllm_unified, False),
            "vllm-triton-unified-split": partial(engine_calls.vllm_unified, True),
            "vllm-triton-mla": engine_calls.vllm_mla,
            "vllm-triton-merge": partial(
                engine_calls.vllm_merge_of_empty_states, "v1.attention.ops.triton_merge_attn_states"
            ),
            "sglang-triton-extend": engine_calls.sglang_extend,
            "sglang-triton-decode": partial(engine_calls.sglang_decode, False),
            "sglang-triton-mla": partial(engine_calls.sglang_decode, True),
            "sglang-triton-prefill": engine_calls.sglang_prefill,
            "sglang-triton-merge": engine_calls.sglang_merge_of_empty_states,
        }.items()
    },
    **{
        f"ort-{name}{suffix}": (distribution, "cuda" if kernel else "cpu", partial(call, kernel))
        for name, call in {
            "gqa": partial(ort_calls.gqa, False),
            "gqa-append": partial(ort_calls.gqa, True),
            "mha": ort_calls.mha,
            "attention": ort_calls.attention,
        }.items()
        for suffix, distribution, kernel in (
            ("", "onnxruntime onnxruntime-gpu", None),
            ("-cuda-flash", "onnxruntime-gpu", 1),
            ("-cuda-efficient", "onnxruntime-gpu", 2),
        )
    },
    "ring-pytorch": ("ring-attention-pytorch", "cpu", partial(ring_calls.ring, False)),
    "ring-pytorch-striped": ("ring-attention-pytorch", "cpu", partial(ring_calls.ring, True)),
    "jax-xla": ("jax", "cpu", partial(jax_call, "xla")),
    "jax-cudnn": ("jax", "cuda", partial(jax_call, "cudnn")),
}
