"""`attn-conformance check`, on files as people save them."""

import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from planted.styles import STYLES
from planted.tensors import in_hand
from safetensors.torch import load_file, save_file

from attn_conformance import Case, reference_attention


def tensors(queries=12, keys=20, kv_heads=2, dtype=torch.bfloat16, **keywords):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(3, n, heads, 16, generator=generator).to(dtype)
        for n, heads in ((queries, 4), (keys, kv_heads), (keys, kv_heads))
    )
    return {"q": q, "k": k, "v": v, "out": reference_attention(q, k, v, **keywords)[0].to(dtype)}


def renamed(given, names):
    return dict(zip(names.split(), given.values(), strict=True))


def as_numpy(given, convert):
    return {name: convert(x) for name, x in given.items()}


WAYS = {
    "safetensors": lambda g, f: save_file(g, f, {"causal": "true", "window": "[5, null]", "format": "pt"}),
    "metadata by str": lambda g, f: save_file(
        renamed(g, "Q K V O"), f, {"is_causal": "True", "window_size": "(5, -1)", "softmax_scale": "None"}
    ),
    "pt": lambda g, f: torch.save(
        renamed(g, "query key value output") | {"causal": True, "window_left": 5, "softcap": 0.0, "dropout_p": 0.0}, f
    ),
    "nested": lambda g, f: torch.save(
        {
            "layer.3": renamed(g, "query_states key_states value_states attn_output"),
            "kwargs": {"causal": 1, "window": [5, 0]},
        },
        f,
    ),
    "old pt, heads first": lambda g, f: torch.save(
        {name: torch.nn.Parameter(x.transpose(1, 2)) for name, x in g.items()}
        | {"causal": torch.tensor(True), "window": torch.tensor([5, -1])},
        f,
        _use_new_zipfile_serialization=False,
    ),
    "npz, widened": lambda g, f: np.savez(
        f.open("wb"),
        **as_numpy(g, lambda x: x.float().numpy().astype(">f4")),
        causal=True,
        window=(5, 0),
        dtype="bfloat16",
    ),
    "npz, as bits": lambda g, f: np.savez_compressed(
        f.open("wb"), **as_numpy(g, lambda x: x.view(torch.uint16).numpy()), causal=1, window=(5, 0), dtype="bf16"
    ),
    "npz, of ml_dtypes": lambda g, f: np.savez(
        f.open("wb"), **as_numpy(g, lambda x: x.view(torch.int16).numpy().view("V2")), causal=True, window=(5, 0)
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_saving_gives_the_same_verdicts(check, way):
    given, file = tensors(causal=True, window=(5, None)), Path("my dump.bin")
    WAYS[way](given, file)
    assert (checked := check(file)).status == 0 and "the kernel is right on q=12,kv=20,h=4/2" in checked.text
    assert (checked := check(file, "--window=4:")).status == 1 and "[window-off-by-one]" in checked.text


@pytest.mark.parametrize(
    ("style", "names"), [("exp2", "grad_output grad_query grad_key grad_value"), ("paged", "dO q.grad d_k grads.v")]
)
def test_packed_layouts_and_gradients(check, style, names):
    given = in_hand(STYLES[style], Case.parse("q=5+9,kv=40+9,h=2,d=32,dtype=fp16,causal=br,alibi=1"))
    del given["layout"]
    given |= dict(zip(names.split(), (given.pop("dout"), *given.pop("grads")), strict=True))
    torch.save(given, "a.pt")
    assert (checked := check("a.pt")).status == 0 and "`grad` pass" in checked.text and "not used" not in checked.text


def test_bad_inputs_an_overflow_and_a_wrong_kernel_are_told_apart(check):
    given = tensors()
    given["out"][1, 3, 2] = math.nan
    torch.save(given, "wrong.pt")
    given["q"][1, 3, 2, 5] = math.inf
    torch.save(given, "inputs.pt")
    ones = torch.ones(1, 8, 1, 16).half()
    torch.save(
        renamed(dict(enumerate([ones, ones[:, :1], ones[:, :1], ones, ones * 1e4, ones[:, :1] / 0])), "q k v o do dv"),
        "big.pt",
    )
    for file, status, words in (
        ("wrong.pt", 1, "the kernel is wrong.*out.seq=1, query=3, head=2, dim=0.: expected .*, got nan"),
        ("inputs.pt", 2, "the inputs were already bad.*q.seq=1, query=3, head=2, dim=5. is inf"),
        ("big.pt", 2, "the right answer does not fit the dtype.*is 80000, and torch.float16 holds at most 65504"),
    ):
        assert (checked := check(file)).status == status and re.search(words, checked.text, re.DOTALL)


def test_an_ambiguous_layout_is_said_and_never_blamed_on_the_kernel(check):
    given = tensors(12, 12, 4)
    torch.save(given, "bshd.pt")
    assert (checked := check("bshd.pt")).status == 0 and "the layout is ambiguous" in checked.text
    given = {name: x.transpose(1, 2) for name, x in given.items()}
    torch.save(given, "bhsd.pt")
    assert (checked := check("bhsd.pt")).status == 2 and "right as bhsd; give --layout" in checked.text
    assert check("bhsd.pt", "--layout=bhsd").status == 0
    torch.save(given | {"out": given["out"] * 1.05}, "bad.pt")
    assert (checked := check("bad.pt")).status == 1 and "wrong in both; this is for bhsd" in checked.text
    given["out"][0, 1, 7] = 500
    torch.save(given, "spike.pt")
    assert "out[seq=0, query=7, head=1, dim=0]" in check("spike.pt").text


def test_a_widened_file_is_said_and_never_blamed_on_the_kernel(check):
    np.savez("a.npz", **as_numpy(tensors(), lambda x: x.float().numpy()))
    assert (checked := check("a.npz")).status == 2 and "exact and right as bf16; give --dtype" in checked.text
    assert check("a.npz", "--dtype=bf16").status == 0


def test_names_that_are_ambiguous_or_unknown(check):
    given = tensors(causal=True)
    torch.save(given | {"output": given["q"], "step\x1b[2J\n::error::": 7}, "a.pt")
    assert (checked := check("a.pt")).status == 2 and "out is ambiguous: it could be 'out', 'output'" in checked.text
    status, text = check("a.pt", "--name=out=out")
    assert status == 1 and "pass with causal=True" in text
    assert "not used: 'step" in text and "\x1b" not in text and "\n::" not in text
    torch.save(tuple(given.values()), "a.pt")
    assert "no entry is named like q among '0', '1', '2', '3'" in check("a.pt").text
    assert check("a.pt", "--causal", *(f"--name={name}={n}" for n, name in enumerate(given))).status == 0
    torch.save([tensors(), given], "a.pt")
    assert "--under PREFIX" in check("a.pt").text and check("a.pt", "--under=1", "--causal").status == 0


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda f: torch.save(tensors() | {"x": Marker()}, f), "loading it would run code"),
        (lambda f: np.savez(f.open("wb"), q=np.array(Marker())), "q is a pickled object"),
        (lambda f: None, "No such file"),
        (lambda f: f.mkdir(), "Is a directory"),
        (lambda f: f.touch(), "is empty"),
        (lambda f: f.write_text("version https://git-lfs"), "is something else"),
        (lambda f: np.save(f.open("wb"), np.ones(3)), "holds one array"),
        (lambda f: (save_file(tensors(), f), f.write_bytes(f.read_bytes()[:-9])), "cannot be read"),
        (lambda f: (torch.save(tensors(), f), f.write_bytes(f.read_bytes()[:999])), "cannot be read"),
        (lambda f: torch.save(tensors() | {"out": None}, f), "or run a kernel with --backend"),
        (lambda f: torch.save(tensors() | {"window_size": 4}, f), "may count the query's own key or not"),
        (lambda f: torch.save(tensors() | {"scale": "1/8"}, f), "scale takes a finite number"),
        (lambda f: torch.save(tensors() | {"k": "text"}, f), "k must be a torch tensor, not str"),
        (lambda f: torch.save(tensors(dtype=torch.float64), f), "say with --dtype"),
        (lambda f: torch.save(tensors(dtype=torch.float32) | {"dtype": torch.float16}, f), "values that fp16 cannot"),
    ],
)
def test_a_file_that_cannot_be_judged_says_why(check, write, words):
    write(Path("dump"))
    assert (checked := check("dump")).status == 2 and words in checked.text and not Path("ran").exists()


