"""What the shipped deviations call a failure, and that each row runs the kernel and the cases that it says."""

import sys
from types import SimpleNamespace

import pytest
import torch

from attn_conformance import Case
from attn_conformance.backends import discovery
from attn_conformance.backends.adapters import pytorch, xformers
from attn_conformance.gate import expectations
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BackendInfo, Outcome, Verdict

ROWS = {backend.name: backend for source in discovery.BUILT_IN for backend in discovery.built_in(source)}
HALF = "h=2,d=128,dtype=bf16"


def label(name, version, case):
    backend = BackendInfo(name, "library", version, arch="sm90", entry_point="library.attend")
    failure = Verdict(name, Case.parse(case).id, Clause.OUTPUT, Outcome.FAIL, "unexplained")
    return next((e.known.kind for e in expectations.shipped() if e.applies_to(backend) and e.covers(failure)), None)


@pytest.mark.parametrize(
    ("name", "version", "case", "kind"),
    [
        ("flashinfer-paged-fa2", "0.7.8", "q=100,kv=70,h=8/2,d=128,dtype=bf16,causal=br", "undocumented"),
        ("flashinfer-paged-fa2", "0.7.8", f"q=300,kv=40,{HALF},causal=br", None),
        ("flashinfer-paged-fa2", "0.7.8", f"q=9+70,kv=5+200,{HALF},causal=br", None),
        ("xformers-cutlass", "0.0.35", f"q=5,kv=3,{HALF},causal=br", "bug"),
        ("torch-cpu-flash", "2.13.0", f"q=5,kv=9,{HALF},views=inner+plain+plain+plain", "undocumented"),
        ("torch-cpu-flash", "2.14.1", f"q=5,kv=9,{HALF},views=inner+plain+plain+plain", None),
    ],
)
def test_a_wrong_output_gets_the_kind_that_the_library_has_earned(name, version, case, kind):
    assert label(name, version, case) == kind


def test_no_bug_rests_on_a_private_op():
    private = [name for name, row in ROWS.items() if row.about.private]
    bugs = [entry for entry in expectations.shipped() if entry.known.kind == "bug"]
    assert private and [entry.place for entry in bugs for name in private if entry.names(name, "sm90")] == []


def test_varlen_is_kept_from_cudnn(monkeypatch):
    module = pytest.importorskip("torch.nn.attention.varlen")
    # This fails if a release renames the switch, which would leave the row unpinned.
    monkeypatch.setattr(module, "_should_use_cudnn", lambda device_index: True)
    monkeypatch.setattr(module, "varlen_attn", lambda *args, **options: module._should_use_cudnn(0))
    lengths = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"))
    assert pytorch.varlen(*torch.ones(3, 200, 2, 64), scale=1.0, causal=False, window=None, **lengths) is False


@pytest.mark.parametrize(("name", "said"), [("fa2F@2.5.7-pt", "PyTorch's copy"), ("fa2F@2.8.3", "flash-attn 2.8.3")])
def test_xformers_is_described_from_the_ops_that_it_reexports_from_mslk(monkeypatch, name, said):
    flash = SimpleNamespace(FwOp=SimpleNamespace(NAME=name, VERSION="2.8.3"))
    monkeypatch.setitem(sys.modules, "xformers.ops.fmha", SimpleNamespace(flash=flash))
    assert xformers._flash_underneath().startswith(said)


@pytest.mark.parametrize(
    ("lengths", "backward"),
    [("q=7,kv=8,mask=rows", False), ("q=8,kv=7,bias=dense", False), ("q=8,kv=8,mask=rows", True), ("q=7,kv=7", True)],
)
def test_jax_cudnn_runs_forward_where_it_has_no_backward(lengths, backward):
    case, row = Case.parse(f"{lengths},{HALF}"), ROWS["jax-cudnn"]
    assert not row.declines(case) and row.differentiates(case) == backward


def test_jax_differentiates_only_for_gradients(monkeypatch):
    jax = pytest.importorskip("jax")

    def no_backward(*arguments, **options):
        raise NotImplementedError("Unsupported sequence length")

    monkeypatch.setattr(jax, "vjp", no_backward)
    q = torch.ones(1, 3, 2, 24, requires_grad=True)
    out, _ = ROWS["jax-xla"].function(q, q, q, scale=1.0, causal=False, window=None, mask=None, bias=None)
    torch.testing.assert_close(out, q)
    with pytest.raises(NotImplementedError):
        out.sum().backward()


def test_jax_keeps_its_compiled_code_between_runs(judge_cases, monkeypatch, tmp_path):
    pytest.importorskip("jax")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "kept"))
    kept = []
    for _ in range(2):
        assert judge_cases("jax-xla", ["q=3,kv=5,h=2,d=16,dtype=fp32"]).status == 0
        kept.append({path.name: path.stat().st_mtime_ns for path in (tmp_path / "kept").glob("*-cache")})
    assert kept[0] and kept[0] == kept[1]


def test_onnx_attention_aligns_more_queries_than_keys_bottom_right(judge_cases):
    pytest.importorskip("onnxruntime", "1.32")
    cases = [f"q=9,kv=5,h=2,d=32,dtype=fp32,causal=br{more}" for more in ("", ",window=2:", ",mask=random")]
    finished = judge_cases("ort-attention", cases)
    assert finished.status == 0 and list(finished.outcomes("mask").values()) == ["pass"] * 3
