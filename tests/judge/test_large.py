"""Problems that are judged in sections, or on a sample of their queries."""

from pathlib import Path

import pytest
import torch
from planted.declare import Design, declare
from planted.fault import options, put
from planted.harness import answer
from planted.styles import STYLES

from attn_conformance import Case
from attn_conformance.backends.base import Unsupported
from attn_conformance.backends.caller import Caller
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import tensors
from attn_conformance.cases.sampling import sample_rows, sampled
from attn_conformance.clauses.completes import MERGE_OP_STEP
from attn_conformance.judge import judge
from attn_conformance.measure import expected, sections
from attn_conformance.runner import resources

RAGGED = Design(layout="varlen")
MIXED = "q=20+1+20+70,kv=33+90+33+70,h=6/3,d=32,dtype=fp16,causal=br,alibi=1,sinks=1,mask=heads"
LONG = "q=700+3,kv=800+40,h=4/2,d=16,dtype=fp32,causal=br"


def findings(kernel, text, sample=None):
    case = Case.parse(text)
    problem = sampled(tensors.build(case), sample)
    return judge(problem, answer(kernel, case, problem))


def outcomes(found):
    return {
        clause: (each.outcome, each.diagnosis and each.diagnosis.id, each.element) for clause, each in found.items()
    }


@pytest.mark.parametrize(
    "hooks",
    [
        {},
        options(sinks=None),
        {"kv_head": lambda x, s: torch.arange(s.heads) % s.kv_heads},
        {"dk": lambda x, s: put(x, (-1, -1), 9) if s.index == 2 else x},
    ],
    ids=["right", "sinks ignored", "heads interleaved", "one key of one sequence"],
)
def test_sections_find_what_the_whole_does(hooks, monkeypatch):
    kernel = declare("k", RAGGED, hooks)
    whole = outcomes(findings(kernel, MIXED))
    monkeypatch.setattr(sections, "_ELEMENTS", 4000)
    assert len([*sections.sections(tensors.build(Case.parse(MIXED)))]) > 6
    cut = outcomes(findings(kernel, MIXED))
    assert {clause: found[:2] for clause, found in cut.items()} == {
        clause: found[:2] for clause, found in whole.items()
    }
    assert "dk" not in hooks or cut["grad"] == whole["grad"]


def test_a_sample_has_the_ends_and_the_tile_edges():
    rows = sample_rows(100_000, 256, of_heads=range(3, 4), kv_heads=8)
    assert {0, 1, 63, 64, 127, 128, 511, 512, 99_967, 99_968, 99_998, 99_999} <= set(rows) and len(rows) < 1100


