"""`table=far` puts every key where an offset of 32 bits cannot reach it."""

import pytest
import torch

from attn_conformance.backends.layouts import LAYOUTS
from attn_conformance.cases import corpus
from attn_conformance.cases.recipes import follow
from attn_conformance.cases.selector import Selector
from attn_conformance.runner.resources import crowds


@pytest.mark.parametrize("case", corpus.family("far-pages"), ids=str)
def test_each_key_has_a_slot_of_its_own_past_2_31_elements(case):
    layout = LAYOUTS["paged"].for_case(case)
    slots = follow(layout.indices(case), {"q_lens": case.q, "kv_lens": case.kv, "device": torch.device("cpu")})["slots"]
    pages, page, kv_heads, width = layout.key_shape(case, case.dv)
    assert len(slots.unique()) == sum(case.kv)
    assert slots.min() * kv_heads * width >= 2**31
    assert slots.max() < pages * page
    assert crowds(case) and Selector.parse("far").matches(case)
