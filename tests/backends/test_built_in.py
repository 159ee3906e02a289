"""The real CPU kernels, and the data that ships about all of them."""

import ast
import importlib.util
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from attn_conformance.backends import discovery
from attn_conformance.backends.adapters import flex
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Case, corpus
from attn_conformance.gate import expectations
from attn_conformance.reports.diagnoses import DIAGNOSES, SPOT_DIAGNOSES
from attn_conformance.runner.describe import describe

ROOT = Path(__file__).parents[2]
NAMES = [backend.name for source in discovery.BUILT_IN for backend in discovery.built_in(source)]
EMPTY_ROWS = "q=9,kv=9,h=2,d=32,dtype=fp32,bias=rows,values=offset"


def test_torch_math_passes_everything_that_it_supports(judge_cases):
    finished = judge_cases("torch-math", [], "--no-known", "--shard=1/8")  # `make report` runs all of it
    assert finished.status == 0 and {outcome for _, outcome in finished.failures()} <= {"unjudged"}
    # Only inputs that are made to cancel, or to swamp the logits, may leave a check unjudged.
    blunt = {Case.parse(verdict.case) for verdict in finished.run.verdicts if verdict.outcome == "unjudged"}
    assert all(case.logits or case.values == "offset" or case.bias == "low" for case in blunt)
    passed = {verdict.clause for verdict in finished.run.verdicts if verdict.outcome == "pass"}
    # A shard holds whole groups of like cases, so a small family can lie in another.
    training = judge_cases("torch-math", ["q=40,kv=40,b=2,h=2,d=32,dtype=fp32,dropout=0.25,bias=dense,learned=bias"])
    passed |= {verdict.clause for verdict in training.run.verdicts if verdict.outcome == "pass"}
    assert passed == {
        *("empty-output", "empty-grad", "output", "grad", "mask", "isolation", "completes"),
        *("dropout", "learned-grad", "bounds", "deterministic", "batch-invariant", "decode-invariant"),
    }


def test_torch_cpu_flash_gives_lse_0_and_dies_without_keys(judge_cases):
    cases = ["q=5,kv=0,h=2,d=32,dtype=fp32", EMPTY_ROWS]
    stock, bare = judge_cases("torch-cpu-flash", cases), judge_cases("torch-cpu-flash", cases, "--no-known")
    assert (stock.status, bare.status) == (0, 1)
    assert stock.failures() == bare.failures() == {("completes", "crash"), ("empty-lse", "lse-finite")}
    for words in (
        "SIGFPE",
        "lse[seq=0, query=1, head=0]: expected -inf, got 0",
        f"run --backend torch-cpu-flash --case {EMPTY_ROWS}",
    ):
        assert words in bare.printed


def test_a_window_that_is_accepted_and_ignored_fails_mask(write_kernel, judge_cases):
    kernel = write_kernel("return right(q, k, v, scale=scale, causal=causal)", "scale, causal, window")
    finished = judge_cases(kernel, ["onnxruntime-21310"])
    assert finished.status == 1 and ("mask", "window-ignored") in finished.failures()


def test_onnx_runtime_shows_only_known_deviations(judge_cases):
    pytest.importorskip("onnxruntime")
    finished = judge_cases("ort-*", [], "--profile=smoke")
    assert finished.status == 0
    assert {v.backend for v in finished.run.verdicts if (v.clause, v.outcome) == ("mask", "pass")} >= {
        "ort-gqa",
        "ort-mha",
        "ort-attention",
    }


def test_jax_gives_empty_rows_the_mean_of_v(judge_cases):
    pytest.importorskip("jax")
    finished = judge_cases(
        "jax-xla", ["q=12,kv=4,h=2,d=32,dtype=fp32,causal=tl,window=2:", "q=8,kv=8,h=4/2,d=32,dtype=bf16"]
    )
    assert finished.status == 0 and ("empty-output", "mean-of-v") in finished.failures()
    assert list(finished.outcomes("grad").values()) == ["fail", "pass"]


def test_a_missing_library_is_absent_and_never_a_pass(judge_cases):
    if importlib.util.find_spec("flashinfer"):
        pytest.skip("FlashInfer is installed")
    finished = judge_cases("flashinfer-paged-fa2", ["flashinfer-4452"])
    assert finished.status == 2 and "flashinfer-paged-fa2 cannot run here" in finished.printed and finished.run is None


def test_a_library_that_does_not_import_names_the_cause(tmp_path, monkeypatch):
    (tmp_path / "hollow.py").write_text("import its_kernels")
    monkeypatch.syspath_prepend(tmp_path)
    backend = Kernel(function=lambda q, k, v: q, device="cpu", about=About(Library("hollow", "hollow")))
    assert (
        "installed but does not work: ModuleNotFoundError: No module named 'its_kernels'"
        in describe(backend, "").info.absent
    )


def test_every_shipped_deviation_names_a_direct_call_and_real_backends():
    faults = [node for path in ROOT.glob("scripts/confirm/faults/*.py") for node in ast.parse(path.read_text()).body]
    experiments = {node.name for node in faults if isinstance(node, ast.FunctionDef)}
    for entry in expectations.shipped():
        assert entry.known.confirm in experiments, f"{entry.place}: see the comment at the top of that file"
        globs = [glob for glob in entry.backends if not glob.startswith(tuple(discovery.REGISTRIES.values()))]
        assert all(any(fnmatchcase(name, glob) for name in NAMES) for glob in globs), entry.place


@pytest.mark.parametrize(
    ("page", "names"),
    [("backends", NAMES), ("fuzzing", DIAGNOSES), ("cases", corpus.FAMILIES), ("memory-and-streams", SPOT_DIAGNOSES)],
)
def test_the_docs_list_every_name(page, names):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_flex_is_absent_on_a_release_too_old_for_its_adapter(monkeypatch):
    monkeypatch.delattr("torch.nn.attention.flex_attention.AuxRequest", raising=False)
    with pytest.raises(RuntimeError, match=r"needs torch 2\.9"):
        flex.FLEX.check()


def test_a_release_that_lacks_a_module_is_not_called_missing():
    backend = Kernel(function=lambda q, k, v: q, about=About(Library("torch", "torch.later", install="needs torch 9")))
    assert describe(backend, "").info.absent == "torch.later is not installed (needs torch 9)"
