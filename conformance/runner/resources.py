"""Where a case is judged, and with how many threads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from attn_conformance.backends.base import Backend
from attn_conformance.backends.call import device_of, has_backward, layout_of
from attn_conformance.backends.storage import FAR
from attn_conformance.cases import Case
from attn_conformance.reports.records import Reason

# Below this many multiplications the CPU has the reference ready before a GPU would have launched it.
_WORTH_A_GPU = 2**25
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def elements(case: Case) -> int:
    """Of Q and K together."""
    return (sum(case.q) * case.heads + sum(case.kv) * case.kv_heads) * max(case.d, case.dv)


def is_large(case: Case, on_gpu: bool) -> bool:
    """A large case is built and judged in the worker, on the kernel's device, and only its findings come back."""
    if on_gpu:
        return case.scores * case.d >= _WORTH_A_GPU or elements(case) > 2**20
    return case.scores * max(64, case.d) >= 2**31 or elements(case) > 2**23


def crowds(case: Case) -> bool:
    """Whether a case that fits a device may not fit it twice, so that workers must take turns."""
    return elements(case) > 2**26 or case.scores > 2**28 or case.reaches_far


def bytes_needed(backend: Backend, case: Case) -> int:
    """At the peak: the problem, a call's private copies and results, the results kept so far, and the judge's."""
    width = max(case.d, case.dv)
    queries = sum(case.q) * case.heads * width
    keys = sum(case.kv) * case.kv_heads * width
    stored = math.prod(layout_of(backend, case).key_shape(case, width))  # with the unused part of a cache
    count = 7 * queries + 3 * keys + 4 * stored + 2 * FAR * case.views.count("far")
    if has_backward(backend, case):
        count += 4 * queries + 3 * keys
    tensors = count * (4 if case.dtype == "fp32" else 2)
    masks = case.mask_elements * _bytes_per_mask_element(case)
    judging = min(3 * 2**30, 100 * elements(case) + 50 * case.scores)  # a large case is judged a section at a time
    return tensors + masks + judging


def _bytes_per_mask_element(case: Case) -> int:
    """With its copies, and with the noise that it is drawn from."""
    if case.topk:
        return 20
    if case.bias:
        return 12
    return 5 if case.mask in ("random", "heads", "rows") else 3


def why_too_large(backend: Backend, case: Case) -> str | None:
    """Against all of the device's memory and not what is free, so that the answer is the same in each run."""
    needed = bytes_needed(backend, case) + backend.scratch_bytes(case)
    if needed < 2**30:
        return None
    device = device_of(backend)
    has = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else _host_memory()
    figures = f"it needs about {needed / 0.9 / 2**30:,.1f} GiB, and the device has {has / 2**30:,.1f} GiB"
    return f"{Reason.TOO_LARGE.phrase}: {figures}" if needed > 0.9 * has else None


def _host_memory() -> int:
    """Past a container's limit the system kills the worker, which would count against the kernel."""
    total = psutil.virtual_memory().total
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else "max"
    return total if limit == "max" else min(total, int(limit))


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
