"""The serving engines' attention layers, through their own classes, called as in calls.py.

Each request is served in two steps, as in the engine: one that prefills its earlier keys, and then that of its queries.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import torch
from engine_calls import DEVICE, as_latent

NAME = "model.layers.0.attn"


def vllm_config(backend, heads, kv_heads, d, dtype, page, causal):
    from vllm import config
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.model_executor.models.registry import ModelRegistry

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": d, "hidden_size": heads * d}
    model = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 4096, **sizes}
    if d == 576:
        model |= {"model_type": "deepseek_v3", "kv_lora_rank": 512, "num_key_value_heads": heads, "head_dim": 64}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        return config.VllmConfig(
            model_config=config.ModelConfig(folder, dtype=dtype, skip_tokenizer_init=True),
            cache_config=config.CacheConfig(block_size=page),
            attention_config=config.AttentionConfig(backend=backend, use_non_causal=not causal),
            scheduler_config=config.SchedulerConfig(
                max_model_len=4096, max_num_batched_tokens=8192, is_encoder_decoder=False
            ),
        )


def vllm_step(builder, table, page, start, stop, causal):
    """The metadata and the slots of the step in which each request goes from `start` keys to `stop`."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    batch = len(table)
    positions = torch.arange(start, stop, device=DEVICE)
    slots = (table[:, positions // page].long() * page + positions % page).flatten()
    starts = torch.arange(batch + 1, dtype=torch.int32) * (stop - start)
    lengths = torch.full((batch,), stop, dtype=torch.int32)
    sizes = batch, len(slots), stop - start, stop
    common = CommonAttentionMetadata(starts.to(DEVICE), starts, lengths.to(DEVICE), *sizes, table, slots, causal)
    common.seq_lens_cpu_upper_bound = lengths
    common.is_prefilling = torch.full((batch,), stop - start > 1)
    return builder and builder.build(0, common), slots


def vllm_layer(backend, q, k, v, causal=True, scale=None, window=(-1, -1), unused=0.0, page=256, mla=False, **more):
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    q, k, v = as_latent(q, k, v) if mla else (q, k, v)
    batch, queries, heads, d = q.shape
    _, keys, kv_heads, _ = k.shape
    scale = d**-0.5 if scale is None else scale
    config = vllm_config(backend, heads, kv_heads, d, q.dtype, page, causal)
    config.cache_config.kv_cache_layout = "LBNHC"
    columns = 4096 // page
    pages = config.cache_config.num_gpu_blocks = 1 + batch * columns
    table = torch.arange(1, pages, dtype=torch.int32, device=DEVICE).view(batch, columns)
    init_workspace_manager(q.device)
    with set_current_vllm_config(config):
        with set_default_torch_dtype(q.dtype), q.device:
            more |= {"cache_config": config.cache_config, "prefix": NAME}
            if "softcap" in more:
                more["logits_soft_cap"] = more.pop("softcap")
            if mla:
                layer = MLAAttention(heads, scale, 128, 64, 128, None, 512, torch.nn.Linear(512, 256 * heads), **more)
            elif "chunk" in more:
                layer = ChunkedLocalAttention(heads, d, scale, more.pop("chunk"), kv_heads, **more)
            else:
                layer = Attention(heads, d, scale, kv_heads, per_layer_sliding_window=window[0] + 1 or None, **more)
        cache = q.new_full((pages, page, kv_heads, d if mla else 2 * d), unused)
        cache[0] = 0
        layer.bind_kv_cache(cache.transpose(1, 2))
        builder_class = layer.get_attn_backend().get_builder_cls()
        width = {"block_table_width": columns} if builder_class.requires_block_table_width else {}
        spec = layer.get_kv_cache_config(config).spec.copy_with_new_block_size(page)
        builder = builder_class(spec, [NAME], config, q.device, **width)

        if mla:  # its prefill needs weights, so every key is written at once
            slots = vllm_step(None, table, page, 0, keys, causal)[1]
            metadata, _ = vllm_step(builder, table, page, keys - queries, keys, causal)
            latent, rotated = k.flatten(0, 1).split([512, 64], -1)
            layer.update_kv_cache(latent[:, 0], rotated, layer.kv_cache, slots, metadata, "auto", layer._k_scale)
            out, _ = layer.impl.forward_mqa(q.flatten(0, 1).split([512, 64], -1), layer.kv_cache, metadata, layer)
            return out.view(batch, queries, heads, 512), None
        for start, stop in ((0, keys - queries), (keys - queries, keys))[keys == queries :]:
            metadata, slots = vllm_step(builder, table, page, start, stop, causal)
            step_q = q if stop == keys else q.new_zeros(batch, stop, heads, d)
            given = (x.flatten(0, 1).flatten(1).contiguous() for x in (step_q, k[:, start:stop], v[:, start:stop]))
            with set_forward_context({NAME: metadata}, config, slot_mapping={NAME: slots}):
                out = layer(*given)
    return out.view(q.shape), None


def sglang_layer(
    backend, q, k, v, causal=True, scale=None, window=(-1, -1), softcap=0.0, unused=0.0, page=1, prefills=True, **more
):
    """On the model runner of SGLang's own tests. Its models give a layer `sliding_window - 1` as its window."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
    from sglang.srt.model_executor.forward_mode import ForwardMode
    from sglang.test.kits.attention_unittest.attention_methods import dense_attention as kit

    q, k, v = (x.half() if DEVICE == "cpu" else x for x in (q, k, v))
    batch, queries, heads, d = q.shape
    _, keys, kv_heads, _ = k.shape
    left = None if window[0] < 0 else window[0]
    sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": d}
    scale = d**-0.5 if scale is None else scale
    layer = RadixAttention(**sizes, scaling=scale, layer_id=0, logit_cap=softcap, sliding_window_size=window[0])
    runner = None
    for start, stop in ((0, keys - queries), (keys - queries, keys))[keys == queries :]:
        mode = ForwardMode.DECODE if start and queries == 1 else ForwardMode.EXTEND
        lengths = (start,) * batch, (stop - start,) * batch
        case = kit.DenseAttentionCase("", backend, mode, heads, kv_heads, page, *lengths, left)
        if runner is None:
            model = kit.TinyModelConfig(**sizes, hidden_size=heads * d, context_len=4096, sliding_window_size=left)
            model.is_local_attention_model = False  # which means chunks, and which the kit sets for a window
            runner = kit.MockModelRunner(
                case=case, model_config=model, dtype=q.dtype, device=DEVICE, max_context_len=4096, head_dim=d
            )
            for cache in runner.token_to_kv_pool.get_kv_buffer(0):
                cache[page:] = unused
            attention = ATTENTION_BACKENDS[backend](runner)
        step = kit._make_forward_batch(case, runner, max_context_len=4096, device=DEVICE)
        if stop < keys and not prefills:  # the earlier keys are then only written to the cache
            for cache, x in zip(runner.token_to_kv_pool.get_kv_buffer(0), (k, v), strict=True):
                cache[step.out_cache_loc] = x[:, :stop].flatten(0, 1)
            continue
        step_q = q if stop == keys else q.new_zeros(batch, stop, heads, d)
        given = (x.flatten(0, 1).flatten(1).contiguous() for x in (step_q, k[:, start:stop], v[:, start:stop]))
        with forward_context(ForwardContext(attn_backend=attention)):
            attention.init_forward_metadata(step)
            out = layer(*given, step, **more)
    return out.view(q.shape), None


def sglang_latent_layer(backend, q, k, v, causal=True, scale=None, unused=0.0, page=1):
    """One step of decoding. Its prefill needs weights, so the earlier keys are written at once."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
    from sglang.srt.model_executor.forward_mode import ForwardMode
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
    from sglang.srt.runtime_context import get_parallel
    from sglang.test.kits.attention_unittest.attention_methods import mla_attention as kit

    get_parallel().override_permanently(attn_dcp_rank=0)
    q, k, v = as_latent(q, k, v)
    batch, _, heads, d = q.shape
    keys = k.shape[1]
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    case = kit.MLAAttentionCase("", backend, ForwardMode.DECODE, heads, page, (keys - 1,) * batch)
    model = kit.TinyMLAModelConfig(num_heads=heads, hidden_size=heads * d, context_len=4096, **widths)
    model.scaling = d**-0.5 if scale is None else scale
    runner = kit.MockMLAModelRunner(
        case=case, model_config=model, dtype=q.dtype, device=DEVICE, max_context_len=4096, **widths
    )
    attention = ATTENTION_BACKENDS[backend](runner)
    step = kit._make_forward_batch(case, runner, max_context_len=4096, device=DEVICE)
    cache = runner.token_to_kv_pool.get_key_buffer(0)
    cache[page:] = unused
    cache[runner.req_to_token_pool.req_to_token[:batch, : keys - 1].long()] = k[:, :-1]

    layer = RadixAttention(heads, d, model.scaling, 1, 0, v_head_dim=512)
    (query,) = q.unbind(1)
    key = k[:, -1].contiguous()
    value = v[:, -1].contiguous()
    with forward_context(ForwardContext(attn_backend=attention)):
        attention.init_forward_metadata(step)
        if backend in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS:
            out = layer(
                query[..., :512].contiguous(), value, value, step, q_rope=query[..., 512:], k_rope=key[..., 512:]
            )
        else:
            out = layer(query, key, value, step)
    return out.view(batch, 1, heads, 512), None


def with_head_dim(width, call, q, k, v, scale=None, **options):
    """For a backend that takes only wide heads. Columns of zeros change no logit."""
    d = q.shape[3]
    wide = (torch.nn.functional.pad(x, (0, width - d)) for x in (q, k, v))
    return call(*wide, scale=d**-0.5 if scale is None else scale, **options)[0][..., :d], None


_LATENT = {"mla": True, "page": 64}
_VLLM = {
    "auto": partial(vllm_layer, None),
    "flash-attn": partial(vllm_layer, "FLASH_ATTN"),
    "flash-attn-diffkv": partial(vllm_layer, "FLASH_ATTN_DIFFKV"),
    "flashinfer": partial(vllm_layer, "FLASHINFER", page=16),
    "flex-attention": partial(vllm_layer, "FLEX_ATTENTION", page=16),
    "triton-attn": partial(vllm_layer, "TRITON_ATTN"),
    "triton-attn-diffkv": partial(vllm_layer, "TRITON_ATTN_DIFFKV"),
    "triton-flash-attn": partial(with_head_dim, 256, partial(vllm_layer, "TRITON_FLASH_ATTN")),
    "auto-mla": partial(vllm_layer, None, **_LATENT),
    "flash-attn-mla": partial(vllm_layer, "FLASH_ATTN_MLA", **_LATENT),
    "flashmla": partial(vllm_layer, "FLASHMLA", **_LATENT),
    "triton-mla": partial(vllm_layer, "TRITON_MLA", **_LATENT),
}
_SGLANG = {
    "auto": partial(sglang_layer, "fa3"),  # its choice on Hopper
    "auto-mla": partial(sglang_latent_layer, "fa3"),
    "fa3": partial(sglang_layer, "fa3", page=256),  # as large as a tile of keys
    "fa3-mla": partial(sglang_latent_layer, "fa3"),
    "flashmla": partial(sglang_latent_layer, "flashmla", page=64),
    "trtllm-mha": partial(sglang_layer, "trtllm_mha", page=64),
    **{
        name.replace("_", "-") + suffix: partial(layer, name)
        for name in ("fa4", "flashinfer", "flex_attention", "torch_native", "triton")
        for suffix, layer in (("", sglang_layer), ("-mla", sglang_latent_layer))
    },
}
CALLS = {
    **{f"vllm-backend-{name}": ("vllm", "cuda", call) for name, call in _VLLM.items()},
    **{f"sglang-backend-{name}": ("sglang", DEVICE, call) for name, call in _SGLANG.items()},
}
