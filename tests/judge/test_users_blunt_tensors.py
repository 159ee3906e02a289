"""Through `check_attention`: no result vouches for another, and one blunt row does not blunt the rest."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attn_conformance import check_attention, reference_attention

GRADIENTS = ("dq", "dk", "dv")


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def fused(q, k, v, bias):
    return sdpa(q, k, v, attn_mask=bias, enable_gqa=True)


def unfused(q, k, v, bias):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return ((q.float() @ k.mT * q.shape[3] ** -0.5 + bias).softmax(3) @ v).to(q.dtype)


def left_padded(attend, dtype, pads, *, hidden=None, loss_on_padding=True):
    """A call with the mask that transformers makes, in which a padded query sees no key but for a huge bias."""
    tokens = 96
    q, k, v, dout = (noise(len(pads), heads, tokens, 32, seed=n).to(dtype) for n, heads in enumerate((4, 2, 2, 4)))
    real = torch.arange(tokens) >= torch.tensor(pads)[:, None]
    seen = torch.ones(tokens, tokens, dtype=torch.bool).tril() & real[:, None, None]
    bias = torch.zeros(seen.shape, dtype=dtype).masked_fill(~seen, hidden or torch.finfo(dtype).min)
    if not loss_on_padding:
        dout = dout * real[:, None, :, None]
    out = attend(*(x.requires_grad_() for x in (q, k, v)), bias)
    grads = dict(zip(GRADIENTS, torch.autograd.grad(out, (q, k, v), dout), strict=True))
    return {"out": out, "q": q, "k": k, "v": v, "dout": dout, "bias": bias, "layout": "bhsd", **grads}


def checked(call, **changes):
    call = call | changes
    grads = [call.pop(name) for name in GRADIENTS]
    return check_attention(**call, grads=grads)


@pytest.mark.parametrize("attend", [fused, unfused])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("pads", "hidden"), [((1,), None), ((40,), None), ((0, 7), None), ((20,), -1e9), ((5,), -1e4)])
def test_a_right_kernel_is_right_with_any_left_padding(attend, dtype, pads, hidden):
    hidden = max(hidden, torch.finfo(dtype).min) if hidden else None
    result = checked(left_padded(attend, dtype, pads, hidden=hidden))
    assert result.status == "right", str(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("attend", [fused, unfused])
def test_one_padded_token_hides_no_gradient(attend, name, dtype):
    call = left_padded(attend, dtype, (1,))
    for wrong in (call[name] * 0, 1000 * noise(*call[name].shape).to(dtype)):
        assert checked(call, **{name: wrong}).status == "wrong"
        assert checked(call, **dict.fromkeys(GRADIENTS) | {name: wrong}).status == "wrong"
    assert checked(call, **dict.fromkeys(GRADIENTS) | {name: call[name]}).status != "wrong"


@pytest.mark.parametrize("name", ["dk", "dv"])
def test_a_small_error_shows_beside_padding(name):
    few = left_padded(unfused, torch.float32, (3,))
    assert checked(few, **{name: few[name] * 1.01}).status == "wrong"
    unreached = left_padded(unfused, torch.bfloat16, (40,), loss_on_padding=False)
    assert checked(unreached, **{name: unreached[name] * 1.15}).status == "wrong"


@pytest.mark.parametrize("name", ["dk", "dv"])
def test_a_sequence_without_padding_does_not_vouch_for_one_with(name):
    call = left_padded(unfused, torch.float32, (0, 40))
    verdict = checked(call, **{name: call[name] * torch.tensor([1, 0.9]).view(2, 1, 1, 1)}).verdicts["grad"]
    assert (verdict.outcome, verdict.reason) == ("unjudged", "blunt") and "boolean mask" in verdict.message


def plain(dtype, *, factor=1, keys=64, **keywords):
    q, k, v, dout = (noise(1, n, 2, 64, seed=seed) for seed, n in enumerate((32, keys, keys, 32)))
    q, k, v, dout = (x.to(dtype) for x in (q * factor, k * factor, v, dout))
    out, _ = reference_attention(*(x.requires_grad_() for x in (q, k, v)))
    grads = dict(zip(GRADIENTS, torch.autograd.grad(out, (q, k, v), dout.double()), strict=True))
    return {"out": out.to(dtype), "q": q, "k": k, "v": v, "dout": dout, "layout": "bshd", **grads, **keywords}


@pytest.mark.parametrize("name", ["out", *GRADIENTS])
def test_huge_logits_let_no_result_of_zeros_be_right(name):
    call = plain(torch.bfloat16, factor=300)
    result = checked(call, **{name: call[name] * 0})
    verdict = result.verdicts["output" if name == "out" else "grad"]
    assert not result.ok and verdict.outcome in ("unjudged", "fail") and name in verdict.message


def test_a_gradient_that_is_zero_by_right_is_judged():
    call = plain(torch.bfloat16, keys=1)
    assert checked(call).status == "right"
    assert checked(call, dq=noise(*call["dq"].shape).bfloat16()).status == "wrong"


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda: plain(torch.float32), id="noise"),
        pytest.param(lambda: plain(torch.bfloat16, keys=700), id="long rows"),
        pytest.param(lambda: plain(torch.bfloat16, factor=2, precision="scores16"), id="scores16"),
        pytest.param(lambda: left_padded(unfused, torch.bfloat16, (9,), loss_on_padding=False), id="padding"),
    ],
)
def test_a_pass_knows_the_smallest_error_that_it_would_have_caught(call):
    call = call()
    verdicts = checked(call).verdicts
    for clause, names in (("output", ["out"]), ("grad", GRADIENTS)):
        catches = verdicts[clause].catches
        assert ("too wide to show" in verdicts[clause].message) == (catches > 0.05)
        larger = [checked(call, **{name: call[name] * (1 + 1.25 * catches)}) for name in names]
        smaller = [checked(call, **{name: call[name] * (1 + catches / 4)}) for name in names]
        assert {result.status for result in larger} == {"wrong"} and any(result.ok for result in smaller)


def test_an_fp8_output_says_that_a_small_error_would_pass():
    q, k, v = (noise(1, 32, 2, 64, seed=seed).to(torch.float8_e4m3fn) for seed in range(3))
    scales = {"q_scale": 1.0, "k_scale": 1.0, "v_scale": 1.0, "out_scale": 0.01}
    out, _ = reference_attention(q.float(), k.float(), v.float(), **scales)
    verdict = check_attention(out.to(q.dtype), q, k, v, layout="bshd", **scales).verdicts["output"]
    assert verdict.outcome == "pass" and verdict.catches > 0.05 and "too wide to show" in verdict.message
