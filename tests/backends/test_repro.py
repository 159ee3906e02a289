"""Repro scripts: readable, standalone, failing on the fault and passing without it."""

import ast
import contextlib
import io
import subprocess
import sys

import pytest
import torch

from attn_conformance import Case, repro
from attn_conformance.backends import discovery
from attn_conformance.backends.call import Call
from attn_conformance.backends.limits import why_not
from attn_conformance.cases import corpus, tensors
from attn_conformance.cli import main
from attn_conformance.judge import exercised
from attn_conformance.measure.findings import Lead
from attn_conformance.repro.tolerances import widest

BUILT_IN = {backend.name: backend for source in discovery.BUILT_IN for backend in discovery.built_in(source)}
LIBRARIES = {"torch", "flash_attn", "flash_attn_interface", "flashinfer", "xformers", "onnx", "onnxruntime", "jax"}
LIBRARIES |= {"cudnn", "sglang", "vllm", "ring_attention_pytorch", "cloudpickle"}
LIBRARIES |= {"cutlass", "sageattention", "openvino", "mlx", "numpy"}

NAMED = """
from attn_conformance import kernel, reference_attention
kernel(lambda q, k, v: reference_attention(q, k, v)[0].float(), name={!r}, device="cpu")
"""


def execute(script):
    scope = {}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(script, scope)
    assert torch.__version__ in printed.getvalue()
    return scope


SMALL = [case for case in corpus.select("standard") if case.scores < 20_000]


def sample(backend, count, wanted=lambda case: True):
    cases = [case for case in SMALL if not backend.capabilities.why_not(case)]
    if not cases:  # it takes only a stored format
        cases = [Case.parse(f"q=3,kv=9,h=2,d=64,dtype=fp32,kv_format={backend.capabilities.kv_formats[0]}")]
    cases = [case for case in cases if case.parts or backend.layout != "states"]
    starts = range(0, len(cases), max(1, len(cases) // count))
    return [*dict.fromkeys(filter(None, (next(filter(wanted, cases[start:]), None) for start in starts)))]


def whole_script(backend, case):
    return repro.script(backend, "", case, Lead("forward"), tolerances=widest(tensors.build(case), backend.precision))


@pytest.mark.parametrize("name", BUILT_IN)
def test_scripts_read_well_and_are_standalone(name, tmp_path):
    for number, case in enumerate(sample(BUILT_IN[name], 3)):
        script = repro.script(BUILT_IN[name], "", case, Lead("forward", "out", (0, 0, 0), 0.1))
        tree = ast.parse(script)
        modules = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
        modules |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
        assert {module.partition(".")[0] for module in modules} <= LIBRARIES | sys.stdlib_module_names
        assert max(map(len, script.splitlines())) <= 120, script
        (tmp_path / f"script_{number}.py").write_text(script)
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F821,F401", tmp_path]
    assert any(tmp_path.iterdir()) and subprocess.run(lint).returncode == 0


@pytest.mark.parametrize(
    ("name", "count"),
    [("torch-math", 60), ("ort-gqa", 5), ("ort-gqa-append", 3), ("ort-mha", 5), ("ort-attention", 5), ("jax-xla", 2)],
)
def test_a_script_makes_the_adapters_call_and_passes_where_the_kernel_is_right(name, count):
    backend = BUILT_IN[name]
    pytest.importorskip(backend.about.library.module)

    def is_right_on(case):
        if why_not(backend, case) or (name, case.dtype) == ("jax-xla", "fp16"):
            return False
        odd = case.optional or case.batch > 1 or "empty-output" in exercised(tensors.outline(case))
        return name == "torch-math" or not odd

    cases = sample(backend, count, is_right_on)
    assert cases
    for case in cases:
        call = Call(backend, case, tensors.build(case))
        call.attend()
        scope = execute(whole_script(backend, case))
        assert [x.stride() for x in scope["inputs"]] == [x.stride() for x in call.tensors] or not case.scores
        assert torch.equal(scope["out"], call.results()["out"]), case


FAULTS = {
    "output": ("v = v * 1.1", ""),
    "mask": ("causal = False", ",causal=br"),
    "grad": ("q = q + (q - q.detach())", ""),
    "isolation": ("q.data.add_(0.001)", ""),
    "merge": ("if not k.shape[1]: return q * 0, torch.zeros(1, 2, 5)", ",parts=0+9"),
    "lse-grad": ("o, l = right(q, k, v, scale=scale); return o, l.detach() + 0 * l", ""),
    "completes": ("assert False", ""),
}


@pytest.mark.parametrize("clause", FAULTS)
def test_a_script_fails_on_its_fault_and_passes_once_that_is_fixed(clause, write_kernel, capsys):
    fault, more = FAULTS[clause]
    right = "return right(q, k, v, scale=scale, causal=causal)"
    kernel = write_kernel(f"{fault}\n{right}", options="backward=True")
    assert (
        main(["repro", "--backend", kernel, "--case", f"q=5,kv=9,h=2,d=16,dtype=fp32{more}", "--clause", clause]) == 0
    )
    script = capsys.readouterr().out
    assert f"`{clause}`" in script
    with pytest.raises(AssertionError):
        execute(script)
    write_kernel(f"{right}  # fixed, and longer than any cached bytecode" + " " * 80, options="backward=True")
    execute(script)


def test_a_script_for_a_backend_that_cannot_run_here(capsys):
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    assert main(["repro", "--backend", "flashinfer-paged-fa2", "--case", "flashinfer-4452"]) == 0
    printed = capsys.readouterr()
    assert "BatchPrefillWithPagedKVCacheWrapper" in printed.out and "cannot run here" in printed.err


def test_the_cpu_flash_script_shows_lse_0(capsys):
    case = Case.parse("q=9,kv=9,h=2,d=32,dtype=fp32,bias=rows")
    assert main(["repro", "--backend", "torch-cpu-flash", "--case", case.id]) == 0
    with pytest.raises(AssertionError, match=r"expected -inf, got 0\.0"):
        execute(capsys.readouterr().out)


@pytest.mark.parametrize(
    "name", ['a"""; raise SystemExit; """', "a\\", "coding: utf-7 +AAo-raise SystemExit", "{0}'{k}"]
)
@pytest.mark.parametrize("standalone", [False, True])
def test_a_kernels_name_stays_text_in_its_script(name, standalone, tmp_path):
    (tmp_path / "o'dd\".py").write_text(NAMED.format(name))
    (backend,) = discovery.load(source := str(tmp_path / "o'dd\".py"))
    case = Case.parse("q=2,kv=3,h=1,d=8,dtype=fp32")
    title = 'why\nraise SystemExit\r"""'
    script = repro.script(
        backend, source, case, Lead("forward"), title, tolerances={"out": 1e-5}, standalone=standalone
    )
    assert f"# {name}" in script and execute(compile(script.encode(), "repro.py", "exec"))["out"].shape == (2, 1, 8)
