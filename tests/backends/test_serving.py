"""The serving engines' rows, and the rows that find out which kernel ran."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from attn_conformance import Case, Unsupported
from attn_conformance.backends import discovery
from attn_conformance.backends.adapters import flash2, ort_node, pytorch
from attn_conformance.backends.adapters.engines import engine_table
from attn_conformance.backends.adapters.sglang import slot_list
from attn_conformance.backends.adapters.translations import one_mask_for_all_heads
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import tensors
from attn_conformance.cases.patterns import PATTERNS
from attn_conformance.reports import results
from attn_conformance.runner.describe import describe

ROOT = Path(__file__).parents[2]
ENGINES = ROOT / "build/engines"
ROWS = [backend for source in discovery.BUILT_IN for backend in discovery.built_in(source)]
INTERPRETED_CASES = [
    "q=3+1,kv=21+4,h=2/1,d=32,dtype=fp16,causal=br,window=9:,softcap=5",
    "q=1+1,kv=19+0,h=2/1,d=32,dtype=fp16",
    "q=5,kv=5,h=1,d=32,dtype=fp16,causal=br",
    "q=1,kv=20,h=2/1,d=576,dtype=fp16,dv=512,latent=1",
    "q=1,kv=9,h=2/1,d=32,dtype=fp16,parts=4+5",
    "q=2,kv=20,h=2/1,d=32,dtype=fp16,causal=br,fp8=kv",
    "q=2,kv=20,h=2/1,d=32,dtype=fp16,causal=br,kv_format=int8_per_token_head,codes=uneven",
]


@pytest.mark.skipif(not (ENGINES / "installed").exists(), reason="run scripts/install_engines.py")
def test_the_engines_triton_kernels_run_under_the_interpreter(tmp_path):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ENGINES)]))
    command = [sys.executable, "-m", "attn_conformance", "run", f"--out={tmp_path}"]
    command += ["--backend=vllm-triton-*", "--backend=sglang-triton-*"]
    command += [*(f"--case={case}" for case in INTERPRETED_CASES)]
    command += [f"--clause={clause}" for clause in ("empty-output", "output", "lse", "merge", "completes")]
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    run = results.read(tmp_path)
    right = {v.backend for v in run.verdicts if v.clause in ("output", "merge") and v.outcome == "pass"}
    assert right == {row.name for row in ROWS if "-triton-" in row.name}
    assert {v.backend: v.diagnosis for v in run.verdicts if v.outcome == "fail"} == {
        "vllm-triton-unified-split": "uninitialised",
        "sglang-triton-decode": "nan",
    }
    assert all("interpreter" in backend.warnings[0] for backend in run.header.backends)


def test_a_slot_list_follows_the_block_table():
    table = torch.tensor([[3, 1], [2, 0], [0, 0]], dtype=torch.int32)
    starts, slots = slot_list(table, 4, torch.tensor([2, 0, 0]), torch.tensor([6, 1, 0]))
    assert starts.tolist() == [0, 4, 5, 5] and slots[:5].tolist() == [14, 15, 4, 5, 8]


@pytest.mark.parametrize(("page", "width"), [(16, 8), (48, 8), (64, 4), (256, 3)])
def test_a_block_table_is_as_wide_as_vllm_makes_it(page, width):
    assert engine_table(torch.ones(1, 3), page).tolist() == [[1] * 3 + [0] * (width - 3)]


@pytest.mark.parametrize("module", ["torch.moved", "torch"])
def test_another_release_is_named_beside_the_one_that_the_adapter_is_for(module):
    library = Library("torch", module, ("torch",), written_for=("0.1",))
    info = describe(Kernel(function=lambda q, k, v: q, device="cpu", about=About(library)), "").info
    said = info.absent if module == "torch.moved" else info.warnings[-1]
    assert said.startswith("torch 2.") and "is installed, and this adapter is written for 0.1" in said


@pytest.mark.parametrize(
    ("left_out", "dims", "named"),
    [
        ("HDIM96 HDIM192 HDIM256", "d=96", None),
        ("HDIM96 HDIM192 HDIM256", "d=136", "HDIM192"),
        ("HDIM192", "d=192", None),
        ("HDIMDIFF64", "d=64,dv=256", "HDIMDIFF64"),
        ("HDIMDIFF64", "d=64,dv=32", None),
        ("HDIMDIFF192", "d=192,dv=128", "HDIMDIFF192"),
    ],
)
def test_flash_attn_3_declines_the_head_dims_that_its_build_left_out(monkeypatch, left_out, dims, named):
    # Its setup.py spells the two kinds of flag differently.
    flags = {f"FLASH{'_' * ('DIFF' in flag)}ATTENTION_DISABLE_{flag}": True for flag in left_out.split()}
    monkeypatch.setitem(sys.modules, "flash_attn_config", SimpleNamespace(CONFIG={"build_flags": flags}))
    (row,) = (row for row in ROWS if row.name == "flash-attn-3")
    reason = row.declines(Case.parse(f"q=5,kv=9,h=2,dtype=bf16,{dims}"))
    assert reason == (named and f"this build was made with DISABLE_{named}")


def test_unforced_sdpa_is_judged_under_the_name_of_the_kernel_that_ran(judge_cases):
    fused, unfused = "q=5,kv=9,h=2,d=32,dtype=fp32,causal=br", "q=5,kv=9,h=2,d=32,dtype=fp32,dv=16"
    finished = judge_cases("torch-auto-cpu-*", [fused, unfused])
    assert finished.status == 0
    assert {(v.backend, v.case): v.message or v.outcome for v in finished.run.verdicts if v.clause == "grad"} == {
        ("torch-auto-cpu-flash", fused): "pass",
        ("torch-auto-cpu-math", fused): "PyTorch gives this call to FLASH_ATTENTION",
        ("torch-auto-cpu-flash", unfused): "PyTorch gives this call to MATH",
        ("torch-auto-cpu-math", unfused): "pass",
    }


@pytest.mark.parametrize(("keys", "width"), [(9, 32), (9, 16), (0, 32), (1, 1)])
def test_the_chosen_kernel_is_the_one_that_the_profiler_sees(keys, width):
    q, k, v = torch.ones(1, 2, 5, 32), torch.ones(1, 2, keys, 32), torch.ones(1, 2, keys, width)
    attend = pytorch.sdpa_call(q, k, v, 1.0, False, "tl", None, None)
    with torch.autograd.profiler.profile() as profile:
        attend()
    fused = any("flash" in event.name for event in profile.function_events)
    assert pytorch.chosen_kernel(attend) == ("FLASH_ATTENTION" if fused else "MATH")


def provider(kernel, error=None):
    """Prints what ONNX Runtime's CUDA provider does for one node."""

    def run():
        os.write(1, f"\x1b[36mOperator=Attention DataType=fp16 SdpaKernel={kernel}\x1b[0m\n".encode() * bool(kernel))
        if error:
            raise error
        return "its output"

    return run


