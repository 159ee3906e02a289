"""One attention layer of vLLM, set up and called as its model runner does. Repro scripts copy all of this."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.backends.adapters.served.steps import (
    Room,
    Step,
    capturing,
    interpreted,
    model_config,
    model_folder,
    needing_its_kernels,
    room_for,
    starting,
)
from attn_conformance.backends.base import Unsupported
from attn_conformance.cases.case import Window

LAYER_NAME = "model.layers.0.self_attn.attn"


class VllmLayer(NamedTuple):
    """All that is fixed when the engine starts."""

    backend: str | None  # None leaves the choice to vLLM
    latent: bool
    heads: int
    kv_heads: int
    d: int
    dv: int
    dtype: torch.dtype
    page: int
    room: Room
    scale: float = 1.0
    causal: bool = True
    window: int | None = None  # in keys, the query's own among them, as a model's `sliding_window` is
    chunk: int | None = None
    softcap: float | None = None
    slopes: tuple[float, ...] | None = None
    sinks: tuple[float, ...] | None = None
    fp8_scales: tuple[float | None, float, float] | None = None  # of Q, K and V


@cache
def start_vllm() -> Any:
    """What a process does once. Gives the platform."""
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability, UnspecifiedPlatform

    class Interpreter(UnspecifiedPlatform):  # type: ignore[misc]
        """vLLM has no platform that runs Triton on a CPU."""

        device_type = "cpu"

        @classmethod
        def is_pin_memory_available(cls) -> bool:
            return False

        @classmethod
        def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **_: Any) -> str:
            asked = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
            if reasons := selected_backend.get_class().validate_configuration(**asked):
                raise ValueError(f"Reason: {reasons}")
            return selected_backend.get_path()

    if interpreted():
        vllm.platforms.current_platform = Interpreter()
        vars(torch.cuda)["get_device_capability"] = lambda device=None: (9, 0)  # the write to the cache asks
    platform = vllm.platforms.current_platform

    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.workspace import init_workspace_manager

    class OneLayer(torch.nn.Module):
        """Only its signatures are read. vLLM would start a process to read those of a model of its own."""

        def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
        def embed_input_ids(self, input_ids: Tensor) -> None: ...
        def forward(self, input_ids: Tensor, positions: Tensor) -> None: ...
        def compute_logits(self, hidden_states: Tensor) -> None: ...

    load_general_plugins()
    ModelRegistry.register_model("OneLayerForCausalLM", OneLayer)
    init_workspace_manager(torch.device(platform.device_type))
    return platform


def vllm_config(layer: VllmLayer) -> Any:
    from vllm import config

    start_vllm()
    room = layer.room
    described = model_config(layer.heads, layer.kv_heads, layer.d, room.context, layer.latent)
    with model_folder(described | {"architectures": ["OneLayerForCausalLM"]}) as folder:
        model = config.ModelConfig(folder, dtype=layer.dtype, skip_tokenizer_init=True, max_model_len=room.context)
        return config.VllmConfig(
            model_config=model,
            cache_config=config.CacheConfig(block_size=layer.page, cache_dtype="fp8" if layer.fp8_scales else "auto"),
            attention_config=config.AttentionConfig(backend=layer.backend, use_non_causal=not layer.causal),
            scheduler_config=config.SchedulerConfig(
                max_model_len=room.context,
                max_num_seqs=room.requests,
                max_num_batched_tokens=room.tokens,
                is_encoder_decoder=False,
            ),
        )


def announce_head_dim(layer: VllmLayer, config: Any) -> None:
    """Some backends keep V's head dim on their class, where this process's other layers have put theirs."""
    if layer.backend and hasattr(chosen := config.attention_config.backend.get_class(), "set_head_size_v"):
        chosen.set_head_size_v(layer.dv)


def attention_module(layer: VllmLayer, config: Any) -> Any:
    """As a model's code makes it."""
    from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention

    common = {"cache_config": config.cache_config, "prefix": LAYER_NAME}
    if layer.latent:
        # Decoding is handed queries that already hold this projection.
        unused = torch.nn.Linear(512, layer.heads * 256, bias=False).requires_grad_(False)
        return MLAAttention(layer.heads, layer.scale, 128, 64, 128, None, 512, unused, **common)
    common |= {"num_kv_heads": layer.kv_heads, "alibi_slopes": layer.slopes and list(layer.slopes)}
    if layer.chunk:
        return ChunkedLocalAttention(layer.heads, layer.d, layer.scale, layer.chunk, **common)
    if layer.sinks:
        common["sinks"] = torch.tensor(layer.sinks)
    common |= {"logits_soft_cap": layer.softcap, "per_layer_sliding_window": layer.window, "head_size_v": layer.dv}
    return Attention(layer.heads, layer.d, layer.scale, **common)


