"""Where a case's reference is computed: on which device, and with how many threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from attn_conformance.cases import Case
from attn_conformance.judge.expected import Expected
from attn_conformance.runner import gpus
from attn_conformance.runner.memory import ran_out

# Below this many multiplications the CPU has the reference ready before a GPU would have launched it.
_LARGE = 2**25


def is_large(case: Case) -> bool:
    return case.scores * case.d >= _LARGE


@contextmanager
def threads_for(case: Case) -> Iterator[None]:
    threads = torch.get_num_threads()
    if not is_large(case):  # more threads only fight the workers for cores
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def expected_of(case: Case, use_gpu: bool) -> Expected:
    with threads_for(case):
        try:
            return Expected(case, gpus.oracle_device() if use_gpu and is_large(case) else "cpu")
        except RuntimeError as error:
            if not ran_out(str(error)):
                raise
            return Expected(case)
