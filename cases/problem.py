"""`Problem`: the tensors of one attention call and what they mean, whether they come from a case or from a user."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from attn_conformance.cases import features
from attn_conformance.cases.recipes import Recipe, follow

# Results by name, packed like a problem: out, lse ([Tq, Hq, 1]), dq, dk, dv, and dq_lse, dk_lse for a loss on the LSE.
Results = dict[str, Tensor]
PER_KEY = ("dk", "dv", "dk_lse", "cached_k", "cached_v")
GRADIENTS = ("dq", "dk", "dv")
_SIXTEEN_BITS: dict[object, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Data(Enum):
    """What is known of the values in a problem's tensors. The judge's sharper rules each assume something."""

    INDEPENDENT = auto()  # zero-mean noise, so that rounding errors are independent too
    INDEPENDENT_QKV = auto()  # Q, K and V are such noise, and the upstream gradients are anything
    OFFSET = auto()  # V lies far from 0
    SHAPED = auto()  # noise with some structure in it
    UNKNOWN = auto()  # anything, such as equal values whose rounding errors all line up


@dataclass(frozen=True)
class Problem:
    """Sequences are packed end to end: q is [Tq, Hq, D], k is [Tk, Hkv, D], and dlse is [Tq, Hq, 1].

    `options` holds a kernel's keywords. `features.AXES` gives the axes of its tensors.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    options: Mapping[str, Any]
    dout: Tensor | None = None
    dlse: Tensor | None = None
    data: Data = Data.UNKNOWN
    parts: tuple[int, ...] | None = None  # how KV is cut for the `merge` clause
    latent: bool = False  # V is the first columns of K
    page: int | None = None  # the size of the pages that KV is stored in, for saying where errors lie
    sample: int | None = None  # about how many queries of each sequence are judged; None for all
    fp8: Mapping[str, torch.dtype] = field(default_factory=dict)  # the tensors that the kernel takes or gives in fp8
    decoded: bool = False  # under a `kv_format`, k and v are what the rows decode to, and not what is to be encoded
    appends: bool = False  # the call writes each sequence's last Sq keys to a cache
    learned: str | None = None  # the option that requires grad
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the kernel's own, from an extension
    # What has been found out about its `mask_mod` and `score_mod`, which holds for every part and variation of it.
    of_functions: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def dtype(self) -> torch.dtype:
        """That of the kernel's products: Q's, unless K and V are in 16 bits beside it."""
        return _SIXTEEN_BITS.get(self.options.get("kv_format"), self.q.dtype)

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[1]

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.heads // self.kv_heads

    @property
    def variables(self) -> dict[str, Any]:
        """What a recipe can read."""
        return {**vars(self), **self.options, "device": self.q.device, "dtype": self.q.dtype}

    def changed(self, recipe: Recipe) -> "Problem":
        new = follow(recipe, self.variables)
        fields = {name: new[name] for name in ("q", "k", "v", "q_lens", "kv_lens", "dout", "dlse")}
        return replace(self, **fields, options={name: new[name] for name in self.options})


def share_of(keyword: str, x: Any, **index: Any) -> Any:
    """An option for some sequences, heads, queries or keys, each given under its letter in `features.AXES`."""
    if not isinstance(x, Tensor) or x.ndim == 0:
        return x
    # From the last axis, so that an index which removes an axis does not move those still to come.
    for axis, letter in reversed([*enumerate(features.AXES[keyword])]):
        if letter in index and x.shape[axis] > 1:
            x = x[(slice(None),) * axis + (index[letter],)]
    return x
