"""One attention layer of SGLang, set up and called as its model runner does. Repro scripts copy all of this."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.backends.adapters.served.steps import (
    Room,
    Step,
    capturing,
    model_config,
    model_folder,
    needing_its_kernels,
    room_for,
    starting,
)
from attn_conformance.backends.base import Unsupported
from attn_conformance.cases.case import Window


class SglangModel(NamedTuple):
    """All that is fixed when the engine starts."""

    backend: str | None  # None leaves the choice to SGLang, and so does a page of None
    latent: bool
    heads: int
    kv_heads: int
    d: int
    dtype: torch.dtype
    page: int | None
    room: Room
    window: int | None = None  # the keys before the query's own: a model's `sliding_window`, less one
    sinks: bool = False
    scale: float | None = None  # of MLA, where a backend may take it from the model's config and not from the layer


@cache
def start_sglang() -> None:
    from sglang.srt.plugins import load_plugins
    from sglang.srt.utils import device

    # It starts nvidia-smi for each set of arguments, and here nearly every case has its own.
    device.get_nvgpu_memory_capacity = cache(device.get_nvgpu_memory_capacity)
    load_plugins()


def server_arguments(model: SglangModel, device: torch.device) -> tuple[Any, Any]:
    """The arguments as the engine completes them, and the model's config. They are the process's from here on."""
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.runtime_context import publish
    from sglang.srt.server_args import ServerArgs

    start_sglang()
    described = model_config(model.heads, model.kv_heads, model.d, model.room.context, model.latent)
    described["architectures"] = ["DeepseekV3ForCausalLM" if model.latent else "LlamaForCausalLM"]
    if model.sinks:  # the engine knows from the architecture that a backend must have them
        described |= {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"}
    with model_folder(described) as folder:
        arguments = ServerArgs(
            model_path=folder,
            skip_tokenizer_init=True,
            device=device.type,
            dtype=str(model.dtype).removeprefix("torch."),
            attention_backend=model.backend,
            page_size=model.page,
            disable_hybrid_swa_memory=True,
        )
        arguments.resolve_once()
        publish(arguments, role="scheduler")
        config = ModelConfig.from_server_args(arguments)
    if model.scale is not None:
        config.scaling = model.scale
    return arguments, config


def cache_pool(model: SglangModel, page: int, device: str) -> Any:
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

    size = model.room.pages * page
    common = {"dtype": model.dtype, "layer_num": 1, "device": device, "enable_memory_saver": False}
    if model.latent:
        return MLATokenToKVPool(size, page, kv_lora_rank=512, qk_rope_head_dim=64, **common)
    return MHATokenToKVPool(size, page, head_num=model.kv_heads, head_dim=model.d, enable_alt_stream=False, **common)


def runner_without_weights(model: SglangModel, device: torch.device) -> Any:
    """A backend is made from the engine's model runner, whose own constructor would load a checkpoint."""
    from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.runtime_context import get_schedule
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    arguments, config = server_arguments(model, device)
    page = get_schedule().page_size
    if model.page not in (None, page):
        raise Unsupported(f"SGLang gives this backend pages of {page}")
    pool = cache_pool(model, page, device.type)
    if page == 1:
        allocator = TokenToKVPoolAllocator(pool.size, model.dtype, device.type, pool, need_sort=False)
    else:
        allocator = PagedTokenToKVPoolAllocator(pool.size, page, model.dtype, device.type, pool, need_sort=False)
    runner = ModelRunner.__new__(ModelRunner)
    vars(runner).update(
        server_args=arguments,
        model_config=config,
        model=torch.nn.Module(),
        device=device.type,
        gpu_id=device.index or 0,
        dtype=model.dtype,
        kv_cache_dtype=model.dtype,
        kv_cache_dtype_str="auto",
        page_size=page,
        max_running_requests=model.room.requests,
        max_total_num_tokens=pool.size,
        req_to_token_pool=ReqToTokenPool(model.room.requests, model.room.context, device.type, False),
        token_to_kv_pool=pool,
        token_to_kv_pool_allocator=allocator,
        use_mla_backend=model.latent,
        sliding_window_size=model.window,
        attention_chunk_size=None,
        is_hybrid_swa=False,
        is_draft_worker=False,
        draft_attention_backend=None,
        spec_algorithm=SpeculativeAlgorithm.NONE,
        hisparse_coordinator=None,
        init_new_workspace=False,
    )
    runner.init_runner_ids()
    return runner


