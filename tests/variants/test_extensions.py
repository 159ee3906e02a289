"""`@kernel(extensions=[...])`: a kernel with options of its own."""

import contextlib
import io
import re
from pathlib import Path

import hypothesis
import pytest
import torch
from planted.declare import Design, declare
from planted.harness import answer, failures, run

from attn_conformance import Case, Extension, check_kernel, kernel, reference_attention, repro
from attn_conformance.backends import discovery
from attn_conformance.backends.function import Kernel
from attn_conformance.backends.limits import why_not
from attn_conformance.cases import corpus, features, strategies
from attn_conformance.cases.tailoring import Wanted
from attn_conformance.cli import main
from attn_conformance.judge import judge
from attn_conformance.reports import results
from attn_conformance.reports.clauses import SPOT_CHECKS
from attn_conformance.runner.fitting import fit_backend
from attn_conformance.runner.problems import problem_for

FILE = """\
import math, random, torch
from attn_conformance import Extension, kernel, reference_attention

def prefix(case, rng):
    if not case.causal or not min(case.kv):
        return None
    ends = torch.tensor([rng.randint(keys // 4, keys * 3 // 4) for keys in case.kv])
    return Extension(arguments={{"ends": ends}}, also_visible=lambda b, h, i, j: j < ends[b])

def stripes(case, rng):
    step = rng.randint(2, 4)
    return Extension(
        arguments={{"step": step}},
        mask_mod=lambda b, h, i, j: (i % 5 > 0) & (j % step == 1),
        score_mod=lambda s, b, h, i, j: s - (j % 7) * step / 2,
    )
{more}
@kernel(name="mine", device="cpu", dtypes="fp32", backward=True, extensions=[{extensions}], {options})
def attend(q, k, v, *, scale, causal, {parameters}):
    i = torch.arange(q.shape[1])[:, None]
    j = torch.arange(k.shape[1])
    band = j <= i + k.shape[1] - q.shape[1] if causal else (i + j >= 0)
    mask, bias = band, None
    if ends is not None:
        mask = band | (j < ends[:, None, None, None])
    if step is not None:
        mask = mask & (i % 5 > 0) & (j % step == 1)
        bias = (j % 7) * step / -2
    {slip}
    out, lse = reference_attention(q, k, v, scale=scale, mask=mask, bias=bias)
    {after}
    return out.to(q.dtype), lse.float()
"""
CAUSAL = "q=40,kv=40,b=3,h=2,d=16,dtype=fp32,causal=br"
PREFIX = f"{CAUSAL},extension=prefix"
STRIPES = f"{CAUSAL},extension=stripes"


@pytest.fixture
def write(tmp_path):
    def write(**pieces):
        usual = {"more": "", "extensions": "prefix, stripes", "options": "", "slip": "", "after": ""}
        usual["parameters"] = "ends=None, step=None"
        path = tmp_path / "mine.py"
        path.write_text(FILE.format(**usual | pieces))
        return str(path)

    return write


def loaded(path):
    return discovery.load(path)[0]


def fitted(backend, profile, few_variants=False):
    tiers = [[Wanted(*each) for each in tier.items()] for tier in corpus.tiers_holding(corpus.select(profile))]
    fit = fit_backend(backend, tiers, may_call=True, fatal=(), announce=lambda case: None, few_variants=few_variants)
    return fit, {each.case for each in fit.tailored.fitted if each.case.extension}


def test_a_sound_kernel_gets_the_whole_contract_under_each_extension(write):
    backend = loaded(write())
    for case in (PREFIX, STRIPES, f"{STRIPES},reuse=dirty,poison=nan"):
        verdicts = run(backend, case, SPOT_CHECKS)
        assert not failures(verdicts)
        assert {"output", "lse", "mask", "grad", "isolation"} <= {c for c, v in verdicts.items() if v.outcome == "pass"}
    assert verdicts["empty-output"].outcome == verdicts["empty-grad"].outcome == "pass"


