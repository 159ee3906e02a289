"""`run --model`, from a config on disk to the verdict."""

import json
from pathlib import Path

import pytest
from gate.kit import PLAIN, write_kernel

from attn_conformance.cases.models import read_model
from attn_conformance.cases.models.phases import PHASES
from attn_conformance.cases.models.workload import Workload
from attn_conformance.reports import results
from attn_conformance.runner.plan import Plan
from attn_conformance.settings import Settings

CONFIG = {
    "model_type": "qwen2",
    "hidden_size": 224,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "max_position_embeddings": 4096,
    "use_sliding_window": True,
    "sliding_window": 8,
    "max_window_layers": 1,
    "torch_dtype": "bfloat16",
}
TINY = ("--model=Tiny", "--tp=2", "--batch=3", "--context=40")
DRAFT = (*TINY, "--family=draft")
WINDOWS = {"keywords": "scale, causal, window", "call": "window=window"}
WRONG_GROUP = {"returns": "out * (1 + (q.shape[2] == 7)), lse", **WINDOWS}


@pytest.fixture(autouse=True)
def _config(_in_an_empty_folder):
    Path("Tiny").mkdir()
    Path("Tiny/config.json").write_text(json.dumps(CONFIG))


def test_the_answer_names_each_kind_of_layer_and_phase_and_ends_with_the_shapes(cli):
    status, text = cli("run", write_kernel(**WINDOWS), *TINY, "--summary=summary.md")
    assert status == 0 and "Model: Tiny at tp 2, batch 3, context 40, in bf16" in text
    assert "sliding (2 layers): h=7/1,d=16,causal=br,window=7:" in text
    for layer in ("full", "sliding"):
        assert f"{layer}: judged on prefill (" in text
        assert f"{layer}: NOT judged on mixed: takes no ragged batches" in text
        assert f"{layer}: NOT judged on training: has no backward pass" in text
    assert "the model takes 4,096 tokens; the cases stop at 40" in text
    shapes = "Shapes judged: queries 0 to 40; keys 0 to 40; batch 1 to 4; heads 7; groups 7; head dims 16; bf16"
    assert f"{shapes}\nGREEN" in text and "NOT judged on mixed" in Path("summary.md").read_text()


def test_a_run_of_no_model_also_ends_with_its_shapes(cli):
    text = cli("run", write_kernel(), f"--case={PLAIN}").text
    assert "Shapes judged: queries 6; keys 9; batch 1; heads 2; groups 1; head dims 16; fp32\nGREEN" in text


@pytest.mark.parametrize(
    ("refusal", "said"),
    [
        ("q.shape[1] and q.shape[2] == 7", "mine was judged on no phase of Tiny: no"),
        ("window", "mine was not judged on the sliding layers: no"),
        ("k.shape[1] > 35", "mine was not judged on the full layers past 35 keys: no"),
        ("len(q) > 2", "mine was not judged on the full layers past a batch of 1: no"),
    ],
)
def test_a_kernel_that_stops_short_of_the_model_is_not_green(cli, refusal, said):
    kernel = write_kernel(before=f"if {refusal}: raise Unsupported('no')", **WINDOWS)
    status, text = cli("run", kernel, *TINY, "--family=prefill", "--junit=junit.xml")
    assert status == 2 and said in text and "NO VERDICT" in text and said in Path("junit.xml").read_text()


def test_a_backend_that_ran_nothing_is_not_hidden_by_one_that_ran_everything(cli):
    status, text = cli("run", write_kernel(**WINDOWS), "--backend=torch-cpu-flash", *DRAFT)
    assert status == 2 and "error: torch-cpu-flash was judged on no phase of Tiny" in text


def test_accept_records_a_model_s_failures_and_its_coverage(cli):
    kernel, held = write_kernel(**WRONG_GROUP), "--expectations=known.toml"
    assert cli("run", kernel, *DRAFT).status == 1
    assert cli("accept", "attn-results", held).status == 0
    assert cli("run", kernel, *DRAFT, held).status == 0
    write_kernel(before="if q.shape[1] == 8: raise Unsupported('no')", **WRONG_GROUP)
    status, text = cli("run", kernel, *DRAFT, held)
    assert status == 1 and "Judged when accepted, and not now" in text


