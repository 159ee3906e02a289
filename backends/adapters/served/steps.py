"""One step of a serving engine, made from a call in the `paged` layout. Repro scripts copy all of this."""

import gc
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.backends.base import Unsupported


class Room(NamedTuple):
    """What an engine is started with. Most cases fit the least room, and so meet an engine that has served others."""

    requests: int
    tokens: int  # of one step
    context: int
    pages: int


def room_for(q: Tensor, k: Tensor, block_table: Tensor) -> Room:
    def at_least(least: int, needed: int) -> int:
        return max(least, 1 << (needed - 1).bit_length())

    pages, page = k.shape[:2]
    requests = at_least(256, len(block_table))
    context = at_least(4096, block_table.shape[1] * page)
    return Room(requests, at_least(2048, max(len(q), requests)), context, at_least(8192 // page, pages))


class Step:
    """The requests in the order in which an engine schedules them, which is from the fewest queries to the most.

    A CUDA graph is captured for a rounder number of requests and tokens, so `padded` adds some that are not there.
    Every tensor keeps its address from one `load` to the next, as a graph needs. No copy to the device waits for it.
    """

    def __init__(self, cu_seqlens_q: Tensor, page: int, columns: int, padded: bool) -> None:
        device = cu_seqlens_q.device
        bounds = cu_seqlens_q.tolist()
        counts = torch.tensor(bounds).diff().tolist()
        self.page = page
        self.order = sorted(range(len(counts)), key=counts.__getitem__)
        self.q_lens = [counts[request] for request in self.order]
        self.kv_lens: list[int] = []
        rows = [torch.arange(bounds[request], bounds[request + 1]) for request in self.order]
        self.rows = torch.cat(rows).to(device, non_blocking=True)  # where each token of the step lies in the call's Q

        self.tokens = graph_size(len(self.rows)) if padded else len(self.rows)
        self.requests = graph_size(len(counts)) if padded else len(counts)
        self.absent = self.requests - len(counts)
        self.starts = torch.zeros(self.requests + 1, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(self.requests, dtype=torch.int32, device=device)
        self.table = torch.zeros(self.requests, columns, dtype=torch.int32, device=device)
        self.positions = torch.zeros(self.tokens, dtype=torch.int64, device=device)
        self.slots = torch.zeros(self.tokens, dtype=torch.int64, device=device)  # that the step writes its keys to

    def load(self, kv_lens: Tensor, block_table: Tensor, *, no_slot: int, no_length: int) -> None:
        """`no_slot` and `no_length` are what the engine pads with."""
        self.kv_lens = kv_lens.cpu()[self.order].tolist()
        table = block_table.cpu()[self.order]
        self.set_lengths(self.q_lens + [0] * self.absent, self.kv_lens + [no_length] * self.absent)
        self.table[: len(table), : table.shape[1]].copy_(table, non_blocking=True)

        spans = zip(self.q_lens, self.kv_lens, strict=True)
        positions = torch.cat([torch.arange(keys - queries, keys) for queries, keys in spans])
        requests = torch.repeat_interleave(torch.tensor(self.q_lens))
        slots = table[requests, positions // self.page].long() * self.page + positions % self.page
        self.positions[: len(positions)].copy_(positions, non_blocking=True)
        self.slots.fill_(no_slot)
        self.slots[: len(slots)].copy_(slots, non_blocking=True)

    def set_lengths(self, q_lens: list[int], kv_lens: list[int]) -> None:
        self.starts_on_host = torch.tensor([0, *accumulate(q_lens)], dtype=torch.int32)
        self.starts.copy_(self.starts_on_host, non_blocking=True)
        self.lengths_on_host = torch.tensor(kv_lens, dtype=torch.int32)
        self.lengths.copy_(self.lengths_on_host, non_blocking=True)

    def make_dummy(self) -> None:
        """The batch that vLLM captures: every request is there, with an even share of the tokens and no earlier key."""
        counts = [(self.tokens + request) // self.requests for request in range(self.requests)]
        self.set_lengths(counts, counts)
        self.table.zero_()

    def with_padding(self, x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x, (0, 0, 0, 0, 0, self.tokens - len(x)))

    def queries(self, q: Tensor) -> Tensor:
        return self.with_padding(q[self.rows])

    def newest(self, cache: Tensor) -> Tensor:
        """Each query's own key or value, which the layer is handed beside it."""
        return self.with_padding(cache.flatten(0, 1)[self.slots[: len(self.rows)]])

    def earlier(self, cache: Tensor) -> Tensor:
        """What each slot holds before the step, from page 1 on. No engine gives page 0 to a request."""
        return cache.flatten(0, 1).index_fill(0, self.slots[: len(self.rows)], 0)[self.page :]

    def earlier_slots(self, cache: Tensor) -> Tensor:
        return torch.arange(self.page, len(cache) * self.page, device=cache.device)

    def in_the_calls_order(self, out: Tensor) -> Tensor:
        real = out[: len(self.rows)]
        return torch.empty_like(real).index_copy_(0, self.rows, real)


def graph_size(count: int) -> int:
    """Both engines capture batches of 1, 2 and 4, and then of each multiple of 8."""
    return 1 << (count - 1).bit_length() if count <= 8 else count + -count % 8


def capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def model_config(heads: int, kv_heads: int, d: int, context: int, latent: bool) -> dict[str, Any]:
    """The config.json of a model with one layer."""
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": d,
        "hidden_size": heads * d,
        "max_position_embeddings": context,
    }
    if latent:
        config |= {"model_type": "deepseek_v3", "num_key_value_heads": heads, "head_dim": 64, "kv_lora_rank": 512}
        config |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    return config


@contextmanager
def model_folder(config: dict[str, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


@contextmanager
def needing_its_kernels() -> Iterator[None]:
    """Some backends import their kernels only when they are called."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Unsupported(f"it needs {error.name} for this call, which is not installed") from error


@contextmanager
def starting(engine: str) -> Iterator[None]:
    """An engine that will not start with a layer has said that it does not support it."""
    gc.collect()  # an earlier engine's parts refer to each other, and can hold a gigabyte of workspace
    try:
        yield
    except (AssertionError, NotImplementedError, ValueError) as error:
        raise Unsupported(f"{engine} does not start with this layer: {type(error).__name__}: {error}") from error
