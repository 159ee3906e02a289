"""What runs in each rank's process. Repro scripts copy all of this."""

import gc
import importlib.util
import io
import os
import sys
import threading
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor


def send(connection: Connection, message: Any) -> None:
    file = io.BytesIO()
    torch.save(message, file, pickle_module=cloudpickle)
    connection.send_bytes(file.getvalue())


def receive(connection: Connection, device: Any) -> Any:
    return torch.load(io.BytesIO(connection.recv_bytes()), map_location=device, weights_only=False)


def join_group(rank: int, ranks: int, device_type: str, store: str) -> torch.device:
    """The ranks find each other through a file, and listen only on the loopback interface."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    torch.distributed.init_process_group(
        "nccl" if device_type == "cuda" else "gloo",
        store=torch.distributed.FileStore(store, ranks),  # type: ignore[attr-defined, unused-ignore]
        rank=rank,
        world_size=ranks,
        timeout=timedelta(days=1),  # whoever started the ranks decides what is a hang
    )
    return device


def copied_bytes(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def run_forward(function: Any, inputs: list[Tensor], options: dict[str, Any]) -> tuple[list[Any], dict[str, Tensor]]:
    """What the function returned, and each of its tensors that it has changed."""
    given = dict(zip("qkv", inputs, strict=True)) | options
    before = {name: copied_bytes(x) for name, x in given.items() if isinstance(x, Tensor)}
    with torch.set_grad_enabled(inputs[0].requires_grad):
        returned = function(*inputs, **options)
    results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
    changed = [name for name, old in before.items() if not torch.equal(copied_bytes(given[name]), old)]
    return results, {name: given[name].detach() for name in changed}


def run_backward(inputs: list[Tensor], results: list[Any], upstream: list[Tensor | None]) -> list[Tensor]:
    pairs = [(x, dx) for x, dx in zip(results, upstream, strict=False) if dx is not None and x.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in inputs]
    outputs, gradients = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, inputs, gradients, materialize_grads=True))


def sendable(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return x.detach().clone().requires_grad_(x.requires_grad)


def stack_of(thread: int) -> list[tuple[str, int, str]]:
    """The file, the line and the function of each frame, innermost first."""
    collecting = gc.isenabled()
    gc.disable()  # a collection within the next call can deadlock Python 3.11
    innermost = sys._current_frames()[thread]
    if collecting:
        gc.enable()
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in traceback.walk_stack(innermost)]


def tell_whereabouts(probe: Connection, thread: int) -> None:
    """A signal would cut the kernel's system calls short, and a handler that reads running frames can crash."""
    with suppress(EOFError, OSError):
        while True:
            probe.recv()
            probe.send(stack_of(thread))


def serve_rank(
    connection: Connection, function: Any, rank: int, ranks: int, device_type: str, store: str, probe: int
) -> None:
    """Answers each request with its result, or else with the exception and where it was raised."""
    threading.Thread(target=tell_whereabouts, args=(Connection(probe), threading.get_ident()), daemon=True).start()
    device = join_group(rank, ranks, device_type, store)
    calls: dict[int, tuple[list[Tensor], list[Any]]] = {}  # those whose backward pass may still be asked for
    send(connection, (None, None))
    while True:
        number, forgotten, tensors, options = receive(connection, device)
        for each in forgotten:
            calls.pop(each, None)
        try:
            if options is None:
                answer: Any = [*map(sendable, run_backward(*calls[number], tensors))]
            else:
                results, changed = run_forward(function, tensors, options)
                calls[number] = tensors, results
                answer = [*map(sendable, results)], changed
            send(connection, (answer, None))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            try:
                send(connection, (cloudpickle.loads(cloudpickle.dumps(error)), place))
            except Exception:  # not every exception survives pickling
                send(connection, (RuntimeError(f"{type(error).__name__}: {error}"), place))


def serve_afresh(connection: Connection, module_name: str, file: str | None, pickled: bytes, *arguments: Any) -> None:
    """In a new interpreter. A kernel's file is no module that Python could find by its name."""
    if file and module_name != "__main__" and not importlib.util.find_spec(module_name):
        spec = importlib.util.spec_from_file_location(module_name, file)
        assert spec and spec.loader
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module_name])
    serve_rank(connection, cloudpickle.loads(pickled), *arguments)
