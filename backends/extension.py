"""`Extension`: a kernel's own arguments for one case, and what they mean. Repro scripts copy these definitions."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only


class Extension(NamedTuple):
    """What a function in `@kernel(extensions=[...])` returns. docs/variants.md describes it.

    `mask_mod` hides keys beside those that the case's keywords hide, and `score_mod` applies after those keywords.
    `also_visible` has the form of a `mask_mod`, and opens keys that causal masking, a window or a chunk would hide.

    >>> Extension(arguments={"prefix_len": 5}, also_visible=lambda b, h, q_idx, kv_idx: kv_idx < 5).arguments
    {'prefix_len': 5}
    """

    arguments: Mapping[str, Any] = {}
    mask_mod: Callable[..., Any] | None = None
    score_mod: Callable[..., Any] | None = None
    also_visible: Callable[..., Any] | None = None


def own_copies(arguments: Mapping[str, Any], device: Any) -> dict[str, Any]:
    """The arguments for one call, with a copy of each tensor on the kernel's device."""
    return tree_map_only(Tensor, lambda x: x.detach().to(device, copy=True), dict(arguments))


def tensors_in(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """Also those inside a tuple, a list or a dict, by names such as `spans[0]`."""
    tensors: dict[str, Tensor] = {}
    for name, value in arguments.items():
        tensors |= {name + keystr(path): x for path, x in tree_leaves_with_path(value) if isinstance(x, Tensor)}
    return tensors
