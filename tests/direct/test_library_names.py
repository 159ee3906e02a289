"""Other libraries' names, in a file and in a watched call: a kernel that honours one is right, and else wrong."""

import math

import pytest
import torch

from attn_conformance import reference_attention, watch

GENERATOR = torch.Generator().manual_seed(0)
Q, K, V = (torch.randn(2, n, heads, 16, generator=GENERATOR).bfloat16() for n, heads in ((5, 4), (9, 2), (9, 2)))
SINKS = torch.tensor([0.5, 1.0, 2.0, 3.0])
BIAS = torch.randn(5, 9, generator=GENERATOR)
REAL = torch.arange(9) < torch.tensor([[9], [4]])
REAL_QUERIES = torch.arange(5) < torch.tensor([[5], [3]])
PADDED = {"mask": REAL[:, None, None]}
ADDITIVE = torch.zeros(2, 9).masked_fill(~REAL, -math.inf)

# What a library calls it, and what that means.
NAMES = [
    ({"window_size_left": 2, "window_size_right": -1}, {"window": (2, None)}),
    ({"window_size_left": 2, "window_size_right": 1}, {"window": (2, 1)}),
    ({"window_right": 0}, {"window": (None, 0)}),
    ({"window_left": 1, "window_right": 2}, {"window": (1, 2)}),
    ({"sliding_window": 3, "causal": True}, {"window": (2, None), "causal": True}),
    ({"sliding_window_size": 3}, {"window": (3, None)}),
    ({"local_window_size": 2}, {"window": (2, 2), "align": "tl"}),
    ({"diagonal_band_left_bound": 3, "diagonal_band_right_bound": 0}, {"window": (2, 0), "align": "tl"}),
    ({"diagonal_band_right_bound": 0, "diagonal_alignment": "BOTTOM_RIGHT"}, {"causal": True}),
    ({"is_causal": True}, {"causal": True, "align": "tl"}),
    ({"is_causal": True, "softmax_scale": 0.5}, {"causal": True, "scale": 0.5}),
    ({"use_causal_mask": True, "attn_scale": 0.5}, {"causal": True, "align": "tl", "scale": 0.5}),
    ({"use_causal_mask": False, "use_causal_mask_bottom_right": True}, {"causal": True}),
    ({"custom_mask_type": 1}, {"causal": True, "align": "tl"}),
    ({"s_aux": SINKS}, {"sinks": SINKS}),
    ({"sink_token": SINKS.view(1, 4, 1, 1)}, {"sinks": SINKS}),
    ({"attn_logit_softcapping": 0.5, "attention_chunk": 0}, {"softcap": 0.5}),
    ({"attention_chunk": 3}, {"chunk": 3}),
    ({"key_padding_mask": REAL}, PADDED),
    ({"key_padding_mask": ~REAL}, PADDED),
    ({"key_padding_mask": ADDITIVE}, PADDED),
    ({"src_key_padding_mask": ~REAL, "attn_mask": BIAS}, PADDED | {"bias": BIAS}),
    ({"attention_mask": REAL.long()}, PADDED),
    ({"attention_mask": REAL.float()}, PADDED),
    ({"attention_mask": ADDITIVE[:, None, None], "position_bias": BIAS}, PADDED | {"bias": BIAS}),
    ({"custom_mask": BIAS > -0.5, "causal": True}, {"mask": BIAS > -0.5}),
    (
        {"key_value_seq_lengths": REAL.sum(1), "query_seq_lengths": REAL_QUERIES.sum(1)},
        {"mask": REAL[:, None, None] & REAL_QUERIES[:, None, :, None]},
    ),
]


def output(**meaning):
    return reference_attention(Q, K, V, **meaning)[0].bfloat16()


@pytest.fixture
def check_call(check):
    def save_and_check(out, entries, *flags):
        torch.save({"q": Q, "k": K, "v": V, "out": out} | entries, "call.pt")
        return check("call.pt", *flags)

    return save_and_check


def watched(out, arguments, **keywords):
    def attend(q, k, v, **arguments):
        return out

    with watch(attend, **keywords) as seen:
        attend(Q, K, V)  # so that some call is always judged
        attend(Q, K, V, **arguments)
    return seen


@pytest.mark.parametrize(("theirs", "meaning"), NAMES, ids=lambda names: ",".join(names))
def test_a_name_means_what_its_library_means(check_call, theirs, meaning):
    status, text = check_call(output(**meaning), theirs)
    assert status == 0 and "not used" not in text, text
    assert check_call(output(), theirs).status == 1
    assert watched(output(**meaning), theirs)[1].status == "right"
    assert watched(output(), theirs)[1].status == "wrong"