def takes_two_parts(backend: str) -> bool:
    """Whether DeepSeek's code hands it the rotated columns apart from the others."""
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS

    return backend in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS


class SglangEngine:
    """The backend with its cache."""

    def __init__(self, model: SglangModel, device: torch.device) -> None:
        from sglang.srt.runtime_context import attention_backends

        self.model = model
        with starting("SGLang"):
            runner = self.runner = runner_without_weights(model, device)
            runner.prefill_attention_backend_str, self.name = attention_backends()
            runner.decode_attention_backend_str = self.name
            if model.backend not in (None, self.name):
                raise Unsupported(f"SGLang serves this layer with {self.name}")
            self.backend = runner._get_attention_backend()
            self.backend.prefill_attention_backend_str = runner.prefill_attention_backend_str
            self.backend.decode_attention_backend_str = self.name
            runner.runner_ids.bind_and_verify_backends([self.backend])

    def layer(self, scale: float, softcap: float | None) -> Any:
        """As a model's code makes it."""
        from sglang.srt.layers.radix_attention import RadixAttention

        model = self.model
        options = {"logit_cap": softcap or 0.0, "sliding_window_size": model.window or -1}
        width = 512 if model.latent else model.d
        return RadixAttention(model.heads, model.d, scale, model.kv_heads, 0, v_head_dim=width, **options)

    def new_batch(self, step: Step) -> Any:
        """Row 0 of the engine's table of slots belongs to the requests that pad a batch."""
        from sglang.srt.model_executor.forward_batch_info import ForwardBatch
        from sglang.srt.model_executor.forward_mode import ForwardMode

        decodes = max(step.q_lens) == 1 and min(step.kv_lens) > 1
        if self.model.latent and not decodes:
            raise Unsupported("a request's first token is prefilled, with K and V expanded for each head")
        rows = [*range(1, len(step.q_lens) + 1)] + [0] * step.absent
        return ForwardBatch(
            forward_mode=ForwardMode.DECODE if decodes else ForwardMode.EXTEND,
            batch_size=step.requests,
            input_ids=torch.zeros_like(step.positions),
            positions=step.positions,
            req_pool_indices=step.positions.new_tensor(rows),
            seq_lens=step.lengths.long(),
            seq_lens_sum=0,
            out_cache_loc=step.slots,
        )

    def describe(self, batch: Any, step: Step) -> None:
        """Tells the engine where the step's keys lie, and how many there are."""
        requests = len(step.q_lens)
        in_page = torch.arange(step.page, dtype=torch.int32, device=step.table.device)
        slots = (step.table[:requests, :, None] * step.page + in_page).flatten(1)
        table = self.runner.req_to_token_pool.req_to_token
        table[1 : requests + 1, : slots.shape[1]] = slots
        batch.seq_lens.copy_(step.lengths)
        batch.seq_lens_cpu = step.lengths_on_host.long()
        batch.seq_lens_sum = int(batch.seq_lens_cpu.sum())
        if not batch.forward_mode.is_decode():
            batch.extend_num_tokens = step.tokens
            batch.extend_seq_lens_cpu = step.q_lens
            batch.extend_prefix_lens_cpu = [keys - new for new, keys in zip(step.q_lens, step.kv_lens, strict=True)]
            batch.extend_seq_lens = step.starts.diff()
            batch.extend_prefix_lens = step.lengths - step.starts.diff()
            batch.extend_start_loc = step.starts[:-1]
        self.runner.runner_ids.bind_own_plan(batch)

    def prepare_graph(self, step: Step) -> int:
        """Makes the buffers that a CUDA graph reads. Gives the length of the requests that pad its batch."""
        if max(step.q_lens) > 1:
            raise Unsupported("SGLang captures attention only for decoding")
        try:
            self.backend.init_cuda_graph_state(step.requests, step.tokens)
            return int(self.backend.get_cuda_graph_seq_len_fill_value())
        except NotImplementedError:
            raise Unsupported("SGLang keeps this backend out of its CUDA graphs") from None

    def forward(self, layer: Any, batch: Any, step: Step, q: Tensor, k: Tensor, v: Tensor, **sinks: Tensor) -> Tensor:
        from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

        self.runner.token_to_kv_pool.set_kv_buffer(layer, step.earlier_slots(k), step.earlier(k), step.earlier(v))
        q, k, v = step.queries(q), step.newest(k), step.newest(v)
        with forward_context(ForwardContext(attn_backend=self.backend)), needing_its_kernels():
            if not self.model.latent:
                out = layer(q.flatten(1), k, v, batch, **sinks)
            elif takes_two_parts(self.name):
                out = layer(q[..., :512].contiguous(), v, v, batch, q_rope=q[..., 512:], k_rope=k[..., 512:])
            else:
                out = layer(q, k, v, batch)
        return out.reshape(step.tokens, self.model.heads, -1)


