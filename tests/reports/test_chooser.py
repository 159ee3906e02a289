"""The chooser's answers on made-up runs, and the page's drawing of them. test_published.py holds them to real runs."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from attn_conformance.gate import expectations
from attn_conformance.reports.choosing.needs import Rank
from attn_conformance.reports.records import LayerInfo, ModelInfo, Reason

from .browsing import open_view, words
from .choosing import answers_of, ask
from .samples import LLAMA, LONG_WINDOW, PLAIN, WINDOW, backend, kernels, run, verdict

ENTRIES = expectations.parse(
    Path("known.toml"),
    """
    [[deviation]]
    backend = "c-dense"
    clause = "output"
    cases = "window,!decode"
    title = "It sees later keys"
    reason = "Later keys are seen."
    sent = true
    """,
)
SLIDING, FULL = "h=4/2,d=64,causal=br,window=7:", "h=4/2,d=64,causal=br"
MODEL = ModelInfo(
    "Tiny", 1, 2, 32, ("bf16",), (LayerInfo("sliding", 1, SLIDING, 2, 32), LayerInfo("full", 1, FULL, 2, 32))
)


def deviations_of(info):
    return [entry for entry in ENTRIES if entry.applies_to(info)]


def model_run(name, declines=()):
    """`declines` holds the families, or the starts of those, that it does not take."""
    verdicts = []
    for layer in MODEL.layers:
        for phase, queries in (("prefill", 32), ("decode", 1)):
            family = f"{layer.name}/{phase}"
            case = f"q={queries},kv=32,dtype=bf16,{layer.terms}"
            check = ("completes", "unsupported") if family.startswith(declines) else ("output",)
            verdicts.append(verdict(case, *check, backend=name, family=family, message="takes no such call"))
    return run(*verdicts, backends=(backend(name),), model=MODEL, profile=None)


def runs():
    decoder = model_run("b-apart", ("sliding/prefill", "full/prefill"))
    return [kernels(), model_run("c-dense"), decoder, model_run("e-model-only", ("sliding",)), model_run("f-right")]


def ranks(answers, *needs, model=""):
    return {own.row.info.name[0]: ask(own, *needs, model=model)[0].name for own in answers.rows if own.is_offered}


def texts(own, *needs, model=""):
    return [line.text for line in ask(own, *needs, model=model)[1]]


def only_row(*verdicts, **fields):
    return answers_of([run(*verdicts, backends=(backend(**fields),))]).rows[0]


def test_needs_count_only_where_one_case_had_them_all():
    answers = answers_of([kernels()])
    assert ranks(answers, "page", "window") == {"a": "FAULTY", "b": "UNTESTED", "c": "DECLINED", "d": "FAULTY"}
    assert ranks(answers, "page") == {"a": "SAFE", "b": "SAFE", "c": "DECLINED", "d": "UNTESTED"}
    assert texts(answers.rows[0], "page", "window")[-1] == "Loses keys."
    assert "Wrong dQ." in texts(answers.rows[0], "backward")


def test_every_case_of_a_paged_kernel_speaks_for_paging():
    for layout, rank in (("paged", Rank.SAFE), ("bshd", Rank.UNTESTED)):
        assert ask(only_row(verdict(WINDOW, "output"), layout=layout), "page", "window")[0] == rank


def test_decode_and_prefill_are_asked_one_at_a_time():
    assert ask(only_row(verdict(PLAIN, "output"), verdict(LLAMA, "output")), "decode", "prefill")[0] == Rank.SAFE
    assert ask(only_row(verdict(PLAIN, "output")), "decode", "prefill")[0] == Rank.UNTESTED


def test_a_crash_says_nothing_of_a_result_that_the_kernel_does_not_have():
    no_lse = verdict(PLAIN, "lse", "unsupported", message="returns no LSE", reason=Reason.NO_LSE)
    own = only_row(verdict(PLAIN, "output"), no_lse, verdict(WINDOW, "completes", "crash"))
    assert ask(own, "lse")[0] == Rank.DECLINED and "With the LSE: declined (returns no LSE)." in texts(own, "lse")


def test_a_case_is_right_only_if_every_check_held():
    own = only_row(verdict(PLAIN, "output"), verdict(WINDOW, "output"), verdict(WINDOW, "isolation", "fail"))
    assert texts(own) == ["In all, every check held on 1 of 2 cases."]


@pytest.mark.parametrize(
    ("case", "message", "rank"),
    [
        (f"{LLAMA},fp8=kv", "takes no fp8 KV", Rank.UNTESTED),
        (f"{LLAMA},fp8=kv", "takes no grouped KV heads", Rank.DECLINED),
        (PLAIN.replace("h=2", "h=4/2"), "RuntimeError: heads differ", Rank.DECLINED),
    ],
)
def test_a_reason_is_given_only_if_it_is_about_the_need(case, message, rank):
    own = only_row(verdict(PLAIN, "output"), verdict(case, "completes", "unsupported", message=message))
    assert ask(own, "gqa")[0] == rank and (message in texts(own, "gqa")[0]) == (rank == Rank.DECLINED)


def test_a_group_that_a_kernel_refuses_rules_it_out_for_a_model_that_it_never_ran():
    refused = verdict(LLAMA, "completes", "refused", message="RuntimeError: no group_size 2 (at f.py:1)")
    corpus = run(verdict(LLAMA.replace("4/2", "8/2"), "output"), refused)
    own = answers_of([corpus, model_run("f-right")]).rows[0]
    assert ask(own, "gqa")[0] == Rank.CAVEAT
    assert ask(own, model="Tiny")[0] == Rank.DECLINED
    assert "Full layers, with groups of 2 heads: declined (RuntimeError: no group_size 2)." in texts(own, model="Tiny")


def test_bits_that_vary_rule_a_kernel_out_for_a_reader_who_needs_them():
    own = only_row(
        verdict(PLAIN, "output"), verdict(PLAIN, "deterministic"), verdict(PLAIN, "batch-invariant", "varies")
    )
    assert [ask(own, *needs)[0] for needs in ((), ["deterministic"], ["batch-invariant"])] == [0, 0, Rank.DECLINED]


def test_a_model_is_offered_only_with_a_run_and_answered_from_it():
    assert answers_of([kernels()]).models == {}
    answers = answers_of(runs(), deviations_of)
    assert list(answers.models) == ["Tiny"]
    whole = {"a": "UNTESTED", "b": "PARTLY", "c": "FAULTY", "d": "UNTESTED", "e": "PARTLY", "f": "SAFE"}
    assert ranks(answers, model="Tiny") == whole
    assert ranks(answers, "decode", model="Tiny") == whole | {"b": "SAFE", "c": "SAFE"}
    assert ranks(answers, "decode", "prefill", model="Tiny") == whole | {"b": "DECLINED"}


def test_a_known_fault_is_shown_though_the_run_missed_it():
    own = next(each for each in answers_of(runs(), deviations_of).rows if each.row.info.name == "c-dense")
    for needs, model in ((["window"], ""), ([], "Tiny")):
        line = ask(own, *needs, model=model)[1][-1]
        assert line.text == "It sees later keys" and "No run here met it." in line.fault.detail
    assert "It sees later keys" not in texts(own) + texts(own, "window", "decode")


def ranks_under(entry, *verdicts, questions):
    entries = expectations.parse(Path("known.toml"), f'[[deviation]]\nbackend = "*"\nreason = "Wrong."\n{entry}')
    labelled = [replace(each, known=entries[0].known) if each.outcome != "pass" else each for each in verdicts]
    (own,) = answers_of([run(*labelled)], lambda info: entries).rows
    return [ask(own, *needs.split())[0].name for needs in questions]


def test_a_fault_that_no_model_meets_counts_for_a_reader_who_asks_for_its_option():
    entry = 'clause = "grad"\ncases = "window"\nsent = false'
    windows = [WINDOW, LONG_WINDOW, f"{WINDOW},seed=1"]
    for wrong, rank in ((2, "FAULTY"), (1, "SAFE")):
        verdicts = [verdict(case, "grad", "fail" if n < wrong else "pass") for n, case in enumerate(windows)]
        verdicts += [verdict(case, "output") for case in windows]
        assert ranks_under(entry, *verdicts, questions=["window backward", "window"]) == [rank, "SAFE"]


def test_a_fault_of_one_function_or_of_backward_is_outside_other_needs():
    passes = [verdict(f"{PLAIN},score_mod=relative", "output"), verdict(PLAIN, "output"), verdict(PLAIN, "grad")]
    of_a_function = 'clause = "completes"\ncases = "score_mod=relative"'
    assert ranks_under(of_a_function, *passes, questions=["", "score_mod"]) == ["SAFE", "FAULTY"]
    of_backward = 'clause = ["grad", "bounds", "completes"]'
    assert ranks_under(of_backward, *passes, questions=["", "backward"]) == ["SAFE", "FAULTY"]


def test_the_error_of_a_quantised_kernel_is_shown_wherever_it_is_chosen(visit):
    errors = {PLAIN: 0.011, WINDOW: 0.02, LLAMA: 0.054}
    verdicts = [verdict(case, "output", measured=error) for case, error in errors.items()]
    page = visit([run(*verdicts, verdict(LONG_WINDOW, "output", "fail", measured=0.9))], view="view=choose")
    assert "RMS error where the output passes: median 2.0%, worst 5.4%." in words(page.locator(".choice"))
    page.locator(".choice .name").click()
    page.locator("#backend dd", has_text="median 2.0%, worst 5.4%").wait_for()


def test_the_error_of_a_quantised_cache_says_what_it_leaves_out():
    own = only_row(verdict(f"{LLAMA},kv_format=q4_0", "output", measured=0.005))
    assert own.row.measured_error == "median 0.5%, worst 0.5%, without what the stored format loses"


def test_a_partial_run_vouches_for_nothing():
    (own,) = answers_of([replace(run(verdict(PLAIN, "output")), closing=None)]).rows
    assert ask(own)[0] == Rank.UNTESTED


@pytest.mark.parametrize("narrowing", [{"filters": {"family": ["full/decode"]}}, {"shard": (1, 4)}])
def test_a_narrowed_run_vouches_for_no_whole_model(narrowing):
    whole = model_run("f-right")
    one_layer = [each for each in whole.verdicts if each.family.startswith("full")]
    (own,) = answers_of([replace(whole, header=replace(whole.header, **narrowing), verdicts=one_layer)]).rows
    assert ask(own, model="Tiny")[0] == Rank.PARTLY


def test_a_models_run_of_another_version_is_told_apart(visit):
    older = run(verdict(PLAIN, "output", "fail", "nan"))
    newer = run(*older.verdicts, backends=(backend(version="2"),), model=MODEL)
    page = visit([older, newer], view="view=findings")
    assert words(page.locator("#findings .backend")) == "alpha-flash 1.9, 2 H200 Tiny"
    page.goto(page.url.replace("view=findings", "view=backend&backend=alpha-flash@1.9@H200"))
    page.get_by_role("link", name="Tiny on 2").wait_for()


def test_the_page_shows_what_python_answers_with_the_safe_rows_first(visit):
    answers = answers_of(runs(), deviations_of)
    page = visit(runs(), view="view=choose", deviations_of=deviations_of)
    drawn = """(hash) => new Promise((done) => {
        addEventListener("hashchange", () => done([...document.querySelectorAll(".choice")].map((row) => [
            Number(row.parentNode.dataset.rank), row.dataset.row,
            [...row.querySelectorAll(".answer, .applying .title")].map((line) => line.textContent)])), {once: true});
        location.hash = hash})"""
    rng = random.Random(0)
    calls = ["prefill", "decode", "lse", "backward", "deterministic"]
    for number in range(60):
        model = "Tiny" if number % 3 == 0 else ""
        needs = rng.sample(calls if model else [*calls, "page", "window", "gqa", "alibi", "d=16"], rng.randint(0, 3))
        expected = []
        for own in (each for each in answers.rows if each.is_offered):
            rank, lines = ask(own, *needs, model=model)
            lines = [line for line in lines if line.rank == rank or rank != Rank.DECLINED]
            expected.append(
                [rank, own.row.key, [line.text for line in lines if not (line.fault and line.fault.is_unusual)]]
            )
        address = f"view=choose&n={number}&needs={','.join([*needs, f'model={model}'] if model else needs)}"
        assert page.evaluate(drawn, address) == sorted(expected, key=lambda choice: choice[0]), address


def test_the_chooser_keeps_its_needs_and_names_those_that_it_cannot_take(visit):
    page = visit(runs(), view="view=choose")
    page.get_by_label("paged KV").check()
    open_view(page, "Matrix")
    open_view(page, "Choose a kernel")
    assert page.get_by_label("paged KV").is_checked()
    page.get_by_label("Model", exact=True).select_option("Tiny")
    assert page.url.endswith("needs=model%3DTiny") and not page.get_by_label("paged KV").is_visible()
    assert "f-right" in words(page.locator('[data-rank="0"]'))
    page.goto(page.url.replace("Tiny", "Llama-3.1-8B,d=7"))
    page.get_by_text("Left out, since no run here has it: model=Llama-3.1-8B, d=7").wait_for()


@pytest.mark.parametrize(("dv", "rank"), [(192, Rank.DECLINED), (128, Rank.UNTESTED)])
def test_a_head_dim_rules_out_a_model_only_beside_the_models_head_dim_of_v(dv, rank):
    wide = verdict(PLAIN.replace("d=16", "d=192"), "completes", "unsupported", message="no V of head dim 192")
    model = ModelInfo("Wide", 1, 2, 32, ("fp32",), (LayerInfo("full", 1, f"h=2,d=192,dv={dv}", 2, 32),))
    elsewhere = run(backends=(backend("other"),), model=model)
    own = answers_of([run(verdict(PLAIN, "output"), wide), elsewhere]).rows[0]
    assert ask(own, model="Wide")[0] == rank


def test_a_limit_on_whole_prompts_is_not_said_of_prompts_in_chunks():
    def on(lengths, phase, *check):
        return verdict(f"{lengths},dtype=bf16,{FULL}", *check, family=f"full/{phase}", message="too long")

    verdicts = [on("q=8,kv=8", "prefill", "output"), on("q=32,kv=32", "prefill", "completes", "unsupported")]
    (own,) = answers_of([run(*verdicts, on("q=4,kv=32", "chunked-prefill", "output"), model=MODEL)]).rows
    said = "on 2 of 2 cases. A prompt in one piece is not judged past 8 keys (too long)."
    assert any(text.endswith(said) for text in texts(own, "prefill", model="Tiny"))


def test_a_models_answer_names_the_device_of_that_models_run(visit):
    corpus = run(verdict(PLAIN, "output", backend="f-right"), backends=(backend("f-right", device="H100"),))
    page = visit([corpus, model_run("f-right")], view="view=choose")
    assert "1.9 · H100" in words(page.locator(".choice"))
    page.get_by_label("Model", exact=True).select_option("Tiny")
    assert "1.9 · H200" in words(page.locator(".choice"))
