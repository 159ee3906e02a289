"""V is the first dv columns of K, as in multi-head latent attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.syntax import SWITCH
from attn_conformance.cases.user_input import InputError

if TYPE_CHECKING:
    from torch import Tensor


def v_within_k(k: Tensor, v: Tensor, *, kept_columns: int) -> tuple[Tensor, Tensor]:
    """K takes V's columns, but for the first few, which V takes from K."""
    import torch

    k = torch.cat([k[..., :kept_columns], v[..., kept_columns:], k[..., v.shape[-1] :]], -1)
    return k, k[..., : v.shape[-1]].contiguous()


def _tensors(case: Fields) -> Recipe:
    moves_logits = case.shapes_logits and case.values != "peaked"
    yield Assignment("k v", v_within_k, "k", "v", kept_columns=int(moves_logits))


def _check(case: Fields) -> None:
    if case.dv > case.d or "broadcast" in case.views:
        raise InputError("latent takes V from K, so it needs dv <= d, and no broadcast view")


FEATURE = Feature("latent", SWITCH, check=_check, draw=lambda draw: draw.fields["latent"], tensors=_tensors)
