"""K and V are the values that their stored rows decode to. Encoding is not the kernel's doing, so it has no budget."""

from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.cases.encodings import once_stored
from attn_conformance.cases.kv_formats import CUSTOM, FORMATS
from attn_conformance.cases.problem import Problem
from attn_conformance.features.meaning import Meaning
from attn_conformance.rounding import UNIT_ROUNDOFF, Arithmetic


def attended(problem: Problem, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Some rows of a problem's K and V, as the kernel finds them."""
    name = problem.options.get("kv_format")
    if name in (None, CUSTOM) or problem.decoded:
        return k, v
    k = once_stored(name, k)
    return k, k[..., : v.shape[-1]] if problem.latent else once_stored(name, v)


class StoredFormat(Meaning):
    def arithmetic(self, arithmetic: Arithmetic, problem: Problem) -> Arithmetic:
        stored = FORMATS[self.value]
        dtype = problem.q.dtype
        if not stored.is_scaled or dtype == torch.float32:
            return arithmetic
        rounding = 0.0 if stored.exact else UNIT_ROUNDOFF[dtype]
        # Only fp16 is narrow enough for a weight times a scale to underflow.
        return replace(arithmetic, stored=rounding, largest_code=stored.largest_code if dtype == torch.float16 else 0.0)


MEANING = StoredFormat
