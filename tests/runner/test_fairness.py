"""Correct kernels with unusual habits, which must not be accused."""

import pytest

FP16 = "h=2,d=64,dtype=fp16"
OVERFLOWING = f"q=20,kv=70,{FP16},values=offset,logits=-60000"
LIMITED = """
from attn_conformance import Backend, reference_attention

class Short(Backend):
    name, device = "short", "cpu"

    def declines(self, case):
        return None if 0 < max(case.kv) <= 256 else "takes 1 to 256 keys"

    def attend(self, tensors, options):
        assert 0 < tensors[1].shape[1] <= 256
        out, lse = reference_attention(*tensors)
        return out.half(), lse.float()
"""


def test_derived_calls_keep_to_a_backends_limits(judge_cases, tmp_path):
    (tmp_path / "short.py").write_text(LIMITED)
    cases = [f"q=20,kv=9,{FP16},parts=0+9", f"q=5,kv=40,{FP16},reuse=dirty"]
    finished = judge_cases(str(tmp_path / "short.py"), cases)
    assert finished.status == 0
    assert finished.outcomes("merge")[cases[0]] == finished.outcomes("isolation")[cases[1]] == "unsupported"


@pytest.mark.parametrize(
    ("answer", "options", "case", "beside"),
    [
        ("out, lse.bfloat16()", "", "q=1,kv=40,h=2,d=32,dtype=fp32", []),
        # Such logits leave the gradients unjudged, and a run with no verdict on a clause is not green.
        ("out, (lse / math.log(2)).half()", "lse_base='2'", OVERFLOWING, [f"q=3,kv=7,{FP16}"]),
        ("torch.zeros_like(out), lse.detach()", "", f"q=5,kv=40,{FP16},mask=everything", []),
    ],
    ids=["narrow LSE", "base-2 LSE that overflows", "fresh zeros"],
)
def test_a_right_answer_in_an_unusual_form_passes(write_kernel, judge_cases, answer, options, case, beside):
    kernel = write_kernel(f"out, lse = right(q, k, v, mask=mask)\nreturn {answer}", "mask", f"backward=True, {options}")
    finished = judge_cases(kernel, [case, *beside])
    assert finished.status == 0 and finished.outcomes("completes")[case] == "pass"
    assert finished.outcomes("lse").get(case, "pass") == "pass"


def test_a_paged_kernel_without_query_offsets_only_decodes(write_kernel, judge_cases):
    body = """
    ks, vs = (x[block_table[0]].flatten(0, 1)[None, : kv_lens[0]] for x in (k, v))
    return right(q[None], ks, vs)[0][0]
    """
    finished = judge_cases(
        write_kernel(body, "block_table, kv_lens", "layout='paged'"), [f"q={n},kv=20,{FP16}" for n in (1, 24)]
    )
    assert list(finished.outcomes("output").values()) == ["pass", "unsupported"]


def test_a_lost_dk_is_not_called_a_dropped_lse_gradient(write_kernel, judge_cases):
    finished = judge_cases(
        write_kernel("return right(q, k.detach(), v)", "scale", "backward=True"), [f"q=8,kv=3,{FP16}"]
    )
    assert ("lse-grad", "unexplained") in finished.failures()


def test_an_lse_that_is_wrong_only_with_equal_logits_is_not_blamed_on_the_mask(write_kernel, judge_cases):
    kernel = write_kernel("out, lse = right(q, k, v)\nreturn out, lse if q.any() else lse * 0", "scale")
    finished = judge_cases(kernel, [f"q=3,kv=7,{FP16}"], "--clause=lse", "--clause=mask")
    assert finished.failures() == {("lse", "unexplained")}
    (script,) = (verdict.script for verdict in finished.run.verdicts if verdict.script)
    with pytest.raises(AssertionError, match=r"expected 1\.94"):
        exec(script, {})


def test_a_latent_kernel_may_read_v_from_k(write_kernel, judge_cases):
    kernel = write_kernel("return right(q, k, k[..., : v.shape[3]], scale=scale, causal=causal)", options="latent=True")
    case = "q=3,kv=20,h=4/1,d=48,dtype=bf16,dv=32,causal=br,latent=1"
    finished = judge_cases(kernel, [case])
    assert finished.status == 0 and finished.outcomes("mask") == {case: "pass"}