def load_fp8_scales(module: Any, q_scale: float | None, k_scale: float, v_scale: float) -> None:
    """As from a checkpoint."""
    if module.query_quant is not None and not q_scale:
        raise Unsupported("with an fp8 cache it rounds Q to fp8 too")
    if module.query_quant is None and q_scale:
        raise Unsupported("takes no fp8 Q")
    for name, scale in (("q", q_scale or 1.0), ("k", k_scale), ("v", v_scale)):
        getattr(module, f"_{name}_scale").fill_(scale)
        setattr(module, f"_{name}_scale_float", scale)
    module._k_scale_cpu.fill_(k_scale)
    module._v_scale_cpu.fill_(v_scale)


class VllmEngine:
    """The layer with its cache and its metadata builder."""

    def __init__(self, layer: VllmLayer, device: torch.device) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.utils.torch_utils import set_default_torch_dtype

        self.layer = layer
        with starting("vLLM"):
            self.config = vllm_config(layer)
            announce_head_dim(layer, self.config)
            with set_current_vllm_config(self.config):
                with set_default_torch_dtype(layer.dtype), device:
                    self.module = attention_module(layer, self.config)
                self.module.impl.process_weights_after_loading(layer.dtype)
                if layer.fp8_scales:
                    load_fp8_scales(self.module, *layer.fp8_scales)
                self.make_cache(device)
        self.writes_apart = layer.latent or not self.module.get_attn_backend().forward_includes_kv_cache_update

    def make_cache(self, device: torch.device) -> None:
        from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
        from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
        from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
        from vllm.v1.worker.gpu import attn_utils

        config = self.config
        layers = attn_utils.get_kv_cache_layer_configs(config)
        layouts = [layout.name for layout in get_supported_kv_cache_layouts([self.module.get_attn_backend()])]
        resolve_kv_cache_layout(config, [layouts], layers.values())
        (group,) = get_global_kv_cache_groups(config, [layers])
        if group.block_size != self.layer.page:
            raise Unsupported(f"it gives this layer pages of {group.block_size}")
        pages = config.cache_config.num_gpu_blocks = self.layer.room.pages
        self.columns = group.block_table_width(config, self.layer.room.context)
        self.plan = get_kv_cache_config_builder(config).get_kv_cache_config_from_groups(config, [group], pages)
        self.groups, support, kernel_pages = attn_utils.init_attn_backend(self.plan, config, device)
        self.graphs = support.min_cg_support.name
        modules = config.compilation_config.static_forward_context
        attn_utils.init_kv_cache(modules, self.plan, device, kernel_pages, config, attn_groups=self.groups[0])

    def metadata(self, step: Step, for_capture: bool) -> Any:
        from vllm.v1.worker.gpu.attn_utils import build_attn_metadata

        longest = max(step.q_lens)
        if for_capture and longest > 1:  # a graph for mixed batches must serve any way to share out its tokens
            longest = step.tokens
        return build_attn_metadata(
            attn_groups=self.groups,
            kv_cache_config=self.plan,
            num_reqs=step.requests,
            num_tokens=step.tokens,
            query_start_loc_gpu=step.starts,
            query_start_loc_cpu=step.starts_on_host,
            max_query_len=longest,
            seq_lens=step.lengths,
            seq_lens_cpu_upper_bound=step.lengths_on_host,
            max_seq_len=self.layer.room.context if for_capture else max(step.kv_lens),
            block_tables=[step.table],
            slot_mappings=step.slots[None],
            positions=step.positions,
            is_prefilling=step.starts_on_host.diff() > 1,
            causal=self.layer.causal,
            for_cudagraph_capture=for_capture,
        )

    def check_queries(self) -> None:
        """A backend may round Q by itself, for some requests, which no case with an fp8 cache allows."""
        builder = self.groups[0][0].get_metadata_builder()
        dtype_of_q = getattr(builder, "q_data_type_prefill", self.layer.dtype)
        if dtype_of_q != self.layer.dtype and self.module.query_quant is None:
            raise Unsupported("with an fp8 cache, its kernels round Q to fp8 by themselves")

    def check_graph(self, step: Step) -> None:
        if self.graphs == "NEVER":
            raise Unsupported("vLLM keeps this backend out of its CUDA graphs")
        if not self.writes_apart:
            raise Unsupported("its cache is filled by steps of its own, which a graph cannot hold")
        if self.graphs != "ALWAYS" and max(step.q_lens) > 1:
            raise Unsupported("vLLM captures this backend only for decoding")
        if step.tokens > (self.config.compilation_config.max_cudagraph_capture_size or 0):
            raise Unsupported("vLLM captures no batch of this size")

    def forward(self, step: Step, metadata: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from vllm.forward_context import set_forward_context

        module = self.module
        with set_forward_context(metadata, self.config, step.tokens, slot_mapping={LAYER_NAME: step.slots}):
            if self.layer.latent:
                return self.decode_latent(step, metadata[LAYER_NAME], q, k)
            if self.writes_apart:
                earlier = step.earlier(k), step.earlier(v)
                module.impl.do_kv_cache_update(module, *earlier, module.kv_cache, step.earlier_slots(k))
            out = module(step.queries(q).flatten(1), step.newest(k), step.newest(v))
        return out.unflatten(1, (self.layer.heads, self.layer.dv))

    def prefill_each_page(self, keys: Tensor, values: Tensor) -> None:
        """Fills the cache of a backend that writes only in its `forward`. Each page is a request of its own."""
        from vllm.forward_context import set_forward_context

        page = self.layer.page
        pages = torch.arange(1, len(keys) // page + 1, dtype=torch.int32, device=keys.device)
        for some in pages.split(min(self.layer.room.requests, self.layer.room.tokens // page)):
            step = Step(page * torch.arange(len(some) + 1, device=keys.device), page, self.columns, padded=False)
            step.load(torch.full_like(some, page), some[:, None], no_slot=-1, no_length=0)
            metadata = self.metadata(step, for_capture=False)
            queries = keys.new_zeros(step.tokens, self.layer.heads * self.layer.d)
            with set_forward_context(metadata, self.config, step.tokens, slot_mapping={LAYER_NAME: step.slots}):
                self.module(queries, keys[step.slots - page], values[step.slots - page])

    def decode_latent(self, step: Step, metadata: Any, q: Tensor, k: Tensor) -> Tensor:
        """The part of the layer that lies between its two projections."""
        module = self.module
        if metadata.num_prefills:
            raise Unsupported("vLLM prefills this batch, with K and V expanded for each head")
        for keys, slots in ((step.earlier(k), step.earlier_slots(k)), (step.newest(k), step.slots)):
            latent = keys[:, 0, :512].contiguous()
            module.update_kv_cache(latent, keys[..., 512:], module.kv_cache, slots, metadata, "auto", module._k_scale)
        # Some backends read more heads than there are, and the layer leaves room for those.
        heads = module.q_pad_num_heads or self.layer.heads
        absorbed = q.new_empty(heads, step.tokens, 512).resize_(self.layer.heads, step.tokens, 512).transpose(0, 1)
        rotated = q.new_empty(step.tokens, heads, 64).resize_(step.tokens, self.layer.heads, 64)
        queries = step.queries(q)
        both = absorbed.copy_(queries[..., :512]), rotated.copy_(queries[..., 512:])
        out, _ = module.impl.forward_mqa(both, module.kv_cache, metadata, module)
        return out.view(-1, self.layer.heads, 512)


@lru_cache(maxsize=4)
def vllm_engine(layer: VllmLayer, device: torch.device) -> VllmEngine:
    return VllmEngine(layer, device)


def compiling_each_layer() -> Any:
    """An engine compiles for one model, and this process meets hundreds. Past a limit, torch.compile would raise."""
    return torch._dynamo.config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20, specialize_float=True)


def dequantised(x: Tensor, scale: float | None, dtype: torch.dtype) -> Tensor:
    """The layer rounds to fp8 itself. 16 bits are near enough for that to give the case's values back."""
    return x if scale is None else (x.float() * scale).to(dtype)


def through_vllm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    chunk: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    q_scale: float | None,
    k_scale: float | None,
    v_scale: float | None,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    backend: str | None,
    graph: dict[str, Any] | None = None,
) -> Tensor:
    """`graph` holds what lasts through the calls of one CUDA graph. Metadata is built outside the capture."""
    start_vllm()
    from vllm.config import set_current_vllm_config

    dtype = torch.bfloat16 if q_scale else q.dtype
    state = {} if graph is None else graph
    first = not state
    if first:
        left = window and window[0]
        layer = VllmLayer(
            backend=backend,
            latent=(k.shape[2], k.shape[3], v.shape[3]) == (1, 576, 512),
            heads=q.shape[1],
            kv_heads=k.shape[2],
            d=k.shape[3],
            dv=v.shape[3],
            dtype=dtype,
            page=k.shape[1],
            room=room_for(q, k, block_table),
            scale=float(scale),
            causal=causal,
            window=None if left is None else left + 1,
            chunk=chunk,
            softcap=softcap,
            slopes=None if alibi_slopes is None else tuple(alibi_slopes.tolist()),
            sinks=None if sinks is None else tuple(sinks.tolist()),
            fp8_scales=(q_scale, k_scale, v_scale) if k_scale and v_scale else None,
        )
        state["engine"] = vllm_engine(layer, q.device)
        state["step"] = Step(cu_seqlens_q, layer.page, state["engine"].columns, padded=graph is not None)
    engine = state["engine"]
    step = state["step"]
    announce_head_dim(engine.layer, engine.config)
    engine.check_queries()
    warms_up = first and graph is not None
    if warms_up:
        engine.check_graph(step)

    with set_current_vllm_config(engine.config), needing_its_kernels(), compiling_each_layer():
        q = dequantised(q, q_scale, dtype)
        k = dequantised(k, k_scale, dtype)
        v = dequantised(v, v_scale, dtype)
        engine.module.kv_cache.zero_()
        if not capturing(q):
            step.load(kv_lens, block_table, no_slot=-1, no_length=0)
            if not engine.writes_apart:
                engine.prefill_each_page(step.earlier(k), step.earlier(v))
            if warms_up:
                step.make_dummy()
            state["metadata"] = engine.metadata(step, for_capture=warms_up)
        if "out" in state:  # before a replay, the engine only builds its metadata
            return state["out"]
        out = step.in_the_calls_order(engine.forward(step, state["metadata"], q, k, v))
        if warms_up:  # a call leaves its plan in the metadata, and the graph has to make its own
            state["metadata"] = engine.metadata(step, for_capture=True)
        elif capturing(q):
            state["out"] = out
        return out