BACKWARD_ONLY = (
    "plain = reference_attention(q, k, v, scale=scale, mask=band)[0]; out = out.detach() + (plain - plain.detach())"
)
SLIPS = {
    "ignored": (PREFIX, {"slip": "mask = band"}, "mask", "extension-ignored"),
    "score-ignored": (STRIPES, {"slip": "bias = None"}, "output", "extension-ignored"),
    "ignored-in-backward": (PREFIX, {"after": BACKWARD_ONLY}, "grad", "extension-ignored"),
    "first-sequence": (PREFIX, {"slip": "mask = mask[:1]"}, "mask", "extension-misindexed"),
    "one-more-key": (PREFIX, {"slip": "mask = band | (j <= ends[:, None, None, None])"}, "mask", "unexplained"),
    "one-key-lost": (STRIPES, {"slip": "mask = mask & (j != 13)"}, "mask", "unexplained"),
    "swapped": (STRIPES, {"slip": "mask = band & (j % 5 > 0) & (i % step == 1)"}, "mask", "extension-misindexed"),
    "nan-rows": (STRIPES, {"after": "out = out / mask.any(1)[:, None, None]"}, "empty-output", "nan"),
    "argument-changed": (PREFIX, {"after": "ends += 1"}, "isolation", "input-modified"),
}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_caught_and_named_and_its_script_shows_it(name, write):
    text, pieces, clause, diagnosis = SLIPS[name]
    case, source = Case.parse(text), write(**pieces)
    backend = loaded(source)
    problem = problem_for(backend, case)
    finding = judge(problem, answer(backend, case, problem))[clause]
    assert (finding.outcome, finding.diagnosis.id) == ("fail", diagnosis)
    if name == "one-key-lost":
        assert "13-13" in finding.where
    if name == "ignored-in-backward":
        assert "in the backward pass only: the extension prefix is ignored" in finding.diagnosis.sentence
    script = compile(repro.script(backend, source, case, finding.lead), "repro.py", "exec")
    with contextlib.redirect_stdout(io.StringIO()):
        with pytest.raises(AssertionError):
            exec(script, {})
        write(more="# mended" + " " * 200)
        exec(script, {})


def test_a_tensor_inside_an_argument_must_come_back_unchanged(write):
    more = "def pair(case, rng): return Extension({'pair': (torch.ones(2), torch.ones(3))})"
    source = write(more=more, extensions="pair", parameters="pair, ends=None, step=None", after="pair[1].add_(1)")
    backend = loaded(source)
    case = Case.parse(f"{CAUSAL},extension=pair")
    problem = problem_for(backend, case)
    finding = judge(problem, answer(backend, case, problem))["isolation"]
    assert finding.message == "the call changed its input pair[1]"
    with contextlib.redirect_stdout(io.StringIO()), pytest.raises(AssertionError, match="changed its inputs"):
        exec(repro.script(backend, source, case, finding.lead), {})


@pytest.mark.parametrize("score_mod", [lambda s, *at: (s * s).log(), lambda s, *at: s + s / s.abs()])
def test_the_probes_accuse_no_kernel_where_a_score_mod_has_no_value_at_0(score_mod):
    def own(case, rng):
        return Extension(score_mod=score_mod)

    @kernel(device="cpu", layout="bhsd", extensions=[own])
    def attend(q, k, v, *, scale):
        return score_mod(scale * q @ k.mT).softmax(3) @ v

    verdicts = run(discovery.function.declared.pop(), "q=9,kv=30,h=2,d=16,dtype=fp32,extension=own")
    assert (verdicts["output"].outcome, verdicts["mask"].outcome) == ("pass", "unjudged")


@pytest.mark.parametrize(
    ("score_mod", "logits"), [(lambda s, *at: s * s, 100000), (lambda s, *at: torch.where(s > 0, s, -torch.inf), -100)]
)
def test_a_score_mod_that_wipes_out_a_cases_logits_accuses_no_kernel(score_mod, logits):
    def own(case, rng):
        return Extension({"score_mod": score_mod}, score_mod=score_mod)

    tiled = declare("tiled", Design(keywords="scale causal score_mod")).function
    backend = Kernel(function=tiled, device="cpu", backward=True, extensions=[own])
    case = f"q=70,kv=70,h=2,d=32,dtype=fp32,causal=br,values=offset,logits={logits},extension=own"
    assert not failures(run(backend, case))