@lru_cache(maxsize=1)  # a process has one set of arguments at a time
def sglang_engine(model: SglangModel, device: torch.device) -> SglangEngine:
    return SglangEngine(model, device)


def through_sglang(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    window: Window | None,
    softcap: float | None,
    sinks: Tensor | None,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    backend: str | None,
    graph: dict[str, Any] | None = None,
) -> Tensor:
    """`graph` holds what lasts through the calls of one CUDA graph. Metadata is built outside the capture."""
    from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode

    state = {} if graph is None else graph
    first = not state
    if first:
        latent = k.shape[3] != v.shape[3]
        model = SglangModel(
            backend=backend,
            latent=latent,
            heads=q.shape[1],
            kv_heads=k.shape[2],
            d=k.shape[3],
            dtype=q.dtype,
            page=k.shape[1],
            room=room_for(q, k, block_table),
            window=window and window[0],
            sinks=sinks is not None,
            scale=float(scale) if latent else None,
        )
        state["engine"] = sglang_engine(model, q.device)
        state["step"] = Step(cu_seqlens_q, k.shape[1], block_table.shape[1], padded=graph is not None)
        state["no_length"] = 0 if graph is None else state["engine"].prepare_graph(state["step"])
    engine = state["engine"]
    step = state["step"]

    if not capturing(q):
        step.load(kv_lens, block_table, no_slot=0, no_length=state["no_length"])
        if first:
            state["batch"] = engine.new_batch(step)
        engine.describe(state["batch"], step)
    batch = state["batch"]
    layer = engine.layer(float(scale), softcap)
    further = {}
    if sinks is not None:  # in the dtype that gpt-oss keeps them in
        further["sinks"] = sinks.to(torch.float32 if engine.name == "trtllm_mha" else q.dtype)
    if graph is None:
        engine.backend.init_forward_metadata(batch)
        return step.in_the_calls_order(engine.forward(layer, batch, step, q, k, v, **further))

    if not batch.forward_mode.is_decode():
        raise Unsupported("a request's first token is prefilled, outside any graph")
    if not capturing(q):
        batch.num_padding = step.absent
        engine.backend.init_forward_metadata_out_graph(batch, in_capture=first)
        if "out" in state:  # before a replay, the engine only builds its metadata
            return state["out"]
    with model_capture_mode():
        engine.backend.init_forward_metadata_in_graph(batch)
        out = step.in_the_calls_order(engine.forward(layer, batch, step, q, k, v, **further))
    if first:
        engine.backend.on_after_cuda_graph_warmup()
    elif capturing(q):
        state["out"] = out
    return out
