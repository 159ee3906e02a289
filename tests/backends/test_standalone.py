"""`repro --issue`, and scripts that hold a copy of a user's kernel."""

import inspect
import re
import subprocess
import sys
import textwrap
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
import torch
from markdown_it import MarkdownIt

from attn_conformance import Case, merge_states, reference_attention, repro
from attn_conformance.backends import discovery
from attn_conformance.cli import main, scripts
from attn_conformance.measure.findings import Lead
from attn_conformance.repro import stand_ins

SMALL = Case.parse("q=2,kv=3,h=1,d=8,dtype=fp32")
RIGHT = "reference_attention(q, k, v, scale=scale)[0].float()"


def script_in(issue):
    (script,) = (token.content for token in MarkdownIt().parse(issue) if token.info == "python")
    return script


def test_an_issue_is_for_the_smallest_case_and_its_script_needs_nothing_of_ours(write_kernel, capsys, tmp_path):
    kernel = write_kernel("return right(q, k, v, scale=scale, causal=causal)", keywords="scale, causal, window")
    case = "q=2,kv=5,h=2,d=16,dtype=fp32,window=0:0"
    assert main(["repro", "--backend", kernel, "--case", case, "--issue"]) == 0
    issue = capsys.readouterr().out
    assert issue.startswith("# mine: window ignored") and f"shrunk from `{case}`" in issue
    assert "Its id is `q=1,kv=3,h=1,d=16,dtype=fp32,window=0:0`" in issue and "no `window`" in issue
    assert f"- torch: {torch.__version__}" in issue
    assert re.search(r"ended with exit status 1:\n\n```text\n(.*\n)*AssertionError", issue)
    assert not re.search(f"attn_conformance|not standalone|{re.escape(str(tmp_path))}", issue)
    fixed = script_in(issue).replace("causal=causal)", "causal=causal, window=window)")
    exec(fixed, {})


def test_a_crash_keeps_its_reason_while_it_shrinks_and_needs_no_reference(write_kernel, capsys, monkeypatch):
    monkeypatch.setattr(scripts, "_trial", lambda script: "")
    kernel = write_kernel("assert q.shape[3] == 32, 'no such head dim'\nraise OSError('lost')")
    assert main(["repro", "--backend", kernel, "--case", "q=2,kv=1,h=1,d=32,dtype=fp32", "--issue"]) == 0
    script = script_in(capsys.readouterr().out)
    assert "# q=1,kv=1,h=1,d=32" in script and "reference" not in script
    with pytest.raises(OSError, match="lost"):
        exec(script, {})


