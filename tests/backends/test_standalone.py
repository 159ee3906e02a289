"""`repro --issue`, and scripts that hold a copy of a user's kernel."""

import re
import subprocess
import sys
import textwrap

import pytest
import torch
from markdown_it import MarkdownIt

from attn_conformance import Case, repro
from attn_conformance.backends import discovery
from attn_conformance.cli import main, scripts
from attn_conformance.measure.findings import Lead

SMALL = Case.parse("q=2,kv=3,h=1,d=8,dtype=fp32")
RIGHT = 'torch.einsum("bhqk,bkhd->bqhd", (torch.einsum("bqhd,bkhd->bhqk", q, k) * scale).softmax(3), v)'


def script_in(issue):
    (script,) = (token.content for token in MarkdownIt().parse(issue) if token.info == "python")
    return script


def test_an_issue_is_for_the_smallest_case_and_its_script_holds_the_kernel(write_kernel, capsys, tmp_path):
    kernel = write_kernel("return right(q, k, v, scale=scale, causal=causal)", keywords="scale, causal, window")
    case = "q=2,kv=5,h=2,d=16,dtype=fp32,window=0:0"
    assert main(["repro", "--backend", kernel, "--case", case, "--issue"]) == 0
    issue = capsys.readouterr().out
    assert issue.startswith("# mine: window ignored") and f"shrunk from `{case}`" in issue
    assert "that case is `q=1,kv=3,h=1,d=16,dtype=fp32,window=0:0`" in issue and "no window" in issue
    assert f"- torch: {torch.__version__}" in issue
    assert "the script fails:\n\n```text\nAssertionError: out[" in issue
    assert str(tmp_path) not in issue
    assert "mine.py needs attn-conformance to be installed, for reference_attention" in issue
    fixed = script_in(issue).replace("causal=causal)", "causal=causal, window=window)")
    exec(fixed, {})


def test_a_crash_keeps_its_reason_while_it_shrinks_and_needs_no_reference(write_kernel, capsys):
    kernel = write_kernel("assert q.shape[3] == 32, 'no such head dim'\nraise OSError('lost')")
    assert main(["repro", "--backend", kernel, "--case", "q=2,kv=1,h=1,d=32,dtype=fp32", "--issue"]) == 0
    script = script_in(capsys.readouterr().out)
    assert "# q=1,kv=1,h=1,d=32" in script and "def reference" not in script
    with pytest.raises(OSError, match="lost"):
        exec(script, {})


def test_a_script_that_stands_alone_is_run_in_an_empty_folder():
    said = scripts._trial("import os\nassert os.listdir() != ['repro.py'], 'alone'")
    assert re.fullmatch(r"(?s).* ended with exit status 1: Traceback.*File \"repro.py\".*AssertionError: alone", said)


def test_no_issue_is_written_against_a_kernel_that_is_right(capsys):
    assert main(["repro", "--backend", "torch-math", "--case", SMALL.id, "--issue"]) == 2
    printed = capsys.readouterr()
    assert not printed.out and "no issue to write: torch-math does not fail" in printed.err


