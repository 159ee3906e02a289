"""Every attention call of three pretrained models, on padded batches. The first run downloads them."""

import pytest
import torch
from activations import FAULT, MODELS, calls_with_gradients, load, run

from attn_conformance import check_attention, watch

# How many calls each makes, and what some of them must have.
SHAPES = {"SmolLM2": (30, "mask="), "MiniLM": (6, "mask="), "T5": (18, "bias=")}
TOKENS = 32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MODELS)
def test_every_call_is_right_forward_and_backward_and_wrong_with_a_5_percent_fault(name, dtype):
    count, term = SHAPES[name]
    model, tokenizer = load(name, dtype)
    if name == "SmolLM2":  # as for generation, which leaves the first queries with no key
        tokenizer.padding_side = "left"

    with torch.no_grad(), watch() as seen:
        run(model, tokenizer, TOKENS, padded=True)
    assert seen.ok and len(seen) == count, str(seen)
    assert any(term in result.call for result in seen)

    calls = [*calls_with_gradients(model, tokenizer, TOKENS, padded=True)]
    assert len(calls) == count
    for call in calls:
        result = check_attention(**call)
        assert result.status == "right" and result.verdicts["grad"].outcome == "pass", str(result)
    for call in calls[::5]:
        forward = call | {"out": call["out"] * FAULT, "dout": None, "grads": None}
        assert check_attention(**forward).status == "wrong"
