"""The options of `@kernel` that state limits, merge ops, and picking the kernels of a file."""

import shlex
from functools import partial
from pathlib import Path

import pytest

from attn_conformance import kernel
from attn_conformance.cases.user_input import InputError
from attn_conformance.cli import main
from attn_conformance.settings import resolve

SHORT, LONG = "q=3,kv=8,h=2,d=16,dtype=fp32", "q=3,kv=40,h=2,d=16,dtype=fp32"
RIGHT = "return right(q, k, v, scale=scale, causal=causal)"
SEVERAL = """\
from functools import partial
from attn_conformance import kernel, reference_attention

def attend(q, k, v, *, gain):
    return gain * reference_attention(q, k, v)[0].to(q.dtype)

for name, gain in {"good-a": 1, "good-b": 1, "loud[2]": 2}.items():
    kernel(partial(attend, gain=gain), name=name, device="cpu")
"""
MERGE = """\
from attn_conformance import kernel

@kernel(layout="states", device="cpu")
def merge(outs, lses):
    lse = lses.logsumexp(0)
    weights = (lses - {}).exp()
    return (weights[..., None] * outs).sum(0).to(outs.dtype), lse.T
"""


@pytest.fixture
def several(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("several.py").write_text(SEVERAL)


def test_a_declined_case_is_unsupported_with_its_reason(write_kernel, judge_cases):
    finished = judge_cases(write_kernel(RIGHT, options="declines=lambda c: c.kv[0] > 8 and 'too long'"), [SHORT, LONG])
    assert finished.status == 0 and finished.outcomes("completes") == {SHORT: "pass", LONG: "unsupported"}
    assert {v.message for v in finished.run.verdicts if v.case == LONG} == {"too long"}


def test_declines_must_give_a_reason(write_kernel, judge_cases):
    finished = judge_cases(write_kernel(RIGHT, options="declines=lambda c: c.kv[0] > 8"), [SHORT, LONG])
    assert finished.status == 2 and "declines must return the reason as text" in finished.printed


def test_only_the_exceptions_that_refuses_knows_are_refusals(write_kernel, judge_cases):
    file = write_kernel("raise ValueError(f'{k.shape[1]} keys')", options="refuses=lambda error: '40' in str(error)")
    assert judge_cases(file, [SHORT, LONG]).outcomes("completes") == {SHORT: "raised", LONG: "refused"}


def test_backward_may_depend_on_the_case(write_kernel, judge_cases):
    finished = judge_cases(write_kernel(RIGHT, options="backward=lambda case: case.kv[0] <= 8"), [SHORT, LONG])
    assert finished.outcomes("grad")[SHORT] == "pass" and finished.outcomes("grad").get(LONG) != "pass"


def test_a_variant_compiles_outside_the_timeout(write_kernel, judge_cases):
    body = f"if not state: state['built'] = time.sleep(2)\n{RIGHT}"
    finished = judge_cases(write_kernel(body, options="variant=lambda case: case.d"), [SHORT], "--timeout=1.5")
    assert finished.outcomes("output") == {SHORT: "pass"}


def test_a_latent_kernel_gets_only_cases_whose_v_is_in_k(write_kernel, judge_cases):
    latent = "q=3,kv=8,h=2/1,d=32,dtype=fp32,dv=16,latent=1"
    file = write_kernel("return right(q, k, k[..., : v.shape[-1]])", keywords="scale", options="latent=True")
    assert judge_cases(file, [SHORT, latent], "--clause=output").outcomes("output") == {
        SHORT: "unsupported",
        latent: "pass",
    }


@pytest.mark.parametrize(("shift", "on_empty"), [("lse.masked_fill(lse.isneginf(), 0)", "pass"), ("lse", "fail")])
def test_a_merge_op_is_judged_on_right_states(tmp_path, judge_cases, shift, on_empty):
    (tmp_path / "merge.py").write_text(MERGE.format(shift))
    cases = [f"{SHORT},softcap=2,parts=3+5", f"{SHORT},mask=rows,parts=3+5"]
    outcomes = judge_cases(str(tmp_path / "merge.py"), cases).outcomes("merge")
    assert list(outcomes.values()) == ["pass", on_empty]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"declines": "too long"}, "declines takes a function of the case"),
        ({"variant": lambda: 1}, "variant takes a function of the case"),
        ({"backward": lambda: True}, "backward takes a function of the case"),
        ({"refuses": ValueError}, "refuses takes a function of the exception"),
        ({"latent": 512}, "latent takes True or False"),
        ({"decline": None}, "did you mean 'declines'"),
        ({"layout": "states"}, "calls it with outs and lses"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(InputError, match=words):
        kernel(partial(lambda q, k, v, tile: q, tile=8), name="mine", **options)


@pytest.mark.usefixtures("several")
@pytest.mark.parametrize(("names", "ran"), [("good-a", ["good-a"]), ("good-*", ["good-a", "good-b"])])
def test_a_name_or_glob_picks_kernels_of_a_file(judge_cases, names, ran):
    finished = judge_cases(f"several.py:{names}", [SHORT])
    assert finished.status == 0 and [backend.name for backend in finished.run.header.backends] == ran


@pytest.mark.usefixtures("several")
def test_a_name_that_the_file_lacks_lists_those_it_has(judge_cases):
    finished = judge_cases("several.py:torch-math", [SHORT])
    assert finished.status == 2 and "no kernel named 'torch-math'; it defines good-a, good-b" in finished.printed


@pytest.mark.usefixtures("several")
def test_a_replay_runs_the_one_kernel_and_repro_takes_its_name(judge_cases, capsys):
    replay = shlex.split(judge_cases("several.py", [SHORT]).printed.partition("replay: ")[2].splitlines()[0])
    assert replay[2:4] == ["--backend", "several.py:loud[2]"]
    assert [backend.name for backend in judge_cases(replay[3], [SHORT]).run.header.backends] == ["loud[2]"]
    assert main(["repro", *replay[2:]]) == 0 and "loud[2]" in capsys.readouterr().out


@pytest.mark.usefixtures("several")
def test_a_lock_tells_a_kernel_left_out_from_one_removed(judge_cases):
    judge_cases("several.py", [SHORT])
    assert main(["accept", "out", "--expectations=known.toml"]) == 0
    assert judge_cases("several.py:good-a", [SHORT], "--expectations=known.toml").status == 0
    assert main(["accept", "out", "--expectations=known.toml"]) == 0 and "good-b" in Path("known.lock").read_text()
    Path("several.py").write_text(SEVERAL.replace('"good-b": 1, ', ""))
    finished = judge_cases("several.py:good-a", [SHORT], "--expectations=known.toml")
    assert finished.status == 1 and "good-b was accepted, and several.py no longer defines it" in finished.printed


def test_a_picked_file_in_pyproject_is_found_from_any_folder(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.attn-conformance]\nbackend = ["k.py:a//b", "k.py", "torch-*"]')
    assert resolve({}, tmp_path / "below").backend == (f"{tmp_path}/k.py:a//b", f"{tmp_path}/k.py", "torch-*")