@pytest.fixture
def embedded(tmp_path, monkeypatch):
    """The script for the kernel `mine` among some files, which are then moved to the folder `gone`."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def embed(source, others={}, encoding="utf-8", **options):  # noqa: B006
        folder = tmp_path / "theirs"
        folder.mkdir()
        for name, text in {"mine.py": source, **others}.items():
            (folder / name).write_text(textwrap.dedent(text), encoding=encoding)
        path = str(folder / "mine.py")
        backend = next(each for each in discovery.load(path) if each.name == "mine")
        script = repro.script(
            backend, path, SMALL, Lead("forward"), tolerances={"out": 1e-5}, standalone=True, **options
        )
        folder.rename(tmp_path / "gone")
        sys.modules.pop("tiles", None)
        return script

    yield embed
    sys.modules.pop("tiles", None)


def execute(script):
    scope = {"__name__": "__main__"}
    exec(compile(script.encode(), "repro.py", "exec", dont_inherit=True), scope)
    return scope


FILES = {
    "names that the script uses too": f"""
        import inspect, torch
        from attn_conformance import kernel as declare
        device, sum, q = "mine", None, 2
        def kernel(q, k, v, scale):
            return {RIGHT}
        @declare(name="mine", device="cpu")
        def reference(a, k, v, *, scale):
            assert (device, sum, q) == ("mine", None, 2) and "einsum" in inspect.getsource(kernel)
            return kernel(a, k, v, scale)
        """,
    "kernels made in a loop": f"""
        '''A docstring.'''
        from __future__ import annotations
        import torch; from attn_conformance import kernel
        for name, factor in (("mine", 1), ("other", 2)):
            kernel(lambda q, k, v, scale, f=factor: f * {RIGHT}, name=name, device="cpu")
        """,
    "the package by name": f"""
        import attn_conformance as ac, torch
        from math import *
        @ac.kernel(device="cpu")
        def mine(q, k, v, *, scale):
            from attn_conformance import Unsupported
            if not q.numel():
                raise Unsupported("empty")
            return {RIGHT}
        if __name__ == "__main__":
            raise SystemExit
        """,
}


@pytest.mark.parametrize("style", FILES)
def test_a_script_holds_the_kernels_file_as_it_is_and_needs_no_suite(embedded, style, monkeypatch):
    script = embedded(FILES[style])
    assert textwrap.dedent(FILES[style]) in script and "Not standalone" not in script
    for name in [name for name in sys.modules if name.startswith("attn_conformance.")]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "attn_conformance")
    try:
        assert execute(script)["out"].shape == (2, 1, 8)
        assert not hasattr(sys.modules["attn_conformance"], "__file__")
    finally:
        sys.modules.pop("attn_conformance", None)


@pytest.mark.parametrize(
    ("ending", "encoding"),
    [("# ''' \"\"\"; raise SystemExit", "utf-8"), ("# \x1b[2J \u202e", "utf-8-sig"), ("# é '\\", "latin-1")],
)
def test_the_files_text_stays_text(embedded, ending, encoding):
    cookie = "# coding: latin-1" if encoding == "latin-1" else ""
    source = cookie + textwrap.dedent(FILES["the package by name"]) + ending
    script = embedded(source, encoding=encoding)
    assert execute(script)["KERNEL_FILE"] == source and "\x1b" not in script


def test_what_is_left_out_is_named_and_the_script_runs_with_it(embedded, tmp_path):
    source = """
        import numpy, tiles
        from attn_conformance import Case, kernel
        kernel(lambda q, k, v, scale: tiles.attention(q, k, v, scale), name="mine", device="cpu"), __file__
        """
    script = embedded(source, {"tiles.py": f"import torch\ndef attention(q, k, v, scale): return {RIGHT}"})
    assert re.findall("(?m)^# Not standalone: (.*)", script) == [
        "mine.py imports the module tiles, which is left out; put it beside the script.",
        "mine.py needs attn-conformance to be installed, for Case.",
        "mine.py uses __file__, so it may need files from its folder.",
    ]
    sys.path.append(str(tmp_path / "gone"))
    assert execute(script)["out"].shape == (2, 1, 8)


def test_a_backend_subclass_gets_a_script_too(embedded):
    source = """
        from attn_conformance import Backend, reference_attention
        class Mine(Backend):
            name, device = "mine", "cpu"
            def attend(self, tensors, options):
                return reference_attention(*tensors, scale=options["scale"])[0].float()
        """
    assert execute(embedded(source))["out"].shape == (2, 1, 8)


def test_a_file_that_is_gone_is_not_embedded(embedded):
    script = embedded(f"{textwrap.dedent(FILES['the package by name'])}\nimport os\nos.remove(__file__)")
    assert "discovery.load(" in script and "KERNEL_FILE" not in script


def test_the_script_of_a_hang_ends(embedded):
    source = "import time, attn_conformance\nattn_conformance.kernel(lambda q, k, v: time.sleep(99), name='mine')"
    done = subprocess.run([sys.executable, "-c", embedded(source, hang_seconds=0.1)], capture_output=True, timeout=60)
    assert done.returncode == 1 and b"Timeout" in done.stderr