def test_a_replayed_failure_is_shrunk_to_a_file_and_a_script(check, write_kernel):
    body = """
    out, lse = right(q, k, v, causal=causal, bias=bias)
    return out * (1 + (q[..., :1] == 7) * (k.shape[1] > 8)), lse"""
    kernel, given = write_kernel(body, "causal, bias"), tensors()
    given["q"][1, 5, 3, 0] = 7
    torch.save(given | {"out": None, "attn_mask": torch.randn(3, 4, 12, 20)}, "a.pt")
    status, text = check("a.pt", "--backend", kernel)
    assert status == 1 and "mine: the kernel is wrong" in text and "shrunk to q=1,kv=9,h=1," in text
    assert load_file("attn-results/a-mine.safetensors")["q"][0, 0, 0, 0] == 7
    assert check("attn-results/a-mine.safetensors").status == 1
    with pytest.raises(AssertionError, match=r"out\[0, 0, \d+\]: expected"):
        runpy.run_path("attn-results/a-mine.py")
    write_kernel("return right(q, k, v, causal=causal, bias=bias)", "causal, bias")
    runpy.run_path("attn-results/a-mine.py")
    assert check("a.pt", "--backend", kernel).status == 0
    assert (checked := check("a.pt", "--backend", kernel, "--softcap=3")).status == 2
    assert "mine: not run; unsupported: takes no softcap" in checked.text


def test_a_replay_takes_the_backward_pass_and_exceptions_too(check, write_kernel):
    body = """
    assert q.shape[1] < 5 or not causal, "too long"
    return right(q, k, 2 * v - v.detach(), causal=causal)"""
    kernel, given = write_kernel(body, "causal", "backward=True"), tensors(dtype=torch.float32)
    torch.save(given | {"dout": given["q"]}, "a.pt")
    status, text = check("a.pt", "--backend", kernel, "--out=small")
    assert status == 1 and "a.pt: the kernel is right" in text and "shrunk to q=1,kv=1,h=1," in text
    with pytest.raises(AssertionError, match=r"dv\["):
        runpy.run_path("small/a-mine.py")
    torch.save(given | {"out": None}, "a.pt")
    status, text = check("a.pt", "--backend", kernel, "--causal")
    assert status == 1 and "`completes` raised: AssertionError: too long" in text and "shrunk to q=5,kv=1," in text
