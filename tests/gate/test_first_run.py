"""What a newcomer's kernel file can get wrong, and what they are told."""

from pathlib import Path

import pytest
from gate.kit import CASES, EMPTY_TOO, PLAIN, write_kernel

from attn_conformance.reports import results

IMPORT = "from attn_conformance import Backend, kernel\n"
ROUND_TO_TF32 = "q, k = ((x.contiguous().view(torch.int32) + 4096 & -8192).view(torch.float32) for x in (q, k))"


@pytest.mark.parametrize("layout", ["dense", "varlen", "paged"])
def test_each_starter_is_green_and_is_never_overwritten(cli, layout):
    assert cli("init", "--layout", layout).status == 0
    ragged = "--case=q=0+5+3,kv=4+0+9,h=4/2,d=64,dtype=fp16,causal=br"
    assert cli("run", "--backend=attn_kernel.py", f"--case={EMPTY_TOO}", ragged).status == 0
    assert cli("init") == (2, "attn-conformance: attn_kernel.py already exists; give another name\n")


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ({"returns": "out.transpose(1, 2)"}, "the output has shape"),
        ({"returns": "out, lse.mT"}, "the LSE has shape"),
        ({"returns": "out.double()"}, "the output has dtype"),
        ({"returns": "out.half() if out.itemsize == 2 else out"}, "the output has dtype"),  # the first cases are fp32
        ({"returns": "out.to('meta')"}, "is on device meta"),
        ({"returns": "None"}, "it returned NoneType"),
        ({"keywords": "scale, casual"}, "did you mean 'causal'?"),
        ({"keywords": "causal, sm_scale=None"}, "did you mean 'scale'?"),
        ({"keywords": "scale, causal, kv_lens"}, 'needs layout="paged"'),
        ({"options": "layout='varlen'"}, "needs the keyword cu_seqlens_k"),
        ({"options": "dtype='bf16'"}, "did you mean 'dtypes'?"),
        ({"options": "backward='no'"}, "backward takes True or False"),
        ({"before": "raise Unsupported('not yet')"}, "nothing was checked: mine: not yet"),
    ],
)
def test_a_miswired_kernel_gets_one_message(cli, kernel, words):
    status, text = cli("run", write_kernel(**kernel), *CASES, f"--case={EMPTY_TOO}", f"--case={EMPTY_TOO},seed=1")
    assert status == 2
    assert text.count(words) == 1


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (IMPORT, "defines no kernel"),
        ("import attn_conformance.backends.adapters.pytorch", "defines no kernel"),
        ("\nimport not_installed", "No module named 'not_installed' (at mine.py:2)"),
        ("def broken(:", "(mine.py, line 1)"),
        ("raise SystemExit(0)", "SystemExit"),
        (IMPORT + "for _ in 'ab': kernel(name='twin')(lambda q, k, v: q)", "2 kernels named 'twin'"),
        (IMPORT + "class B(Backend): name, layout, attend = 'b', 'bsdh', None", "did you mean 'bshd'?"),
    ],
)
def test_a_file_that_does_not_load_gets_one_line(cli, source, words):
    Path("mine.py").write_text(source)
    status, text = cli("run", "--backend=mine.py", *CASES)
    assert status == 2 and words in text and text.count("\n") == 1


@pytest.mark.parametrize(
    ("kernel", "hint"),
    [
        ({"call": "align='tl'"}, 'align="tl"'),
        ({"returns": "out, lse / 0.6931471805599453"}, 'lse_base="2"'),
        ({"returns": "out, lse / 0.6931471805599453", "call": "align='tl'"}, 'lse_base="2" and align="tl"'),
        (
            {"before": "q, k, v = (x.transpose(1, 2) for x in (q, k, v))", "returns": "out.transpose(1, 2)"},
            'layout="bhsd"',
        ),
        ({"before": ROUND_TO_TF32}, 'precision="tf32"'),
        ({"returns": "out * 1.5"}, None),
    ],
)
@pytest.mark.hints
def test_a_convention_is_met_with_the_option_to_set(cli, kernel, hint):
    status, text = cli("run", write_kernel(**kernel, options="dtypes='fp32'"), *CASES)
    assert status == 1
    assert f"passes them with {hint};" in text if hint else "passes them with" not in text


def test_printing_and_reading_stdin_disturb_nothing(cli):
    status, text = cli("run", write_kernel(before="print('noise' * 10**5); sys.stdin.read()"), *CASES)
    assert status == 0 and "noise" not in text


def test_what_a_kernel_declares_is_recorded(cli):
    cli("run", write_kernel(options="dtypes=torch.float32, head_dims=(16, 200)"), *CASES)
    (backend,) = results.read("attn-results").header.backends
    assert backend.declares == ("causal", "scale", "dtype=fp32", "d=16", "d=200", "batch")


def test_an_installed_copy_that_shadows_the_checkout_is_pointed_out(cli, monkeypatch):
    for folder in ("src", "installed"):
        Path(folder, "their_library").mkdir(parents=True)
        Path(folder, "their_library", "__init__.py").touch()
    monkeypatch.syspath_prepend(Path("installed").resolve())
    write_kernel()
    Path("mine.py").write_text("import their_library\n" + Path("mine.py").read_text())
    assert "installed/their_library, not from the checkout" in cli("run", "--backend=mine.py", *CASES).text


def test_an_entry_point_is_chosen_by_name_and_says_why_it_does_not_load(cli, monkeypatch, tmp_path):
    write_kernel()
    Path("theirs-1.dist-info").mkdir()
    Path("theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    Path("theirs-1.dist-info/entry_points.txt").write_text("[attn_conformance.backends]\ntheirs = mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert cli("run", "--backend=mine", f"--case={PLAIN}").status == 0
    assert "did you mean 'mine'?" in cli("run", "--backend=mien").text
    Path("mine.py").write_text("import not_installed")
    status, text = cli("run", "--backend=mi*", f"--case={PLAIN}")
    assert status == 2 and "not_installed" in text


def test_a_kernels_own_reason_comes_before_the_commoner_ones(cli):
    kernel = write_kernel(options="dtypes='fp16', declines=lambda case: 'needs a driver'")
    status, text = cli("run", kernel, "--profile=smoke")
    assert status == 2 and "nothing was checked: mine: needs a driver; mine: takes no" in text