def test_every_diagnosis_of_an_extension_is_planted():
    assert set(features.BY_KEY["extension"].diagnoses) <= {diagnosis for *_, diagnosis in SLIPS.values()}


def test_a_run_draws_the_keys_that_differ(write, judge_cases):
    source = write(slip="mask = mask & (j != 13) if step else mask")
    done = judge_cases(source, [PREFIX, STRIPES, f"{CAUSAL},extension=other"])
    assert done.status == 1
    assert {v.case for v in done.run.verdicts if v.outcome == "fail"} == {Case.parse(STRIPES).id}
    (picture,) = (v.picture for v in done.run.verdicts if v.clause == "mask" and v.outcome == "fail")
    assert {row.find("-") for row in picture.rows} == {-1, 13} and "+" not in "".join(picture.rows)
    assert any("has no extension other, only prefix, stripes" in v.message for v in done.run.verdicts)


def test_each_extension_meets_each_keyword_and_smoke_is_part_of_standard():
    def shifted(case, rng):
        return Extension(arguments={"by": 1})

    def attend(q, k, v, *, causal, window, sinks, cu_seqlens_q, kv_lens, block_table, by=0):
        return q

    kernel(attend, layout="paged", extensions=[shifted], dtypes="fp16", head_dims=64)
    backend = discovery.function.declared.pop()
    fit, standard = fitted(backend, "standard")
    assert fitted(backend, "smoke")[1] < standard and 100 < len(standard) < 600
    assert "extension=shifted" in fit.declares
    for word in ("causal", "noncausal", "window", "sinks", "page", "ragged", "gqa", "views"):
        assert any(word in case.features for case in standard), word
    assert any(case.poison for case in standard) and any(0 in case.kv for case in standard)

    compiled = backend.with_options(compiles=True, variant=lambda case: (case.window, case.sinks, case.causal))
    _, gate = fitted(compiled, "standard", few_variants=True)
    assert len({compiled.variant(case) for case in gate}) == 3 and len(gate) > 40


def test_a_kernel_that_cannot_do_without_an_extension_gets_no_other_case(write):
    backend = loaded(write(extensions="stripes", parameters="step, ends=None"))
    fit, cases = fitted(backend, "smoke")
    assert len(cases) > 30 and all(each.case.extension for each in fit.tailored.fitted)
    assert len(fit.tailored.replaced | fit.tailored.declined.keys()) == len(corpus.select("smoke"))
    assert why_not(backend, Case.parse(CAUSAL)) == "runs only with an extension"


FAULTY = {
    "1 / 0": "it raised ZeroDivisionError",
    "{'step': 2}": "must return an Extension",
    "Extension(arguments={'step': random.getrandbits(64)})": "gives something else each time",
    "__import__('sys').exit(0)": "it raised SystemExit",
    "Extension(arguments={'step': __import__('numpy').int64(random.getrandbits(60))})": "gives something else each",
    "Extension(arguments={'ends': torch.rand(case.batch)})": "gives something else each time",
    "Extension(mask_mod=lambda b, h, i, j, x=torch.rand(2**20): x[j] > 0.5)": "gives something else each time",
    "Extension(arguments={'stride': 2})": "the argument 'stride', which is no keyword of mine",
    "Extension(mask_mod=lambda b, h, i, j: torch.ones(3, 3) > j)": r"one value for a query and a key, not shape \(3, 3",
    "Extension(score_mod=lambda s, b, h, i, j: s + torch.zeros(2)[j])": "score_mod raised IndexError",
    "Extension(mask_mod=True)": "mask_mod must be a function",
}


@pytest.mark.parametrize("returned", FAULTY)
def test_a_faulty_extension_is_named_before_the_kernel_is_blamed(returned, write):
    backend = loaded(write(more=f"def bad(case, rng): return {returned}", extensions="bad"))
    with pytest.raises(ValueError, match=f"the extension bad is at fault on q=.*{FAULTY[returned]}"):
        problem_for(backend, Case.parse(f"{CAUSAL},extension=bad"))