def test_no_issue_is_written_against_a_kernel_that_is_right(capsys):
    assert main(["repro", "--backend", "torch-math", "--case", SMALL.id, "--issue"]) == 2
    printed = capsys.readouterr()
    assert not printed.out and "no issue to write: torch-math does not fail" in printed.err


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """The script for the kernel `mine` among some files, once they are gone and forgotten."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def forget():
        for name in ("tiles", "ops", "ops.inner", "ops.scaling"):
            sys.modules.pop(name, None)

    def copy(source, others={}, **options):  # noqa: B006
        folder = tmp_path / "theirs"
        for name, text in {"mine.py": source, **others}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        path = str(folder / "mine.py")
        backend = next(each for each in discovery.load(path) if each.name == "mine")
        script = repro.script(backend, path, SMALL, Lead("forward"), "", {"out": 1e-5}, standalone=True, **options)
        folder.rename(tmp_path / "gone")
        forget()
        return script

    yield copy
    forget()


FILES = {
    "names that the script uses too": f"""
        from attn_conformance import kernel as declare, reference_attention
        device, sum, q = "mine", None, 2
        def kernel(q, k, v, scale):
            return {RIGHT}
        @declare(name="mine", device="cpu")
        def reference(a, k, v, *, scale):
            assert (device, sum, q) == ("mine", None, 2)
            return kernel(a, k, v, scale)
        """,
    "kernels made in a loop": f"""
        '''A docstring.'''
        from __future__ import annotations
        import math; from attn_conformance import Case, kernel, reference_attention
        def limits(case: Case): return None
        for name, factor in (("mine", 1), ("other", 2)):
            kernel(lambda q, k, v, scale, f=factor: f * {RIGHT}, name=name, device="cpu", declines=limits)
        """,
    "the package by name": f"""
        import attn_conformance as ac
        from math import *
        @ac.kernel(
            device="cpu",
        )
        def mine(q, k, v, *, scale):
            from attn_conformance import Unsupported
            if not q.numel():
                raise Unsupported("empty")
            return ac.{RIGHT}
        @ac.kernel
        def unrelated(q, k, v): ...
        if __name__ == "__main__":
            unrelated()
        """,
}


@pytest.mark.parametrize("style", FILES)
def test_a_copy_of_a_kernel_file_does_what_the_file_does(copied, style):
    script = copied(FILES[style])
    assert not re.search("attn_conformance|unrelated|Not standalone", script)
    exec(compile(script, "repro.py", "exec", dont_inherit=True), {"__name__": "__main__"})


WITH_NEIGHBOURS = """
    import sys, pathlib
    sys.path.insert(0, str(pathlib.Path(__file__).parent))
    import tiles
    from attn_conformance import kernel
    @kernel(name="mine", device="cpu")
    def attention(q, k, v, *, scale):
        return tiles.attention(q, k, v, scale)
    """


def test_the_modules_that_it_imports_come_along(copied):
    inner = f"""
        from attn_conformance import reference_attention
        from .scaling import QUOTES
        def attention(q, k, v, scale):
            return {RIGHT} * len(QUOTES) / 7
        """
    others = {"tiles.py": "from ops.inner import attention", "ops/__init__.py": "", "ops/inner.py": inner}
    script = copied(WITH_NEIGHBOURS, others | {"ops/scaling.py": "QUOTES = \"'''\" + '\"\"\"\\n'", "spare.py": "spare"})
    assert not re.search("attn_conformance|spare|Not standalone", script)
    exec(script, {})


@pytest.mark.parametrize(
    ("tiles", "said"),
    [
        ("def attention(*_):\n    import fast", "the module tiles, which needs the compiled module fast"),
        ("#" * 60_000, "the module tiles, which would take the copied code past"),
        ("def attention(*_):\n    open(__file__ + '.cu')", "tiles.py uses __file__"),
        ("from attn_conformance import Case\nCase.parse", "tiles.py needs attn-conformance"),
    ],
    ids=["compiled", "large", "files", "ours"],
)
def test_what_cannot_come_along_is_named(copied, tiles, said):
    script = copied(WITH_NEIGHBOURS, {"tiles.py": tiles, f"fast{EXTENSION_SUFFIXES[0]}": ""})
    assert re.search(f"(?m)^# Not standalone: .*{said}", script)


def test_a_file_that_is_gone_is_not_copied(copied):
    script = copied(f"{textwrap.dedent(FILES['the package by name'])}\nimport os\nos.remove(__file__)")
    assert "discovery.load(" in script


def test_the_script_of_a_hang_ends(copied):
    source = "import time, attn_conformance\nattn_conformance.kernel(lambda q, k, v: time.sleep(99), name='mine')"
    done = subprocess.run([sys.executable, "-c", copied(source, hang_seconds=0.1)], capture_output=True, timeout=60)
    assert done.returncode == 1 and b"Timeout" in done.stderr


@pytest.mark.parametrize("keys", [0, 3, 9])
@pytest.mark.parametrize("align", ["br", "tl"])
def test_the_stand_ins_agree_with_what_they_stand_for(keys, align):
    assert [*inspect.signature(stand_ins.reference_attention).parameters] == [
        *inspect.signature(reference_attention).parameters
    ]
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, n, h, 8, requires_grad=True) for n, h in ((5, 4), (keys, 2), (keys, 2)))
    for options in (
        {"causal": True, "window": (2, 1), "softcap": 2.0, "alibi_slopes": torch.rand(4)},
        {"window": (None, 1), "chunk": 4, "scale": 0.3, "sinks": torch.randn(4)},
        {"mask": torch.rand(5, keys) < 0.5, "bias": torch.randn(4, 5, keys)},
    ):
        results = []
        for attend, merge in (
            (stand_ins.reference_attention, stand_ins.merge_states),
            (reference_attention, merge_states),
        ):
            out, lse = attend(q, k, v, align=align, **options)
            gradients = torch.autograd.grad(out.square().sum(), (q, k, v))
            results.append((out, lse, gradients, merge([out, 2 * out], [lse, lse + 1])))
        torch.testing.assert_close(*results)