def test_pytest_takes_the_model_from_pyproject_and_gives_the_same_verdicts(cli, their_pytest):
    write_kernel()
    settings = "backend = 'mine.py'\nmodel = 'Tiny'\ntp = 2\nbatch = 3\ncontext = 40\nfamily = 'draft'"
    Path("pyproject.toml").write_text(f"[tool.attn-conformance]\n{settings}")
    status, text = their_pytest("-m", "conformance")
    assert status == 2 and "mine was not judged on the sliding layers: takes no window" in text
    assert cli("run", "--out=again").status == 2
    assert results.read("again").verdicts == results.read("attn-results").verdicts
    assert their_pytest("-m", "conformance", "--attn-family=full/draft").status == 0


def test_shards_are_ruled_on_together_and_only_at_one_size(cli):
    for shard in (1, 2):
        assert cli("run", write_kernel(), *DRAFT, f"--shard={shard}/2", f"--out={shard}").status == 0
    status, text = cli("report", "1", "2", "--gate")
    assert status == 2 and "mine was not judged on the sliding layers" in text
    cli("run", write_kernel(), *DRAFT, "--context=41", "--shard=2/2", "--out=2")
    status, text = cli("report", "1", "2", "--gate")
    assert status == 2 and "partial" in text


def test_a_run_is_not_resumed_at_another_size(cli):
    cli("run", write_kernel(**WINDOWS), *DRAFT)
    assert cli("run", write_kernel(**WINDOWS), *DRAFT, "--batch=4", "--resume").status == 2


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--model=Tiny", "--tp=3"], "tp=3 does not divide 14 query heads"),
        (["--model=Tiny", "--batch=0"], "batch takes a positive whole number"),
        (["--model=Tiny", "--context=128kb"], "a length is a number of tokens"),
        (["--model=Tiny", "--family=decod"], "did you mean 'decode'"),
        (["--model=Tiny", "--profile=smoke"], "model and profile each choose the cases"),
        (["--model=Tiny/confg.json"], "is not a file, a folder or a built-in model"),
        (["--context=4k"], "so it needs --model"),
    ],
)
def test_wrong_calls(cli, arguments, said):
    status, text = cli("run", write_kernel(), *arguments)
    assert status == 2 and said in text


def test_a_deployment_reaches_its_batch_and_context_in_every_phase():
    plan = Plan.of(Settings(model="Qwen2.5-7B", batch="256", context="128k"))
    assert set(plan.cases.values()) == {f"full/{phase}" for phase in (*PHASES, "edges")}
    assert {(case.heads, case.kv_heads, case.d, case.dtype) for case in plan.cases} == {(28, 4, 128, "bf16")}
    assert "q=1,kv=585,h=28/4,d=128,dtype=bf16,b=256,causal=br,page=16" in {case.id for case in plan.cases}
    for phase in ("prefill", "chunked-prefill", "decode", "draft", "mixed"):
        cases = [case for case, family in plan.cases.items() if family == f"full/{phase}"]
        assert max(max(case.kv) for case in cases) == 131072
        assert phase == "chunked-prefill" or max(case.batch for case in cases) == 256


@pytest.mark.parametrize("name", ["Llama-4-Scout", "gemma-3-27b", "gpt-oss-20b", "DeepSeek-V3", "BERT", "ViT"])
@pytest.mark.parametrize(("batch", "context"), [(1, 1), (None, None), (256, 131072)])
def test_every_kind_of_layer_gets_cases_at_any_size(name, batch, context):
    model = read_model(name)
    families = Workload.of(model, batch, context).cases().values()
    assert {family.partition("/")[0] for family in families} == {layer.name for layer in model.layers}


def test_a_context_past_the_model_s_own_is_said():
    assert any("takes only 1,024 tokens" in note for note in Workload.of(read_model("GPT-2"), context=4096).notes())
