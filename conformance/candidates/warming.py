"""Imported by a host's fork server: it does once what every worker would otherwise do for each candidate."""

import torch

from attn_conformance.backends.function import Kernel
from attn_conformance.runner.fitting import fit_backend


def _zeros(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, causal: bool) -> torch.Tensor:
    return q.new_zeros(*q.shape[:-1], v.shape[-1])


def _warm_up() -> None:
    """Builds the problems that a kernel is probed with."""
    backend = Kernel(function=_zeros, device="cpu")
    fit_backend(backend, (), may_call=True, fatal=(), announce=lambda case: None)


# Neither a pool of threads nor CUDA survives a fork, so nothing here may start one.
if torch.get_num_threads() == 1:
    _warm_up()