def test_an_onnx_cuda_row_answers_only_for_its_own_kernel(monkeypatch, capfd):
    monkeypatch.setenv("ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO", "0")
    assert ort_node.only_on(2, provider("EFFICIENT_ATTENTION")) == "its output"
    with pytest.raises(OSError, match="its own"):
        ort_node.only_on(1, provider("FLASH_ATTENTION", OSError("its own")))
    for run in (provider("MATH"), provider("CUDNN_FLASH_ATTENTION"), provider("MATH", OSError()), provider("")):
        with pytest.raises(Unsupported, match=r"gives this call to|did not say"):
            ort_node.only_on(1, run)
    os.write(1, b"restored")
    assert capfd.readouterr().out == "restored" and os.environ["ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO"] == "1"


def test_an_operator_that_the_provider_lacks_is_unsupported(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    if "AzureExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs a provider without attention kernels")
    session = onnxruntime.InferenceSession
    monkeypatch.setenv("ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO", "1")
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda *given, **more: session(*given[:2], ["AzureExecutionProvider"], **more)
    )
    with pytest.raises(Unsupported, match="has no kernel"):
        ort_node.run_node("Attention", dict.fromkeys("qkv", torch.ones(1, 2, 3, 8)), 23, 1)


def test_no_two_rows_have_one_name():
    assert len({row.name for row in ROWS}) == len(ROWS)


def test_onnx_runtime_appends_to_its_cache_and_turns_the_new_keys(judge_cases):
    pytest.importorskip("onnxruntime")
    shapes = ["q=1+1,kv=19+4", "q=5,kv=19,causal=br,rotary=16", "q=3,kv=3,causal=br,rotary=32,interleaved=1"]
    finished = judge_cases("ort-gqa-append", [f"{shape},h=4/2,d=32,dtype=fp32,append=1" for shape in shapes])
    assert finished.status == 0
    assert [*finished.outcomes("cache").values(), *finished.outcomes("output").values()] == ["pass"] * 6


def test_jax_gives_a_bias_its_gradient(judge_cases):
    pytest.importorskip("jax")
    finished = judge_cases(
        "jax-xla", ["q=3,kv=5,h=2,d=16,dtype=fp32,b=2,bias=per-head,learned=bias"], "--clause=learned-grad"
    )
    assert [*finished.outcomes("learned-grad").values()] == ["pass"]


@pytest.mark.parametrize("kind", PATTERNS)
def test_a_mask_is_declined_exactly_if_it_has_a_plane_for_each_head(kind):
    case = Case.parse(f"q=5,kv=9,h=2,d=16,dtype=fp32,mask={kind}")
    assert bool(one_mask_for_all_heads(case)) == (tensors.build(case).options["mask"].shape[1] == 2)


@pytest.mark.parametrize(
    ("group", "d", "compiles"), [(1, 128, True), (29, 128, True), (32, 128, True), (48, 128, False), (71, 64, False)]
)
def test_xqa_declines_the_groups_that_its_source_rejects(group, d, compiles):
    (xqa,) = (row for row in ROWS if row.name == "flashinfer-xqa")
    assert (xqa.declines(Case.parse(f"q=1,kv=70,h={group}/1,d={d},dtype=bf16")) is None) == compiles


@pytest.mark.parametrize("name", ["flashinfer-paged-fa3", "flashinfer-ragged-fa3"])
@pytest.mark.parametrize(("dims", "compiles"), [("d=192,dv=128", True), ("d=256", True), ("d=192", False)])
def test_flashinfers_fa3_declines_the_head_dims_that_its_source_rejects(name, dims, compiles):
    (row,) = (row for row in ROWS if row.name == name)
    assert (row.declines(Case.parse(f"q=20,kv=70,h=2,{dims},dtype=bf16")) is None) == compiles


@pytest.mark.parametrize(
    ("dropout", "heads", "keys", "asks"),
    [(None, 2**17, 1, True), (0.25, 2**17 - 1, 1, True), (0.25, 2**17, 1, False), (0.25, 2**16, 129, False)],
)
def test_flash_attn_2_is_not_asked_for_a_matrix_of_scores_that_it_cannot_index(dropout, heads, keys, asks):
    assert flash2.can_ask_for_lse(dropout, heads, 1, keys) == asks
