"""Kernels that declare a stored format, int8 or mixed dtypes, through the runner."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from planted.harness import failures, run
from planted.rows import OWN
from planted.styles import FEATURE_STYLES

from attn_conformance import Backend, Case, KVFormat, reference_attention
from attn_conformance.backends import discovery
from attn_conformance.backends.function import Kernel
from attn_conformance.backends.limits import why_not
from attn_conformance.cases import corpus, kv_formats
from attn_conformance.cases.models import read_model
from attn_conformance.cases.models.workload import Workload
from attn_conformance.cases.tailoring import Wanted
from attn_conformance.cases.user_input import InputError
from attn_conformance.runner.fitting import fit_backend

OWN_KERNEL = """\
import torch
from attn_conformance import KVFormat, kernel, reference_attention


def encode(x):
    assert x.isfinite().all()
    low, high = x.aminmax(dim=-1, keepdim=True)
    step = (high - low).clamp(min=1e-9) / 255
    return torch.cat([((x - low) / step).round(), low, step], -1)


def decode(rows):
    return rows[..., :-2] * rows[..., -1:] + rows[..., -2:-1]


@kernel(kv_format=KVFormat(encode, decode), dtypes="bf16", device="cpu")
def mine(q, k, v, *, causal):
    return reference_attention(q, decode(k), decode(v), causal=causal)[0].to(q.dtype) * (1.05 if q.shape[1] == 7 else 1)