@pytest.mark.parametrize(
    ("returned", "selection"),
    [("1 / 0", "--profile=smoke"), ("Extension(score_mod=lambda s, *at: s.log())", f"--case={CAUSAL},extension=bad")],
)
def test_a_faulty_extension_gets_one_message_and_exit_2(returned, selection, write, tmp_path, capsys):
    source = write(more=f"def bad(case, rng): return {returned}", extensions="bad")
    assert main(["run", "--backend", source, selection, "--out", str(tmp_path / "out")]) == 2
    printed = "".join(capsys.readouterr())
    assert "mine cannot be tested" in printed and "the extension bad is at fault" in printed
    assert printed.count("is at fault") == 1
    assert "RED" not in printed and "Traceback" not in printed


@pytest.mark.parametrize(
    ("extensions", "message"),
    [
        ("lambda case, rng: None", "define it with def"),
        ("prefix, prefix", "two extensions are called prefix"),
        ("Extension()", r"takes functions of \(case, rng\)"),
    ],
)
def test_what_is_no_extension_is_refused_at_once(extensions, message, write):
    with pytest.raises(ValueError, match=message):
        loaded(write(extensions=extensions))


def test_a_misspelt_keyword_is_still_noticed_beside_extensions(write):
    with pytest.raises(ValueError, match="did you mean 'softcap'"):
        fitted(loaded(write(parameters="ends=None, step=None, soft_cap=None")), "smoke")


ROOT = Path(__file__).parents[2]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_manuals_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/variants.md").read_text(), re.DOTALL)
    with torch.compiler.set_stance("force_eager"):
        exec("\n".join(blocks), {})
    backend = discovery.function.declared.pop()
    assert not failures(run(backend, "q=9,kv=30,h=2,d=16,dtype=fp32,extension=stride"))


def test_the_example_is_short_and_green(tmp_path):
    example = ROOT / "examples/variant/prefix_lm.py"
    assert len(example.read_text().splitlines()) < 30
    assert main(["run", "--backend", str(example), "--profile=smoke", "--out", str(tmp_path)]) == 0
    judged = {verdict.case for verdict in results.read(tmp_path).verdicts if verdict.outcome == "pass"}
    assert sum(case.endswith("extension=prompt") for case in judged) > 10


def test_the_fuzzer_shrinks_a_fault_that_only_an_extension_shows(write, judge_cases):
    source = write(slip="mask = mask & (j != 13) if step else mask")
    done = judge_cases(source, [], f"--shrink={STRIPES}", command="fuzz")
    failing = [Case.parse(v.case) for v in done.run.verdicts if v.outcome == "fail"]
    assert done.status == 1 and {case.extension for case in failing} == {"stripes"}
    assert min(max(case.kv) for case in failing) == 14


def test_the_fuzzer_draws_each_extension(write):
    drawn = set()

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=60, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(strategies.cases(loaded(write()).capabilities, limit=0))
    def note(case):
        drawn.add(case.extension)

    note()
    assert drawn == {None, "prefix", "stripes"}


def test_check_kernel_takes_extensions_as_closures():
    def doubled(case, rng):
        return Extension(arguments={"gain": 2.0}, score_mod=lambda score, b, h, i, j: 2 * score)

    def attend(q, k, v, *, gain=1.0):
        return reference_attention(q, k, v)[0].to(q.dtype)

    result = check_kernel(attend, "smoke", fail_fast=True, extensions=[doubled], dtypes="fp32", device="cpu")
    assert not result.ok and "extension=doubled" in str(result)


@pytest.mark.parametrize("function", ["score_mod=capped", "extension=capped"])
def test_no_case_gives_a_score_mod_the_minus_infinity_of_a_bias(function):
    def capped(case, rng):
        return Extension({}, score_mod=lambda s, b, h, i, j: s.tanh())

    @kernel(device="cpu", extensions=[capped])
    def attend(q, k, v, *, scale, bias, score_mod):
        return reference_attention(q, k, v, scale=scale, bias=bias, score_mod=score_mod)[0]

    backend = discovery.function.declared.pop()
    assert why_not(backend, Case.parse(f"q=9,kv=9,h=2,d=32,dtype=fp32,bias=dense,{function}")) is None
    assert "-inf" in why_not(backend, Case.parse(f"q=9,kv=9,h=2,d=32,dtype=fp32,bias=prefix,{function}"))