@pytest.mark.parametrize(
    ("theirs", "meaning", "flag"),
    [
        ({"is_causal": True}, {"causal": True}, "--align br"),
        ({"sliding_window": 3}, {"window": (3, 3)}, "--window 3:3"),
        ({"key_padding_mask": REAL[1:]}, {"mask": REAL[1]}, "--name valid_keys=key_padding_mask"),
    ],
)
def test_the_other_meaning_of_a_name_is_neither_blamed_nor_passed(check_call, theirs, meaning, flag):
    status, text = check_call(output(**meaning), theirs)
    assert status == 2 and flag in text
    assert check_call(output(**meaning), theirs, *flag.split()).status == 0
    assert "it is right only if" in str(watched(output(**meaning), theirs))


@pytest.mark.parametrize(
    "entry",
    [
        {"temperature": 2.0},
        {"block_mask": REAL},
        {"my_gradient": Q},
        {"pos_encoding_mode": "ALIBI"},
        {"attn_mask_type": "causal"},
        {"use_alibi_mask": True},
        {"lookback_window": 0},
        {"lookahead": 0},
        {"q_offset": 0},
        {"diagonal": -1},
        {"bidirectional": False},
        {"non_causal": False},
        {"pattern": "sliding"},
        {"score_fn": "sigmoid"},
        {"kv_len": 7},
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1]])},
    ],
    ids=lambda entry: next(iter(entry)),
)
def test_what_is_not_understood_stops_the_check_unless_the_result_is_nan(check_call, entry):
    (name,) = entry
    for out in (output(), 2 * output()):
        status, text = check_call(out, entry)
        assert status == 2 and name in text and "--ignore" in text
    assert check_call(output(), entry, "--ignore", name).status == 0
    assert check_call(output() * math.nan, entry).status == 1

    seen = watched(output(), entry)
    assert not seen.ok and f"ignore=['{name}']" in str(seen)
    assert watched(output(), entry, ignore=[name]).ok
    assert watched(output() * math.nan, entry)[1].verdicts["output"].diagnosis == "nan"


def test_what_cannot_change_the_answer_stops_nothing(check_call):
    idle = {"num_splits": 4, "layer_idx": 3, "BLOCK_M": 64, "deterministic": True, "return_lse": False, "num_heads": 4}
    idle |= {"global_step": 7, "note": "a causal bug?", "use_alibi_mask": False, "kv_layout": "NHD", "out_ref": Q}
    idle |= {"position_ids": torch.arange(5)[None], "max_seqlen": 4096, "author": "me"}
    status, text = check_call(output(), idle)
    assert status == 0 and "not used: 'num_splits'" in text
    assert watched(output(), idle).ok
    assert [result.status for result in watched(2 * output(), idle)] == ["wrong", "wrong"]


def test_a_default_that_makes_a_variant_is_not_held_against_the_function():
    def local(q, k, v, local_window=2, tile=64, rescale_threshold=8.0, use_alibi_mask=False):
        return output(window=(local_window, None))

    with pytest.warns(UserWarning, match="not judged"), watch(local) as seen:
        local(Q, K, V)
    assert not seen.ok and "ignore=['local_window']" in str(seen)
    assert len(seen) == 0


def test_two_names_that_disagree_stop_the_check(check_call):
    for entries in ({"scale": 0.25, "sm_scale": 0.5}, {"window_size": (2, 0), "window_left": 3}):
        status, text = check_call(output(), entries)
        assert status == 2 and "is ambiguous" in text


@pytest.mark.parametrize(
    ("name", "align"), [("LowerTriangularMask", "tl"), ("LowerTriangularFromBottomRightMask", "br")]
)
def test_the_causal_masks_of_xformers(name, align):
    arguments = {"attn_bias": type(name, (), {})(), "p": 0.0, "max_seqlen_q": 5}
    assert watched(output(causal=True, align=align), arguments)[1].status == "right"
    assert watched(output(), arguments)[1].status == "wrong"


def test_a_call_on_a_cache_as_flash_attn_makes_it():
    def with_kvcache(q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, num_splits=0):
        out, lse = reference_attention(q, k_cache, v_cache, **PADDED)
        return out.bfloat16(), lse.float()

    with watch(with_kvcache) as seen:
        with_kvcache(Q, K, V, cache_seqlens=REAL.sum(1), num_splits=2)
        with_kvcache(Q, K, V, cache_seqlens=REAL.sum(1) - 1)
        with_kvcache(Q, K, V, K[:, :5], V[:, :5], cache_seqlens=REAL.sum(1))
    assert [result.status for result in seen] == ["right", "wrong"] and "what k or v means is not known" in str(seen)
