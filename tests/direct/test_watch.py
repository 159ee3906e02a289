"""`watch`, on calls of `scaled_dot_product_attention` and of a user's function."""

import sys
from functools import partial

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode

from attn_conformance import kernel, reference_attention, watch


class OffBy5Percent(TorchFunctionMode):
    """Stands for a faulty kernel beneath SDPA."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        returned = func(*args, **kwargs or {})
        return returned * 1.05 if func is sdpa else returned


def noise(*shapes, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, 16, generator=generator).to(dtype) for shape in shapes]


Q, K, V = noise((2, 4, 9), (2, 4, 16), (2, 4, 16))
KEPT = K[:, :1, None, :, 0] > -0.5
CALLS = {
    "causal": lambda: sdpa(Q, K, V, None, 0.0, True, scale=0.4),
    "by keyword": lambda: torch.nn.functional.scaled_dot_product_attention(value=V, key=K, query=Q),
    "bool mask": lambda: sdpa(Q, K, V, KEPT),
    "expanded mask": lambda: sdpa(Q, K, V, KEPT.expand(2, 4, 9, 16)),
    "float32 bias": lambda: sdpa(Q, K, V, attn_mask=Q[0, 0].float()),
    "lowest bias": lambda: sdpa(Q, K, V, (~KEPT).bfloat16() * torch.finfo(torch.bfloat16).min),
    "empty rows": lambda: sdpa(Q, K, V, Q[0, 0, :, :1] > 0),
    "lower right": lambda: sdpa(Q, K, V, causal_lower_right(9, 16)),
    "gqa": lambda: sdpa(Q, K[:, :2], V[:, :2], enable_gqa=True),
    "shared keys": lambda: sdpa(Q, K[:1, :1], V[0]),
    "two axes": lambda: sdpa(Q[0, 0], K[0, 0], V[0, 0]),
    "three axes": lambda: sdpa(Q[0], K[0], V[0], Q[1]),
    "five axes": lambda: sdpa(*(x.unflatten(1, (2, 2)) for x in (Q, K, V)), KEPT[:, None]),
    "the op": lambda: torch.ops.aten.scaled_dot_product_attention(Q, K, V, is_causal=True),
    "autocast": torch.autocast("cpu")(lambda: sdpa(Q.float() * 1.1, K.float() / 0.3, V, Q[0, 0].float() * 9.1)),
    "inference": torch.inference_mode()(lambda: sdpa(Q, K, V)),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_kind_of_call_is_judged_and_left_unchanged(name):
    with watch() as seen:
        watched = CALLS[name]()
    assert [result.status for result in seen] == ["right"] and torch.equal(watched, CALLS[name]())
    if name != "the op":
        with OffBy5Percent(), watch() as seen:
            CALLS[name]()
        assert [result.status for result in seen] == ["wrong"]


def test_training_goes_as_it_does_unwatched():
    def step():
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True)
        layer(torch.nn.functional.dropout(torch.randn(2, 9, 32))).square().sum().backward()
        return layer.self_attn.in_proj_weight.grad, torch.rand(3)

    with watch() as seen:
        watched = step()
    assert len(seen) == 1 and seen.ok and all(map(torch.equal, watched, step()))


def test_the_first_failing_call_is_saved_for_check(check, capsys):
    with OffBy5Percent(), watch(save="new folder/bad.safetensors", every=2) as seen:
        sdpa(Q, K, V * 0)
        for queries in range(1, 5):
            sdpa(Q[:, :, :queries], K, V, KEPT, scale=0.3)
    assert (seen.calls, [result.ok for result in seen], seen.ok) == (5, [True, False, False], False)
    printed = capsys.readouterr().out
    assert "3 of 5 calls of scaled_dot_product_attention judged, 1 right, 2 wrong" in printed
    assert "test_watch.py:" in printed and "check 'new folder/bad.safetensors'" in printed
    assert (checked := check("new folder/bad.safetensors")).status == 1 and str(seen[1]) in checked.text


def test_calls_that_cannot_be_judged_are_counted_with_the_reason():
    def calls():
        sdpa(Q, K, V, dropout_p=0.1)
        sdpa(Q.double(), K.double(), V.double())
        sdpa(*(x.to("meta") for x in (Q, K, V)))

    with pytest.warns(UserWarning, match="0 of 3 calls") as warned, watch() as seen:
        calls()
    assert not seen.ok and warned[0].filename == __file__
    assert all(words in str(seen) for words in ("1 call not judged: a call with dropout", "float64", "meta tensor"))
    with pytest.warns(UserWarning, match="none was made"), watch():
        Q.sum()


def test_the_blocks_own_exception_comes_through(capsys):
    with pytest.raises(RuntimeError, match="size"), watch():
        sdpa(Q, K, V), sdpa(Q, K[..., :3], V)
    assert "1 of 1 call" in capsys.readouterr().out


def flash_like(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, shift=0, **more):
    window = tuple(None if side < 0 else side for side in window_size)
    out, lse = reference_attention(q, k, v + shift, scale=softmax_scale, causal=causal, window=window, **more)
    return out.to(q.dtype), lse.float(), None


def test_a_function_is_seen_under_any_name():
    alias, (q, k, v) = partial(flash_like, causal=True), (x.transpose(1, 2) for x in (Q, K, V))
    with watch(flash_like) as seen:
        alias(q, k, v, 0.3, window_size=(3, -1))
        flash_like(q, k, v, sinks=torch.ones(4))
        flash_like(q, k, v, softcap=0.5)
        flash_like(q, k, v, shift=1)
        sdpa(Q, K, V)
    assert [result.status for result in seen] == ["right", "right", "wrong"] and sys.getprofile() is None
    assert seen[2].verdicts["lse"].diagnosis == "softcap-ignored" and "what shift means is not known" in str(seen)


def test_a_kernels_options_and_the_watchs_own_describe_its_calls():
    def attend(q, k, v, *, causal):
        return sdpa(q, k, v, is_causal=causal)

    with watch(attend, layout="bhsd", align="tl") as given:
        attend(Q, K, V, causal=True)
    with watch(kernel(attend, layout="bhsd", align="tl")) as declared:
        attend(Q, K, V, causal=True)
    assert given.ok and declared.ok


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"every": 0}, "positive whole number"),
        ({"save": "bad.npz"}, "must end in .safetensors"),
        ({"precison": "tf32"}, "did you mean 'precision'"),
        ({"function": torch.add}, "takes a Python function"),
        ({"function": lambda *tensors: None}, "must take q, k and v"),
    ],
)
def test_a_wrong_argument_is_refused_before_the_block_runs(keywords, words):
    with pytest.raises(ValueError, match=words), watch(**keywords):
        pytest.fail("it ran")


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_llama_with_a_padding_mask_runs_and_is_judged(fullgraph):
    from transformers import LlamaConfig, LlamaModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaModel(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)).eval()
    inputs = {"input_ids": torch.randint(32, (2, 6)), "attention_mask": (torch.arange(12) > 1).view(2, 6).long()}
    with torch.no_grad(), watch() as seen:
        watched = torch.compile(model, backend="eager", fullgraph=fullgraph)(**inputs)
    assert seen.ok and len(seen) == 2
    torch.testing.assert_close(watched.last_hidden_state, model(**inputs).last_hidden_state)


def test_code_that_was_compiled_before_is_seen_and_is_compiled_again_after():
    runs = []

    def backend(graph, example_inputs):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    compiled = torch.compile(lambda q: sdpa(q, K, V), backend=backend)
    compiled(Q)
    with watch() as seen:
        compiled(Q)
    compiled(Q)
    assert seen.ok and len(runs) == 2

    def attend(q, k, v):
        return compiled(q)

    with watch(attend, layout="bhsd") as seen:
        torch.compile(lambda: attend(Q, K, V) + attend(Q, K, V), backend="eager")()
    compiled(Q)
    assert seen.ok and len(seen) == 2 and len(runs) == 5
    with (
        pytest.raises(ValueError, match="cannot see into a compiled function"),
        watch(torch.compile(attend, backend="eager")),
    ):
        pytest.fail("it ran")


@pytest.mark.filterwarnings("ignore")
def test_a_trace_holds_nothing_of_the_judge():
    with watch() as seen:
        traced = torch.jit.trace(lambda q: sdpa(q, K, V), Q)
    assert not seen.ok and torch.equal(traced(Q), sdpa(Q, K, V))
