"""Variants that nobody here wrote, through FlexAttention: eager on the CPU, and compiled where there is a GPU."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from attn_conformance import assert_attention, check_attention

pytest.importorskip("attn_gym")
sys.path.append(str(Path(__file__).parent))
import gym
from torch.nn.attention import flex_attention as flex

pytestmark = pytest.mark.filterwarnings("ignore:return_lse", "ignore:flex_attention called without")
NAMES = list(gym.variants())
DTYPES = [torch.bfloat16, torch.float32, torch.float16]


def judge(name, flex_attention, device, dtype):
    keyword, function, slipped = gym.variants(device, dtype)[name]
    assert_attention(**gym.attend(flex_attention, keyword, function, device=device, dtype=dtype), **{keyword: function})
    wrong = gym.attend(flex_attention, keyword, slipped, device=device, dtype=dtype)
    result = check_attention(**wrong, **{keyword: function})
    assert {"output", "grad"} <= {verdict.clause for verdict in result.failures}


@pytest.mark.parametrize("name", NAMES)
def test_eager_flex_attention_passes_and_a_slip_fails(name, monkeypatch):
    # torch refuses gradients on the CPU because its compiled kernel has none there. The eager one has.
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    with torch.compiler.set_stance("force_eager"):
        judge(name, flex.flex_attention, "cpu", DTYPES[NAMES.index(name) % 3])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", [name for name in NAMES if name != "mla-rope"])
def test_compiled_flex_attention_passes_and_a_slip_fails(name):
    torch.compiler.reset()
    compiled = torch.compile(flex.flex_attention, dynamic=False, fullgraph=True)
    if name == "sandwich":  # its table overflows shared memory with the default number of stages
        compiled = partial(compiled, kernel_options={"num_stages": 1})
    judge(name, compiled, "cuda", DTYPES[NAMES.index(name) % 3])
