"""Calls on a side stream and through a CUDA graph. Repro scripts copy these functions, so they stand alone."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor


class NotCapturable(Exception):
    """The call does something that a CUDA graph cannot hold, such as reading a length on the host."""


@cache
def side_stream() -> Any:
    return torch.cuda.Stream()


def bytes_of(x: Tensor) -> Tensor:
    """All of its storage. Writing to this does not count as a change for autograd."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def restore(storages: list[Tensor], values: list[Tensor]) -> None:
    for x, value in zip(storages, values, strict=True):
        x.copy_(value)


def tensors_in(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, (tuple, list)) else [returned, None]


def on_side_stream(call: Callable[[], Any], inputs: list[Tensor], *, busy: str, seconds: float) -> list[Any]:
    """What `call` returns, as the side stream sees it. One stream, "side" or "default", is kept busy meanwhile.

    Work that goes to the default stream then runs too early to see the inputs, or too late for its results.
    """
    storages = [bytes_of(x) for x in inputs]
    values = [x.clone() for x in storages]
    for x in storages:
        x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream() if busy == "side" else torch.cuda.default_stream()):
        torch.cuda._sleep(int(seconds * 2e9))  # in clock cycles
    with torch.cuda.stream(side_stream()):
        restore(storages, values)
        seen = [x if x is None else x.clone() for x in tensors_in(call())]
    torch.cuda.synchronize()
    return seen


def captured(call: Callable[[], Any]) -> tuple[Any, Any]:
    """The graph, and what the call returned. A capture that fails leaves the process as it was."""
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream()), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the graph is empty
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            returned = call()
            graph.capture_end()
        except Exception as error:
            try:
                graph.capture_end()
            except RuntimeError:
                # torch goes on allocating for the graph, and its generator stays in capture until one succeeds.
                with suppress(RuntimeError, AttributeError):
                    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
                    torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
                blank = torch.cuda.CUDAGraph()
                blank.capture_begin()
                blank.capture_end()
            raise NotCapturable(str(error).partition("\n")[0]) from error
    return graph, returned


def through_graph(call: Callable[[], Any], inputs: list[Tensor], lengths: list[tuple[Tensor, Any]]) -> list[Any]:
    """Captures `call` with zeros in `inputs` and other `lengths`, and replays it with what they held.

    A plain call comes before the capture and before the replay, so that an entry point can compile and plan.
    """
    length_tensors = [x for x, _ in lengths]
    storages = [bytes_of(x) for x in (*inputs, *length_tensors)]
    values = [x.clone() for x in storages]
    for x in storages:
        x.zero_()
    for x, other in lengths:
        x.copy_(torch.tensor(other))
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream()):
        call()
    graph, returned = captured(call)
    restore(storages[len(inputs) :], values[len(inputs) :])
    call()  # still on zeros, so that it cannot leave the right answer anywhere
    torch.cuda.synchronize()
    restore(storages, values)
    graph.replay()
    return [x if x is None else x.detach().clone() for x in tensors_in(returned)]
