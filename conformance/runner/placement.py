"""Where a case is judged, and with how many threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from attn_conformance.cases import Case

# Below this many multiplications the CPU has the reference ready before a GPU would have launched it.
_WORTH_A_GPU = 2**25


def elements(case: Case) -> int:
    """Of Q and K together."""
    return (sum(case.q) * case.heads + sum(case.kv) * case.kv_heads) * max(case.d, case.dv)


def is_large(case: Case, on_gpu: bool) -> bool:
    """A large case is built and judged in the worker, on the kernel's device, and only its findings come back."""
    if on_gpu:
        return case.scores * case.d >= _WORTH_A_GPU or elements(case) > 2**20
    return case.scores * case.d >= 2**31 or elements(case) > 2**23


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
