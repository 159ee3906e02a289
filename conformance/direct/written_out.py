"""A call with its `mask_mod` and `score_mod` as a mask and a bias, since a file holds no code."""

import math

import torch

from attn_conformance.cases.user_input import InputError
from attn_conformance.direct.keywords import Given
from attn_conformance.direct.problems import read
from attn_conformance.features.mask_mod import MaskMod
from attn_conformance.features.score_mod import ScoreMod
from attn_conformance.measure.sections import Section

_MOST_SCORES = 2**28


@torch.no_grad()
def without_functions(given: Given) -> Given:
    if given.get("mask_mod") is None and given.get("score_mod") is None:
        return given
    problem, _ = read(given)
    section = Section.whole(problem)
    if len(section.batches) != 1:
        raise InputError("a mask_mod or a score_mod can be saved only where all sequences have the same lengths")
    (batch,) = section.batches
    if math.prod((len(batch.sequences), problem.heads, batch.queries, batch.keys)) > _MOST_SCORES:
        raise InputError(f"a mask_mod or a score_mod is saved as a tensor, so for at most {_MOST_SCORES:,} scores")
    visibility = section.visibility(batch)
    block = visibility.block(slice(0, batch.queries), slice(0, batch.keys))
    plain = {name: value for name, value in given.items() if name not in ("mask_mod", "score_mod")}
    for meaning in visibility.meanings:
        if isinstance(meaning, MaskMod):
            plain["mask"] = meaning.keeps(block) & (True if given.get("mask") is None else given["mask"])
        elif isinstance(meaning, ScoreMod):
            if not meaning.traits.only_adds:
                raise InputError("a score_mod is saved as a bias, and this one does more than add to the score")
            plain["bias"] = meaning.added(block).float() + (0 if given.get("bias") is None else given["bias"])
    return plain
