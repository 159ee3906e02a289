"""The engines' own attention backends, from their real Python trees, under Triton's interpreter."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from attn_conformance.backends import discovery
from attn_conformance.backends.adapters.served import sglang_rows, vllm_rows
from attn_conformance.backends.adapters.served.steps import Step
from attn_conformance.backends.adapters.served.vllm_layer import VllmEngine
from attn_conformance.backends.base import Unsupported
from attn_conformance.cases import Case

ENGINES = Path(__file__).parents[2] / "build/engines"
MIXED = "q=3+1,kv=21+4,h=2/1,d=32,dtype=fp16,causal=br,softcap=5"
WINDOW = "q=1+1,kv=19+4,h=2/1,d=32,dtype=fp16,causal=br,window=5:"
NEW_PAGE = "q=1,kv=17,h=2/1,d=32,dtype=fp16,causal=br"
ENTRY_POINTS = "[vllm.general_plugins]\nmine = plug_in:for_vllm\n[sglang.srt.plugins]\nmine = plug_in:for_sglang\n"


@pytest.mark.skipif(not (ENGINES / "torchvision").exists(), reason="run scripts/install_engines.py")
def test_the_triton_backends_are_right_and_a_plug_in_with_a_fault_in_its_metadata_is_not(tmp_path):
    shutil.copy(Path(__file__).with_name("plug_in.py"), tmp_path)
    record = tmp_path / "plug_in-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: plug-in\nVersion: 1\n")
    (record / "entry_points.txt").write_text(ENTRY_POINTS)
    rows = ["vllm-backend-triton-attn", "vllm-backend-one-step", "vllm-backend-custom"]
    rows += ["sglang-backend-triton", "sglang-backend-custom"]
    # This backend keeps V's head dim on its class, and the third case gets the first one's engine again.
    wide = NEW_PAGE.replace("d=32", "d=64")
    back_again = [wide, NEW_PAGE, wide]
    runs = [(rows, [MIXED, WINDOW, NEW_PAGE]), (["vllm-backend-triton-attn-diffkv"], back_again)]
    program = f"import plug_in\nfor run in {runs}: plug_in.judge(*run)\nplug_in.print_scale_of_mla(0.25)"
    command = [sys.executable, "-c", program]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ENGINES), str(tmp_path)]))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    assert "the model's config has a scale of 0.25" in done.stdout  # from which FlashInfer's MLA backend takes it
    outcomes = re.findall(r"(?m)^judged (\S+) (\S+) (\S+)$", done.stdout)
    assert len(outcomes) == 3 * (len(rows) + 1)
    assert {each for each in outcomes if each[2] != "pass"} == {
        ("vllm-backend-custom", NEW_PAGE, "fail"),
        ("sglang-backend-custom", MIXED, "fail"),
        # SGLang's own: in decoding, this backend's window is one key short.
        ("sglang-backend-triton", WINDOW, "fail"),
        ("sglang-backend-custom", WINDOW, "fail"),
    }


def test_a_row_of_an_engine_that_is_not_installed_says_so(judge_cases):
    finished = judge_cases("sglang-backend-fa3", [MIXED])
    assert finished.status == 2 and "sglang-backend-fa3 cannot run here: sglang is not installed" in finished.printed


@pytest.mark.parametrize(
    ("glob", "may"),
    [("*", True), ("vllm-*", True), ("*flash*", True), ("vllm-backend-x", True), ("vllm", False), ("torch-*", False)],
)
def test_a_registry_is_read_only_for_a_name_that_it_could_hold(glob, may):
    assert any(discovery.may_register(source, glob) for source in discovery.BUILT_IN) == may


def test_a_backend_that_prefills_every_key_again_is_counted_as_needing_their_square():
    chunk = Case.parse("q=19,kv=65536,h=2,d=32,dtype=bf16,causal=br")
    assert sglang_rows._row("torch_native", latent=False).scratch_bytes(chunk) > 2**36
    assert sglang_rows._row("triton", latent=False).scratch_bytes(chunk) == 0


def test_a_step_puts_decodes_first_and_pads_as_for_a_graph():
    step = Step(torch.tensor([0, 3, 4, 5]), page=4, columns=3, padded=True)
    step.load(torch.tensor([6, 1, 5]), torch.tensor([[7, 2], [5, 0], [3, 1]]), no_slot=-1, no_length=0)
    assert step.starts.tolist() == [0, 1, 2, 5, 5] and step.lengths.tolist() == [1, 5, 6, 0]
    assert step.slots.tolist() == [20, 4, 31, 8, 9, -1, -1, -1]
    q = torch.arange(5.0).view(5, 1, 1)
    assert step.queries(q).flatten().tolist() == [3, 4, 0, 1, 2, 0, 0, 0]
    assert torch.equal(step.in_the_calls_order(step.queries(q)), q)

    cache = torch.arange(32.0).view(8, 4, 1, 1)
    assert step.newest(cache).flatten().tolist()[:5] == [20, 4, 31, 8, 9]
    assert set(step.earlier_slots(cache)[step.earlier(cache).flatten() == 0].tolist()) == {20, 4, 31, 8, 9}

    step.make_dummy()
    assert step.starts.tolist() == [0, 2, 4, 6, 8] and step.lengths.tolist() == [2, 2, 2, 2]


def test_a_case_that_is_known_to_hang_is_not_given_the_time_to_compile():
    row = vllm_rows.CHOICES[0]
    narrow = Case.parse("q=70,kv=70,h=2,d=8,dtype=fp16,causal=br")
    assert row.variant(narrow) is None and row.variant(narrow.but(d=16, dv=16)) is not None


def test_each_kind_of_row_compiles_no_more_than_gate_has_time_for():
    names = ("FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN", "TRITON_FLASHINFER", "FLASH_ATTN")
    assert [vllm_rows._row(name).about.library.gate_variants for name in names] == [7, 24, 72, 72, None]


def test_a_backend_that_rounds_q_unasked_is_declined_and_not_accused():
    builder = SimpleNamespace(q_data_type_prefill=torch.float8_e4m3fn)
    engine = SimpleNamespace(
        groups=[[SimpleNamespace(get_metadata_builder=lambda: builder)]],
        layer=vllm_rows._USUAL,
        module=SimpleNamespace(query_quant=object()),
    )
    VllmEngine.check_queries(engine)
    engine.module.query_quant = None
    with pytest.raises(Unsupported, match="round Q to fp8"):
        VllmEngine.check_queries(engine)
