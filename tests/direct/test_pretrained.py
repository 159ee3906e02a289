"""Every attention call of three pretrained models. The first run downloads them."""

import pytest
import torch
from activations import FAULT, MODELS, load, run

from attn_conformance import check_attention, watch
from attn_conformance.direct.spying import SdpaSpy
from attn_conformance.direct.watched_calls import of_sdpa

# How many calls each makes, and what some of them must have.
SHAPES = {"SmolLM2": (30, "h=9/3"), "MiniLM": (6, "mask="), "T5": (18, "bias=")}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_every_call_passes_and_fails_with_a_5_percent_fault(name):
    (model, tokenizer), (count, term), calls = load(name), SHAPES[name], []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        with torch.no_grad(), SdpaSpy(lambda *call: calls.append(of_sdpa(*call))), watch() as seen:
            run(model.to(dtype), tokenizer, 48, padded=name != "SmolLM2")
        assert [result.status for result in seen] == ["right"] * count, str(seen)
        assert any(term in result.call for result in seen) and calls[-1]["q"].dtype == dtype
    assert [check_attention(**call | {"out": call["out"] * FAULT}).status for call in calls] == ["wrong"] * 3 * count
