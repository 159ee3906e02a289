"""The kernel that is judged is the one in the caller's memory, wherever it was defined."""

import importlib
import linecache
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from attn_conformance import check_kernel
from attn_conformance.candidates import pickling
from attn_conformance.cases.user_input import InputError

PLAIN = "q=5,kv=9,h=2,d=32,dtype=fp32"
SOURCE = """\
import threading
from attn_conformance import reference_attention

FACTOR = {factor}

def scaled(out):
    return out * FACTOR * {constant}

def attend(q, k, v):
    return scaled(reference_attention(q, k, v)[0]).float()
"""


def is_ok(candidate):
    result = check_kernel(candidate, cases=PLAIN, clauses="output")
    assert result.exit_status < 2 and all(cause.outcome == "fail" for cause in result.causes), str(result)
    return result.ok


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the module `mine`. Each version has the same size and second, which Python's own cache goes by."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(factor=1, constant=1, more=""):
        (tmp_path / "mine.py").write_text(SOURCE.format(factor=factor, constant=constant) + more)
        importlib.invalidate_caches()
        return tmp_path / "mine.py"

    yield write
    sys.modules.pop("mine", None)


def test_generated_source():
    for factor in (1, 2):
        scope = {}
        exec(SOURCE.format(factor=factor, constant=1), scope)
        assert is_ok(scope["attend"]) == (factor == 1)


def test_a_module_is_judged_as_it_is_in_memory(write, tmp_path, monkeypatch):
    # Or a reload within the second would take the bytecode that a worker left, and change nothing in memory.
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path / "empty"))
    write()
    mine = importlib.import_module("mine")
    first = mine.attend
    assert is_ok(mine.attend)
    mine.FACTOR = 2
    assert not is_ok(mine.attend)
    mine.FACTOR = 1
    write(constant=2)
    assert is_ok(first)
    importlib.reload(mine)
    assert not is_ok(mine.attend)
    write(factor=2)
    importlib.reload(mine)
    write()
    assert not is_ok(lambda q, k, v: mine.attend(q, k, v))


def test_an_imported_module_may_hold_what_cannot_be_pickled(write):
    write(more="LOCK = threading.Lock()\ndef locked(q, k, v):\n    with LOCK:\n        return attend(q, k, v)\n")
    assert is_ok(importlib.import_module("mine").locked)


def test_a_file_is_judged_as_it_is_on_disk_and_so_is_its_neighbour(write, tmp_path):
    import py_compile

    outer = tmp_path / "outer.py"
    outer.write_text("from mine import attend\n")
    time.sleep(1.01 - time.time() % 1)
    neighbour = write()
    py_compile.compile(neighbour)
    write(factor=2)
    assert not is_ok(outer)
    assert not is_ok(neighbour)
    write()
    assert is_ok(f"{neighbour}:attend")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("def attend(", "SyntaxError"),
        ("import os; os.abort()", "SIGABRT"),
        ("x = 1", "no function named attend"),
        ("from attn_conformance import check_kernel\ncheck_kernel(__file__)", "__main__"),
    ],
)
def test_a_file_that_does_not_load_has_no_verdict(tmp_path, text, said):
    (tmp_path / "broken.py").write_text(text)
    result = check_kernel(tmp_path / "broken.py", cases=PLAIN)
    assert result.exit_status == 2 and said in result.reason and "broken.py" in result.reason


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()

    def attend(q, k, v):
        with lock:
            return q

    with pytest.raises(InputError, match="attend uses `lock`, a lock"):
        check_kernel(attend)


def test_an_operator_is_registered_by_the_module_beside_the_kernel(write):
    declaration = "torch.library.define('attn_test::{0}', '(Tensor x) -> Tensor')\n"
    write(more=f"import torch\n{declaration.format('same')}torch.library.impl('attn_test::same', 'cpu', torch.clone)\n")
    scope = {"torch": torch, "mine": importlib.import_module("mine")}
    exec(SOURCE.format(factor=1, constant=1) + declaration.format("only_here"), scope)
    assert is_ok(eval("lambda q, k, v: torch.ops.attn_test.same(attend(q, k, v))", scope))
    result = check_kernel(eval("lambda q, k, v: torch.ops.attn_test.only_here(q)", scope), cases=PLAIN)
    assert result.exit_status == 2 and "torch.ops.attn_test.only_here" in result.reason


def test_a_compiled_function_is_compiled_again_with_its_options():
    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    again = pickling.loads(pickling.dumps(compiled))
    assert again is not compiled and pickling._compile_options(again) == pickling._compile_options(compiled)


def test_a_triton_kernel_of_a_notebook_keeps_its_source():
    pytest.importorskip("triton")
    cell = "from triton import jit, language as tl\n@jit(do_not_specialize=['n'])\ndef fill(x, n):\n  tl.store(x, n)\n"
    linecache.cache["<cell>"] = (len(cell), None, cell.splitlines(keepends=True), "<cell>")
    scope = {"__name__": "__main__"}
    exec(compile(cell, "<cell>", "exec"), scope)
    pickled = pickling.dumps(scope["fill"])
    del linecache.cache["<cell>"]
    again = pickling.loads(pickled)
    assert again.src == scope["fill"].src and again.do_not_specialize == ["n"]


UNGUARDED = f"""\
import pathlib, sys, time
from attn_conformance import check_kernel, reference_attention

print("ran once", flush=True)
def attend(q, k, v):
    return reference_attention(q, k, v)[0].float()
print(check_kernel(attend, cases={PLAIN!r}).ok, flush=True)

def hangs(q, k, v):
    pathlib.Path("hung").touch()
    time.sleep(1000)
check_kernel(hangs, cases={PLAIN!r})
"""


def test_a_script_needs_no_guard_and_ctrl_c_leaves_nothing(tmp_path):
    (tmp_path / "script.py").write_text(f"import signal; signal.signal(2, signal.default_int_handler)\n{UNGUARDED}")
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as script:
        while not (tmp_path / "hung").exists() and script.poll() is None:
            time.sleep(0.05)
        started = psutil.Process(script.pid).children(recursive=True)
        script.send_signal(signal.SIGINT)
        out, errors = script.communicate(timeout=30)
    assert out == b"ran once\nTrue\n" and b"KeyboardInterrupt" in errors
    assert len(started) > 3
    assert [each for each in started if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    assert list((tmp_path / "tmp").iterdir()) == []