def test_the_heads_of_a_sample_share_out_every_tile():
    of_heads = [sample_rows(2048, 48, of_heads=range(head, head + 1), kv_heads=4) for head in range(4)]
    assert sorted(set().union(*of_heads)) == sample_rows(2048, 48)
    assert {row // 16 for row in sample_rows(2048, 48)} == set(range(128))


@pytest.mark.parametrize("first", [336, 608])
@pytest.mark.parametrize(("stage", "clause"), [("out", "output"), ("dq", "grad"), ("dout", "grad")])
def test_no_tile_of_queries_goes_unseen(stage, clause, first):
    tile = slice(first, first + 16)
    kernel = declare("k", RAGGED, {stage: lambda x, s: put(x, tile, x[tile] / 2)}, lambda s: s.index == 0)
    assert findings(kernel, LONG, 48)[clause].outcome == "fail"


@pytest.mark.parametrize("style", ["exp2", "paged", "tf32"])
def test_a_right_kernel_passes_on_a_sample_and_the_verdict_says_so(style):
    found = findings(STYLES[style], f"{LONG},bias=dense", 48)
    assert {each.outcome for each in found.values()} == {"pass"} and {"grad", "lse-grad", "mask"} <= found.keys()
    assert "judged on a sample of about 48 queries" in found["output"].message


@pytest.mark.parametrize(
    ("stage", "value", "clause"),
    [
        ("out", torch.nan, "output"),
        ("dq", torch.nan, "grad"),
        ("dq", 0.5, "grad"),
        ("dk", 9, "grad"),
        ("dv", 9, "grad"),
    ],
)
def test_what_is_wrong_on_its_face_is_found_outside_the_sample(stage, value, clause):
    assert 333 not in sample_rows(700, 48)
    kernel = declare("k", RAGGED, {stage: lambda x, s: put(x, (333, 1, 2), value)}, lambda s: s.index == 0)
    assert "=333, head=1, dim=2]" in findings(kernel, LONG, 48)[clause].message


def test_one_row_of_zeros_is_found_outside_the_sample():
    kernel = declare("k", RAGGED, {"out": lambda x, s: put(x, (333, 1), 0)}, lambda s: s.index == 0)
    found = findings(kernel, "q=700+3,kv=600+40,h=4/2,d=16,dtype=fp32,causal=br", 48)  # its first rows are empty
    assert "query=333, head=1" in found["output"].message


@pytest.mark.parametrize(
    ("case", "is_sampled"),
    [("q=4096,kv=4096,h=2", False), ("q=16384,kv=16384,h=2", True), ("q=16384,kv=16384,h=2,window=20:0", False)],
)
def test_only_a_slow_reference_is_sampled(case, is_sampled):
    assert bool(sections.sample_size(tensors.outline(Case.parse(f"{case},d=64,dtype=bf16")))) == is_sampled


def test_a_large_case_is_judged_in_the_worker_and_its_script_shows_the_fault(write_kernel, judge_cases):
    body = """
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    return torch.cat([out[:, :, :4096], 1.5 * out[:, :, 4096:]], 2)"""
    case = "q=5800,kv=5800,h=1,d=16,dtype=fp32,causal=tl"
    assert resources.is_large(Case.parse(case), on_gpu=False)
    kernel = write_kernel(body, "causal", "layout='bhsd', align='tl'")
    with Path(kernel).open("a") as file:  # the worker that loads it then samples a case as small as this
        file.write(f"\nsys.modules[{sections.__name__!r}]._SECONDS_OF_SCORES['cpu'] = 2**16\n")
    finished = judge_cases(kernel, [case], "--clause=output")
    (verdict,) = finished.run.verdicts
    assert verdict.outcome == "fail" and "judged on a sample" in verdict.message
    assert "among the sampled queries" in verdict.explanation
    with pytest.raises(AssertionError, match="expected"):
        exec(verdict.script, {})


def test_a_crash_late_in_a_large_case_keeps_its_other_verdicts(write_kernel, judge_cases):
    kernel = write_kernel("if not q.any(): os.abort()\nreturn right(q, k, v)", "scale")
    finished = judge_cases(kernel, ["q=1,kv=70000,h=2,d=64,dtype=fp16"])
    assert [[*finished.outcomes(clause).values()] for clause in ("output", "mask")] == [["pass"], ["crash"]]


def test_interleaved_heads_are_named_with_no_copy_of_k_for_each_query_head(monkeypatch):
    interleaved = declare("k", RAGGED, {"kv_head": lambda x, s: torch.arange(s.heads) % s.kv_heads})
    case = Case.parse("q=2,kv=90,h=6/2,d=16,dtype=fp32")
    problem = tensors.build(case)
    given = answer(interleaved, case, problem)
    widths, widened = [], expected.widened
    monkeypatch.setattr(expected, "widened", lambda x: (widths.append(x.shape[1:3]), widened(x))[1])
    assert judge(problem, given)["output"].diagnosis.id == "gqa-order"
    assert max(heads for tokens, heads in widths if tokens == 90) == 2


def test_the_picture_of_a_large_mask_shows_the_part_that_is_wrong(write_kernel, judge_cases):
    kernel = write_kernel("return right(q, k[:, :4000], v[:, :4000])", "scale")
    (verdict,) = judge_cases(kernel, ["q=2,kv=5000,h=1,d=16,dtype=fp32"], "--clause=mask").run.verdicts
    assert verdict.picture.caption.endswith("queries down, keys 4224-4351 across")
    assert verdict.picture.rows == ("-" * 64,) * 2 and "keys probed, the wrong lie within" in verdict.explanation


def test_the_picture_of_a_tall_mask_starts_near_the_first_wrong_query(write_kernel, judge_cases):
    body = "return right(q, k, v, mask=(torch.arange(q.shape[1])[:, None] < 4100) | (torch.arange(k.shape[1]) > 0))"
    finished = judge_cases(write_kernel(body, "scale"), ["q=4102,kv=3,h=1,d=16,dtype=fp32"], "--clause=mask")
    picture = finished.run.verdicts[0].picture
    assert "queries 4096-4101 down" in picture.caption and picture.rows == (*["###"] * 4, "-##", "-##")


def test_a_container_s_limit_is_the_memory_that_a_cpu_has(tmp_path, monkeypatch):
    case, limit = Case.parse("q=1,kv=131072,h=2,d=128,dtype=bf16"), tmp_path / "memory.max"
    monkeypatch.setattr(resources, "_CONTAINER_LIMIT", limit)
    limit.write_text(f"{2**30}\n")
    assert "the device has 1.0 GiB" in resources.why_too_large(STYLES["exp2"], case)
    limit.write_text("max\n")
    assert resources.why_too_large(STYLES["exp2"], case) is None


def test_a_case_that_does_not_fit_is_declined_with_both_figures(write_kernel, judge_cases):
    cases = ["q=1,kv=8,h=2,d=16,dtype=fp32", "q=1,kv=131072,h=64/8,d=128,dtype=fp32,b=400"]
    finished = judge_cases(write_kernel("return right(q, k, v)", "scale"), cases)
    assert [*finished.outcomes("output").values()] == ["pass", "unsupported"]
    assert (
        "does not fit the device: it needs about" in finished.printed and "GiB, and the device has" in finished.printed
    )


def test_a_merge_op_is_not_given_the_states_of_a_sample():
    case = Case.parse("q=700,kv=80,h=2,d=16,dtype=fp32,parts=30+50")
    merge_op = Kernel(function=lambda outs, lses: (outs[0], lses[0].T), name="merge", layout="states")
    with pytest.raises(Unsupported, match="sample"):
        MERGE_OP_STEP.run(Caller(merge_op, case, sampled(tensors.build(case), 48)))
