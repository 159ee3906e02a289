"""The third answer: what could not be judged is not ok, by any way in."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode

from attn_conformance import assert_attention, check_attention, reference_attention, watch
from attn_conformance.cli import files, main, tensors
from attn_conformance.direct import dumps, judging
from attn_conformance.reports.records import Outcome, Reason

SPOILT = {
    "zeros": torch.zeros_like,
    "noise": lambda x: torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x.dtype),
    "nan": lambda x: x * math.nan,
}
# The dtype, and the factor on q and k. At 300 the budget can tell little.
INPUTS = {"fp32": (torch.float32, 1), "bf16": (torch.bfloat16, 1), "huge logits": (torch.bfloat16, 300)}


def right_call(inputs="bf16", **keywords):
    dtype, factor = INPUTS[inputs]
    generator = torch.Generator().manual_seed(0)
    q, k, v, dout = (torch.randn(1, 12, 2, 16, generator=generator) for _ in range(4))
    q, k, v, dout = (x.to(dtype).requires_grad_() for x in (q * factor, k * factor, v, dout))
    out, lse = reference_attention(q, k, v, **keywords)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), dout.double())
    call = {"q": q, "k": k, "v": v, "dout": dout, "out": out.to(dtype), "lse": lse.float()}
    return {name: x.detach() for name, x in (call | {"dq": dq, "dk": dk, "dv": dv}).items()} | keywords


def blunt_call():
    """A shared, huge part of every logit, which the kernel may round."""
    call = right_call()
    call["q"][..., 0] = 3e3
    call["k"][..., 0] = -3e3
    inputs = {name: call[name] for name in "qkv"}
    return inputs | {"out": reference_attention(**inputs)[0].bfloat16()}


class Returning(TorchFunctionMode):
    """Stands for a faulty kernel beneath SDPA."""

    def __init__(self, out):
        super().__init__()
        self.out = out

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return self.out.transpose(1, 2) if func is sdpa else func(*args, **kwargs or {})


def watch_sdpa(call):
    with Returning(call["out"]), watch() as seen:
        sdpa(*(call[name].transpose(1, 2) for name in "qkv"))
    return seen


def watch_function(call):
    def attend(q, k, v, num_splits=0):
        return call["out"], call.get("lse")

    with watch(attend) as seen:
        attend(call["q"], call["k"], call["v"], num_splits=2)
    return seen


def save(call):
    torch.save(call | {"layout": "bshd"}, "call.pt")
    return "call.pt"


@pytest.mark.parametrize("how", SPOILT)
@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv"])
@pytest.mark.parametrize("inputs", INPUTS)
def test_zeros_noise_or_nan_in_any_one_result_is_never_ok(check, inputs, name, how):
    call = right_call(inputs)
    call[name] = SPOILT[how](call[name])
    others_left_out = {key: x for key, x in call.items() if key not in ("dq", "dk", "dv") or key == name}
    is_right_after_all = torch.equal(call[name], right_call(inputs)[name])  # as zeros are, for a one-hot softmax
    for given in (call, others_left_out) if name.startswith("d") else (call,):
        assert is_right_after_all or not check_attention(**given).ok
    if is_right_after_all:
        return
    with pytest.raises(AssertionError):
        assert_attention(**call)
    assert check(save(call)).status in (1, 2)
    assert name not in ("out", "lse") or not watch_function(call).ok
    assert name != "out" or not watch_sdpa(call).ok


def test_the_same_of_a_kernel_that_is_replayed(check, tmp_path):
    (tmp_path / "mine.py").write_text(
        """
import torch
from attn_conformance import kernel, reference_attention
SPOILT = {"zeros": torch.zeros_like, "noise": torch.randn_like, "nan": lambda x: x * torch.nan}
def declare(name, how):
    def attend(q, k, v):
        inputs = {"dq": q * 1, "dk": k * 1, "dv": v * 1}
        if name in inputs and q.requires_grad:
            inputs[name].register_hook(SPOILT[how])
        out, lse = reference_attention(*inputs.values())
        results = {"out": out.to(q.dtype), "lse": lse.float()}
        if name in results:
            results[name] = results[name] - results[name].detach() + SPOILT[how](results[name].detach())
        return results["out"], results["lse"]
    kernel(attend, name=f"{name}-{how}", device="cpu", backward=True)
for name in ("out", "lse", "dq", "dk", "dv"):
    for how in SPOILT:
        declare(name, how)
