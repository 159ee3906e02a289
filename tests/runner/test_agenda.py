"""Runs in which the cases are fitted to each kernel."""

import pytest

from attn_conformance import Case, kernel
from attn_conformance.cases.user_input import InputError
from attn_conformance.reports import results

NARROW = "dtypes='fp32', head_dims=16, length_multiple=16, self_attention=True, always_causal=True"
RIGHT = "return right(q, k, v, causal=True)"
FIRST_SEQUENCE_ONLY = "out, lse = right(q, k, v, causal=True)\nout[1:] = 0\nreturn out, lse"
RAISES = """\
if q.dtype != torch.float32 or {q.shape[3], v.shape[3]} != {16} or q.shape[1] != k.shape[1] or q.shape[1] % 16:
    raise Unsupported("no")
"""
ORDINARY = ("--profile=smoke", "--family=ordinary")


def judged(finished, name="mine"):
    return {v.case for v in finished.run.verdicts if v.backend == name and v.outcome != "unsupported"}


@pytest.mark.parametrize(
    ("prologue", "options"),
    [
        ("", NARROW),
        ("", "declines=lambda c: (c.dtype != 'fp32' or c.d != 16 or c.q != c.kv or c.q[0] % 16 > 0) and 'no'"),
        (RAISES, ""),
    ],
    ids=["declared", "declines", "raises"],
)
def test_a_narrow_kernel_is_caught_on_fitted_cases(write_kernel, judge_cases, prologue, options):
    options = options if options == NARROW else f"always_causal=True, {options}"
    finished = judge_cases(write_kernel(prologue + FIRST_SEQUENCE_ONLY, "scale", options), [], *ORDINARY)
    failures = [verdict for verdict in finished.run.verdicts if (verdict.clause, verdict.outcome) == ("output", "fail")]
    assert finished.status == 1 and {verdict.family for verdict in failures} == {"ordinary"}
    assert all(Case.parse(verdict.case).batch > 1 for verdict in failures) and any(v.script for v in failures)
    (backend,) = finished.run.header.backends
    assert [(aims.family, aims.asked == aims.total) for aims in backend.aims] == [("ordinary", True)]
    assert backend.declares[:2] == ("causal", "scale") and "batch" in backend.declares
    assert "dtype=fp32" in backend.declares and "dtype=bf16" not in backend.declares


def test_a_declined_case_keeps_one_verdict_and_a_lost_aim_its_reason(write_kernel, judge_cases):
    finished = judge_cases(write_kernel(RIGHT, "scale", NARROW), [], "--profile=smoke", "--family=windows")
    assert len(finished.run.verdicts) == finished.run.header.cases
    assert {(v.clause, v.outcome) for v in finished.run.verdicts} == {("completes", "unsupported")}
    ((aims,),) = (backend.aims for backend in finished.run.header.backends)
    assert (aims.asked, aims.why_lost) == (0, "takes no window")


@pytest.mark.parametrize("death", ["os.abort()", "time.sleep(60)"])
def test_a_kernel_that_dies_on_a_probe_is_still_fitted(write_kernel, judge_cases, death):
    body = f"if q.shape[1] == 128 and not (HERE / 'died').exists():\n    (HERE / 'died').touch()\n    {death}\n{RIGHT}"
    finished = judge_cases(write_kernel(body, "scale", NARROW), [], *ORDINARY, "--timeout=3", "--clause=output")
    assert finished.status == 0 and len(judged(finished)) >= 4


def test_shards_hold_each_fitted_case_once_and_a_cut_run_resumes(write_kernel, judge_cases, tmp_path):
    file = write_kernel(RIGHT, "scale", NARROW)
    chosen = (*ORDINARY, "--family=extreme-logits", "--clause=output")
    first, second = (judged(judge_cases(file, [], *chosen, f"--shard={number}/2")) for number in (1, 2))
    whole = judge_cases(file, [], *chosen)
    assert first and second and first.isdisjoint(second) and first | second == judged(whole)

    path = tmp_path / "out" / results.FILE_NAME
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[: len(lines) // 2]))
    assert judge_cases(file, [], *chosen, "--resume").run.verdicts == whole.run.verdicts


def test_a_model_is_fitted_in_its_lengths_alone(write_kernel, judge_cases):
    options = "length_multiple=16, self_attention=True, always_causal=True"
    chosen = ("--model=Qwen2.5-7B", "--tp=4", "--context=40", "--batch=2", "--family=prefill", "--clause=output")
    cases = [*map(Case.parse, judged(judge_cases(write_kernel(RIGHT, "scale", options), [], *chosen)))]
    assert cases and {(case.heads, case.kv_heads, case.d, case.kv[0] % 16) for case in cases} == {(7, 1, 128, 0)}


def test_the_fuzzer_draws_from_a_domain_that_it_learnt(write_kernel, judge_cases):
    file = write_kernel(RAISES + FIRST_SEQUENCE_ONLY, "scale", "always_causal=True")
    finished = judge_cases(file, [], "--examples=12", command="fuzz")
    assert finished.status == 1 and len(judged(finished)) >= 12


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtypes": ()}, "dtypes is empty"),
        ({"heads": ()}, "heads is empty"),
        ({"heads": (32, 8)}, r"heads takes pairs .*; 32 is no pair"),
        ({"heads": ((8, 3),)}, "3 KV heads do not divide 8"),
        ({"heads": ((8, 2),), "gqa": False}, "heads has the grouped pair .* gqa=False"),
        ({"length_multiple": 128, "max_length": 100}, "max_length=100 is less than length_multiple=128"),
        ({"length_multiple": 0}, "length_multiple takes a whole number"),
        ({"max_length": 1.5}, "max_length takes a positive whole number"),
        ({"self_attention": "yes"}, "self_attention takes True or False"),
        ({"layout": "paged", "length_multiple": 64}, 'length_multiple=64 rules out .*layout="paged"'),
        ({"layout": "paged", "self_attention": True}, 'self_attention=True .*layout="paged"'),
        ({"layout": "paged", "freed_pages": True}, "freed_pages needs .* window"),
    ],
)
def test_an_empty_or_contradictory_domain_names_its_options(options, words):
    paged = "layout" in options
    with pytest.raises(InputError, match=words):
        kernel((lambda q, k, v, block_table, kv_lens: q) if paged else (lambda q, k, v: q), name="mine", **options)
