from attn_conformance import Case
from attn_conformance.cases import corpus

TWO_FAULTS = """
out, lse = right(q, k, v, scale=scale, causal=causal)
return out, lse.masked_fill(lse == -math.inf, -5e4 if k.shape[1] else -math.inf)
"""


def smallest(finished, clause, cause):
    found = (v for v in finished.run.verdicts if v.clause == clause and cause in (v.diagnosis, v.outcome))
    return min((Case.parse(verdict.case) for verdict in found), key=lambda case: case.size)


def test_finds_shrinks_and_saves_each_kind(write_kernel, judge_cases, tmp_path):
    kernel = write_kernel(TWO_FAULTS, "scale, causal, window", "dtypes=['fp32'], head_dims=[16]")
    saved = tmp_path / "saved.txt"
    saved.write_text("# mine\n")
    first = judge_cases(kernel, [], "--examples=60", "--seed=1", f"--save={saved}", command="fuzz")
    assert first.status == 1
    sentinel, window = smallest(first, "empty-lse", "lse-finite"), smallest(first, "mask", "window-ignored")
    assert (sentinel.q, sentinel.kv) == ((2,), (1,))
    assert sum(window.q) + sum(window.kv) <= 5
    assert saved.read_text().startswith("# mine\n") and {sentinel, window} <= set(corpus.read_cases(saved))
    assert judge_cases(kernel, [], f"--cases={saved}").failures() >= {
        ("empty-lse", "lse-finite"),
        ("mask", "window-ignored"),
    }


def test_a_seed_gives_the_same_search_and_the_same_findings(write_kernel, judge_cases, tmp_path):
    body = "assert k.shape[1] <= 20\nreturn right(q, k, v, scale=scale)"
    kernel = write_kernel(body, "scale", "dtypes=['fp32'], head_dims=[16], gqa=False")

    def search():
        finished = judge_cases(kernel, [], "--examples=15", "--seed=1", command="fuzz")
        assert finished.status == 1
        return [*finished.outcomes("completes").items()], (tmp_path / "out" / "findings.txt").read_text()

    assert search() == search()


def test_shrinks_a_crash(write_kernel, judge_cases):
    body = "if k.shape[1] > 20: os._exit(1)\nreturn right(q, k, v, scale=scale)"
    finished = judge_cases(
        write_kernel(body, "scale", "dtypes=['fp32'], head_dims=[16]"), [], "--examples=15", command="fuzz"
    )
    crash = smallest(finished, "completes", "crash")
    assert (crash.q, crash.kv) == ((1,), (21,))


def test_a_right_kernel_is_green(write_kernel, judge_cases):
    kernel = write_kernel("return right(q, k, v, scale=scale, causal=causal)")
    finished = judge_cases(kernel, [], "--seconds=1", command="fuzz")
    assert finished.status == 0 and "pass" in finished.outcomes("output").values()


def test_finds_a_fault_that_needs_long_keys_and_shrinks_it(write_kernel, judge_cases):
    body = "assert k.shape[1] <= 4096\nreturn right(q, k, v, scale=scale)"
    kernel = write_kernel(body, "scale", "dtypes=['fp32'], head_dims=[16], gqa=False")
    finished = judge_cases(kernel, [], "--examples=60", command="fuzz")
    case = smallest(finished, "completes", "raised")
    assert (case.q, case.heads) == ((1,), 1) and 4096 < case.kv[0] < 4600