"""
    )
    call = {name: x[:, :2, :1] for name, x in right_call().items() if name in ("q", "k", "v", "dout")}
    status, text = check(save(call), "--backend", "mine.py")
    assert status == 1 and text.count("the kernel is wrong") == 15 and "the kernel is right" not in text


def test_a_budget_that_would_pass_zeros_is_not_ok_by_any_way_in(check):
    call = blunt_call()
    result = check_attention(**call)
    assert (result.status, result.ok, result.verdicts["output"].outcome) == ("unproven", False, "unjudged")
    for seen in (watch_sdpa(call), watch_function(call)):
        assert not seen.ok and "1 unproven; not ok" in str(seen) and "`output` was not judged" in str(seen)
    status, text = check(save(call))
    assert status == 2 and "`output` was not judged" in text and "tamer inputs" in text


def left_padded_call(inputs):
    """With the causal mask of `finfo.min` that transformers makes for one token of left padding."""
    dtype = INPUTS[inputs][0]
    hidden = torch.ones(12, 12).triu(1).bool() | (torch.arange(12) == 0)
    return right_call(inputs, bias=torch.zeros(12, 12, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min))


@pytest.mark.parametrize("alone", [False, True], ids=["with the others", "alone"])
@pytest.mark.parametrize("inputs", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["dk", "dv"])
def test_a_padded_query_blunts_no_gradient_of_the_keys(inputs, name, alone):
    call = left_padded_call(inputs)
    right = call[name]
    if alone:
        call |= {"dq": None, "dk": None, "dv": None}
    assert check_attention(**call | {name: right}).status == "right"
    for wrong in (right * 0, 1000 * SPOILT["noise"](right), right * math.nan):
        assert check_attention(**call | {name: wrong}).status == "wrong"


def test_a_dv_beside_a_loss_on_the_lse_is_judged():
    call = right_call()
    q, k = (call[name].requires_grad_() for name in "qk")
    dlse = torch.ones_like(call["lse"])
    dq, dk = torch.autograd.grad(reference_attention(q, k, call["v"])[1], (q, k), dlse.double())
    call |= {"dout": None, "dlse": dlse, "dq": dq, "dk": dk}
    assert check_attention(**call | {"dv": call["dv"] * 0}).ok
    assert check_attention(**call).status == "wrong"


def test_what_the_judge_says_of_its_own_sharpness_is_heeded_and_shown(monkeypatch):
    call = right_call()
    findings = check_attention(**call).findings

    def report(**changes):
        changed = findings | {clause: replace(findings[clause], **changes) for clause in findings if clause == "grad"}
        monkeypatch.setattr(judging, "judge_all", lambda *_: [changed])
        return check_attention(**call)

    assert report(outcome=Outcome.UNJUDGED, reason=Reason.BLUNT).status == "unproven"
    assert "an error of 1.2% would have failed" in str(report(catches=0.012))
    assert "off by 37% of the right value" in str(report(outcome=Outcome.FAIL, error=0.37))


def test_one_call_that_was_not_judged_makes_a_watch_not_ok():
    q = right_call()["q"]
    with watch() as seen:
        sdpa(q, q, q)
        sdpa(q, q, q, dropout_p=0.5)
    assert seen[0].ok and not seen.ok and "1 call not judged" in str(seen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_an_output_of_another_dtype_hides_no_failure(dtype):
    call = right_call()
    wider = dtype.itemsize > 2
    assert [result.status for result in watch_function(call | {"out": call["out"].to(dtype) * math.nan})] == ["wrong"]
    if wider:
        assert watch_function(call | {"out": call["out"].to(dtype)}).ok
        assert watch_function(call | {"out": call["out"].to(dtype) * 2})[0].status == "wrong"


def test_a_loss_without_its_gradients_is_not_judged(check, write_kernel):
    call = {name: x for name, x in right_call().items() if name not in ("dq", "dk", "dv")}
    status, text = check(save(call))
    assert status == 2 and "not judged: the backward pass" in text
    assert check("call.pt", "--name=dout=").status == 0
    status, text = check("call.pt", "--backend", write_kernel("return right(q, k, v, scale=scale, causal=causal)"))
    assert status == 2 and "backward=True" in text


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (MemoryError(), "ran out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "ran out of memory"),
        (torch.cuda.OutOfMemoryError("CUDA out of memory."), "ran out of memory"),
        (KeyError("\x1b[2J"), "the suite itself failed"),
    ],
)
def test_a_failure_of_our_own_exits_with_2(check, monkeypatch, capsys, error, words):
    def fail(*_):
        raise error

    monkeypatch.setattr(tensors, "read", fail)
    status, text = check(save(right_call()))
    assert status == 2 and words in text and "Traceback" not in text and "\x1b" not in text
    monkeypatch.setattr(files, "diff", fail)
    assert main(["diff", "old", "new"]) == 2 and words in capsys.readouterr().err


def test_a_failure_of_our_own_exits_with_2_under_pytest(tmp_path):
    (tmp_path / "conftest.py").write_text("from attn_conformance import suite\nsuite._Tester = lambda *_: 1 / 0")
    command = [sys.executable, "-m", "pytest", "--attn-backend=torch-math", "--attn-case=q=1,kv=1,h=1,d=8,dtype=fp32"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "the suite itself failed" in done.stdout


@pytest.mark.parametrize("version", ["2.4.1", "2.6.0", "2.9.1+cu128", "2.10.0a0+git"])
def test_no_pickle_is_loaded_where_that_could_run_code(check, monkeypatch, tmp_path, version):
    save(right_call())
    dumps.save(tmp_path / "call.safetensors", right_call())
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was loaded"))
    status, text = check("call.pt")
    assert status == 2 and "before torch 2.10" in text
    assert check("call.safetensors").status == 0