"""


def declared(function=lambda q, k, v: q, **options):
    return Kernel(function=function, device="cpu", **options)


@pytest.mark.parametrize("name", kv_formats.FORMATS)
def test_a_sound_kernel_passes_the_cases_that_aim_at_its_format(name):
    _, paged = FEATURE_STYLES[name]
    fit = fit_backend(paged, [[Wanted(*each) for each in corpus.select("smoke").items()]], **NO_CALLS)
    cases = [each.case for each in fit.tailored.fitted] + [*corpus.select("smoke")]
    aimed = {case for case in cases if (case.codes or name in kv_formats.SIXTEEN_BITS) and not why_not(paged, case)}
    assert len(aimed) >= 6 and f"kv_format={name}" in fit.declares
    for case in sorted(aimed, key=lambda case: case.size)[:6]:
        assert not failures(run(paged, case)), case


NO_CALLS = {"may_call": False, "fatal": (), "announce": lambda case: None}


def test_a_users_format_is_judged_from_its_own_decoder_and_gets_a_script(tmp_path, judge_cases):
    (tmp_path / "mine.py").write_text(OWN_KERNEL)
    shapes = [
        "q=3,kv=40,codes=zeros",
        "q=2,kv=9,b=3,poison=nan,views=plain+padded+padded+plain",
        "q=2,kv=0",
        "q=7,kv=30",
    ]
    cases = [Case.parse(f"{shape},h=2,d=48,dtype=bf16,kv_format=custom") for shape in shapes]
    finished = judge_cases(str(tmp_path / "mine.py"), map(str, cases))
    failed = [verdict for verdict in finished.run.verdicts if verdict.outcome == "fail"]
    assert {verdict.case for verdict in failed} == {cases[3].id} and finished.status == 1
    script = next(verdict.script for verdict in failed if verdict.clause == "output")
    for factor, status in (("1.05", 1), ("1", 0)):
        (tmp_path / "script.py").write_text(script.replace("1.05", factor))
        done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status and (not status or "AssertionError" in done.stderr), done.stderr


def test_a_format_that_mixes_its_columns_still_has_exact_probes():
    turn = torch.linalg.qr(torch.randn(32, 32, generator=torch.Generator().manual_seed(0))).Q
    q4_0 = KVFormat.named("q4_0")
    rotated = KVFormat(lambda x: q4_0.encode((x[..., None] * turn).sum(-2)), lambda rows: q4_0.decode(rows) @ turn.T)

    def attend(q, k, v, *, causal):
        return reference_attention(q, k, v, causal=causal, kv_format=rotated)[0].to(q.dtype)

    case = "q=20,kv=300,h=2,d=32,dtype=bf16,causal=br,kv_format=custom"
    assert not failures(run(declared(attend, kv_format=rotated), case))
    ignoring = declared(lambda q, k, v, causal: attend(q, k, v, causal=False), kv_format=rotated)
    assert run(ignoring, case)["mask"].diagnosis == "causal-ignored"


def per_tensor(x):
    return (x / x.abs().max()).round() * x.abs().max()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_format": "q8"}, "did you mean 'q8_0'"),
        ({"kv_format": ()}, "kv_format is empty"),
        ({"kv_format": (abs, abs)}, "kv_format takes a name or a KVFormat"),
        ({"kv_format": "q8_0", "head_dims": (64, 72)}, "head_dims has 72, but q8_0 holds head dims that are multiples"),
        ({"kv_format": "bf16", "dtypes": "bf16"}, "goes with a Q in fp32"),
        ({"kv_format": "q8_0", "backward": True}, "only the forward pass"),
        ({"kv_format": KVFormat(abs, lambda rows: rows[..., 1:])}, r"decode gives .* not floats \[..., D\]"),
        ({"kv_format": KVFormat(torch.flatten, abs)}, r"not as one row \[..., W\] for each"),
        ({"kv_format": KVFormat(lambda x: x / x.abs().amax(-1, True), abs)}, "turns a row of zeros into nan"),
        ({"kv_format": KVFormat(per_tensor, abs)}, "a row must depend on its own values only"),
        ({"kv_format": OWN, "head_dims": 72}, "head_dims has 72, but at head dim 72, its kv_format raises"),
        ({"function": lambda q, k, v, kv_format: q}, "the keyword kv_format needs the option"),
    ],
)
def test_a_wrong_declaration_gets_a_clear_message(options, message):
    with pytest.raises(InputError, match=message):
        declared(**options)


def test_a_head_dim_that_the_blocks_do_not_divide_is_left_out():
    with pytest.raises(InputError, match="mxfp8 holds head dims that are multiples of 32, and no head dim 72"):
        Case.parse("q=1,kv=9,h=1,d=72,dtype=bf16,kv_format=mxfp8")
    reason = why_not(declared(kv_format=OWN), Case.parse("q=1,kv=9,h=1,d=72,dtype=bf16,kv_format=custom"))
    assert reason.startswith("at head dim 72, its kv_format raises")


def test_a_subclass_declares_its_format_as_an_attribute():
    class Stored(Backend):
        name, device, kv_format = "stored", "cpu", "q4_0"

        def attend(self, tensors, options):
            return reference_attention(*tensors, kv_format=options["kv_format"])[0].float()

    backend = Stored()
    backend.check_options()
    assert run(backend, "q=3,kv=40,h=2,d=32,dtype=fp16,kv_format=q4_0")["output"].outcome == "pass"


def test_a_wider_output_is_judged_with_its_gradients():
    wide = declared(lambda q, k, v: reference_attention(q, k, v)[0].float(), backward=True)
    verdicts = run(wide, "q=20,kv=40,h=2,d=32,dtype=bf16")
    assert {verdicts[clause].outcome for clause in ("output", "grad", "mask", "isolation")} == {"pass"}


def test_a_bias_in_another_dtype_may_be_refused_or_cast(write_kernel, judge_cases):
    body = "assert sinks is None or sinks.dtype == torch.float32, 'sinks must be fp32'\n"
    body += "return right(q, k, v, bias=None if bias is None else bias.to(q.dtype), sinks=sinks)"
    options = ["bias=dense,bias_dtype=fp32", "sinks=1,sinks_dtype=fp16"]
    finished = judge_cases(write_kernel(body, "bias, sinks"), [f"q=9,kv=9,h=2,d=32,dtype=bf16,{x}" for x in options])
    assert list(finished.outcomes("output").values()) == ["pass", "refused"] and finished.status == 0


@pytest.mark.parametrize(("given", "dtype"), [("Q8_0", "bf16"), ("int8", "bf16"), ("float16", "fp32")])
def test_kv_dtype_stores_a_models_cache(given, dtype):
    workload = Workload.of(read_model("Llama-3.1-8B", 1), kv_dtype=given)
    decodes = workload.cases(["decode"])
    assert {(case.dtype, case.kv_format) for case in decodes} == {(dtype, kv_formats.format_name(given))}


def test_kv_dtype_says_when_a_models_head_dim_does_not_fit():
    with pytest.raises(InputError, match=r"fp8_ds_mla holds rows of 576 values .* no head dim 128"):
        Workload.of(read_model("Llama-3.1-8B", 1), kv_dtype="fp8_ds_mla")
    cases = Workload.of(read_model("deepseek-v3", 1), kv_dtype="fp8_ds_mla").cases(["decode"])
    assert {case.kv_format for case in cases} == {"fp8_ds_mla"}


@pytest.mark.parametrize("axes", [(1,), (0, 1)])
def test_padding_is_named_though_smoothing_gives_it_the_weight_of_the_mean_key(axes):
    def attend(q, k, v):
        padded = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % 64)) for x in (k - k.mean(axes, True), v))
        return reference_attention(q, *padded)[0].to(q.dtype)

    verdicts = run(declared(attend, precision="int8"), "q=48,kv=3,b=2,h=2,d=64,dtype=fp16")
    assert verdicts["output"].diagnosis == verdicts["mask"].diagnosis == "padding-attended"


def test_padding_of_a_short_sequence_is_not_taken_for_a_dropped_tile():
    def attend(q, k, v, *, cu_seqlens_q, cu_seqlens_k):
        outs = []
        for pieces in zip(
            q.split(cu_seqlens_q.diff().tolist()), *(x.split(cu_seqlens_k.diff().tolist()) for x in (k, v)), strict=True
        ):
            padded = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -len(x) % 64))[None] for x in pieces[1:])
            outs.append(reference_attention(pieces[0][None], *padded)[0][0])
        return torch.cat(outs).to(q.dtype)

    case = "q=201+4+3,kv=84+0+256,h=2,d=64,dtype=fp32,values=peaked"
    assert run(declared(attend, layout="varlen", precision="int8"), case)["mask"].diagnosis == "padding-attended"


ROUNDED_Q = """step = q.float().abs().amax(3, keepdim=True).clamp(min=1e-3) / 127
return right(((q.float() / step).round() * step).to(q.dtype), k, v, scale=scale)[0]"""


@pytest.mark.hints
def test_a_run_suggests_int8_and_then_gives_the_error(write_kernel, judge_cases):
    cases = ["q=20,kv=70,h=2,d=64,dtype=fp16"]
    undeclared = judge_cases(write_kernel(ROUNDED_Q, "scale"), cases)
    assert undeclared.failures() == {("output", "int8-rounding")} and 'precision="int8"' in undeclared.printed
    finished = judge_cases(write_kernel(ROUNDED_Q, "scale", "precision='int8'"), cases)
    (measured,) = (verdict.measured for verdict in finished.run.verdicts if verdict.clause == "output")
    assert finished.status == 0 and 0.003 < measured < 0.02 and "RMS error" in finished.printed


def test_the_manuals_examples_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/formats.md").read_text(), re.DOTALL)
    *kernels, on_tensors = blocks
    exec(on_tensors, {})
    for block, (dtype, name) in zip(kernels, [("fp32", "q8_0"), ("bf16", "custom")], strict=True):
        (tmp_path / f"{name}.py").write_text(block)
        (backend,) = discovery.load(str(tmp_path / f"{name}.py"))
        verdicts = run(backend, f"q=3,kv=40,h=4/2,d=64,dtype={dtype},kv_format={name},codes=uneven")
        assert verdicts["output"].outcome == "pass" and not failures(verdicts)


@pytest.mark.parametrize(
    ("feature", "number", "case"),
    [
        ("int8_per_token_head", 1, "q=487,kv=487,h=1,d=128,dtype=bf16,causal=br,kv_format=int8_per_token_head"),
        ("int8", 2, "q=1,kv=1,h=2,d=16,dtype=fp32,b=6,dv=32,seed=1"),
    ],
    ids=["keys shrink alike in bf16", "dK holds the rounded Q"],
)
def test_errors_that_do_not_average_out_are_allowed(feature, number, case):
    assert not failures(run(FEATURE_STYLES[feature][number], case))


def test_only_the_last_part_of_a_split_has_sinks_and_their_dtype():
    verdicts = run(
        FEATURE_STYLES["nvfp4"][0], "q=2,kv=9,h=2,d=32,dtype=bf16,parts=4+5,sinks=1,sinks_dtype=fp16,kv_format=nvfp4"
    )
    assert verdicts["merge"].outcome == "pass"
