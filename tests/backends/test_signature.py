"""Which parameters of a function are keywords, and kernel files as the docs of release 5edd9d2 describe them."""

import pytest

from attn_conformance import Case
from attn_conformance.backends import discovery
from attn_conformance.backends.function import Kernel
from attn_conformance.cases.user_input import InputError

PLAIN = "q=3,kv=8,h=2,d=16,dtype=bf16"
RELEASED_FILE = """\
import functools

import torch.nn.functional as F

from attn_conformance import Backend, Capabilities, Unsupported, kernel, reference_attention


@kernel(
    layout="bhsd",
    device="cpu",
    align="tl",
    dtypes=("fp32", "bf16"),
    backward=lambda case: case.heads == case.kv_heads,
    declines=lambda case: "takes at most 256 keys" if max(case.kv) > 256 else None,
    refuses=lambda error: "No available kernel" in str(error),
)
def limited(q, k, v, *, scale, dropout_p=0.0):
    return F.scaled_dot_product_attention(q, k, v, scale=scale, dropout_p=dropout_p)


def attend(q, k, v, *, causal, tile, chunks=2):
    if k.shape[1] > 256:
        raise Unsupported("too long")
    out, lse = reference_attention(q, k, v, causal=causal)
    return out.to(q.dtype), lse.float()


kernel(functools.partial(attend, tile=64), name="tile-64", device="cpu")


class Short(Backend):
    name = "short"
    device = "cpu"
    capabilities = Capabilities(frozenset({"prefill", "noncausal", "causal", "br"}), dtypes=("bf16",))

    def declines(self, case):
        return "takes at most 256 keys" if max(case.kv) > 256 else None

    def differentiates(self, case):
        return True

    def attend(self, tensors, options):
        out, lse = reference_attention(*tensors, causal=options["causal"])
        return out.bfloat16(), lse.float()
"""


@pytest.fixture
def released(tmp_path):
    path = tmp_path / "released.py"
    path.write_text(RELEASED_FILE)
    return str(path)


def test_a_kernel_file_of_the_last_release_is_judged(released, judge_cases):
    long = "q=3,kv=300,h=2,d=16,dtype=bf16"
    dropout = f"{PLAIN},dropout=0.25"
    finished = judge_cases(released, [PLAIN, long, dropout], "--clause=completes")
    outcomes = {(verdict.backend, verdict.case): verdict.outcome for verdict in finished.run.verdicts}
    assert finished.status == 0
    for name in ("limited", "tile-64", "short"):
        assert (outcomes[name, PLAIN], outcomes[name, long]) == ("pass", "unsupported")
    assert outcomes["limited", dropout] == "pass"


def test_any_backend_can_be_tried_under_other_options(released):
    for backend in discovery.load(released):
        other = backend.with_options(align="tl", layout="bhsd", backward=False)
        assert other.capabilities.features & {"br", "tl"} == {"tl"} and other.layout == "bhsd"
        assert not other.differentiates(Case.parse(PLAIN))
    assert backend.differentiates(Case.parse(PLAIN)) and "br" in backend.capabilities.features


@pytest.mark.parametrize(
    ("function", "feature", "when_off"),
    [
        (lambda q, k, v, dropout_p=0.0: dropout_p, "dropout", 0.0),
        (lambda q, k, v, dropout_p=None: dropout_p, "dropout", None),
        (lambda q, k, v, chunk=-1: chunk, "chunk", -1),
        (lambda q, k, v, k_scale, q_scale=1.0: q_scale, "fp8-q", 1.0),
    ],
)
def test_a_default_that_turns_a_keyword_off_is_kept_while_it_is_off(function, feature, when_off):
    made = Kernel(function=function)
    assert feature in made.capabilities.features
    assert made.attend([None] * 3, dict.fromkeys(made.keywords)) == when_off
    assert made.attend([None] * 3, dict.fromkeys(made.keywords, 7)) == 7


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda q, k, v, chunk=64: q, "chunk is a keyword of the suite, and its default of 64 does not turn it off"),
        (lambda q, k, v, indices=(1, 2): q, "indices is a keyword of the suite"),
        (lambda q, k, v, q_scale=1.0: q, "q_scale needs the keyword k_scale too"),
        (lambda q, k, v, rotary_cos=None: q, "rotary_cos needs the keyword rotary_sin too"),
        (lambda q, k, v, k_new=None: q, 'k_new needs layout="paged"'),
    ],
)
def test_a_clash_of_names_says_what_to_do(function, words):
    with pytest.raises(InputError, match=f"{words}.*give it another name"):
        Kernel(function=function)
