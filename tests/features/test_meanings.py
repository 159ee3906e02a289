"""The oracle on fp8 scales, lists of keys, rotary embedding and dropout, against definitions written another way."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attn_conformance import reference_attention

GENERATOR = torch.Generator().manual_seed(0)
Q, K, V = (torch.randn(2, n, h, 8, dtype=torch.float64, generator=GENERATOR) for n, h in ((3, 4), (7, 2), (7, 2)))
ANGLES = torch.rand(9, 3, dtype=torch.float64, generator=GENERATOR) * 6
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
KEPT = torch.rand(2, 4, 3, 7, generator=GENERATOR) > 0.25
LISTS = torch.tensor([[[6, 0, -1], [-1, -1, -1], [-1, 7, 2]]]).expand(2, -1, -1)
SCALES = {"q_scale": 0.3, "k_scale": torch.tensor([0.5, 1.75]), "v_scale": 3.0, "out_scale": 0.2}


def plain(q, k, v, **keywords):
    return sdpa(*(x.transpose(1, 2) for x in (q, k, v)), enable_gqa=True, **keywords).transpose(1, 2)


def test_scales_dequantise_the_inputs_and_quantise_the_output():
    right = plain(Q * 0.3, K * SCALES["k_scale"][:, None], V * 3) / 0.2
    torch.testing.assert_close(reference_attention(Q, K, V, **SCALES)[0], right)


def test_a_query_sees_the_keys_that_it_lists():
    out, lse = reference_attention(Q, K, V, indices=LISTS)
    torch.testing.assert_close(out[:, :1], plain(Q[:, :1], K[:, [0, 6]], V[:, [0, 6]]))
    assert not out[:, 1].any() and lse[..., 1].isneginf().all()
    torch.testing.assert_close(out[:, 2], V[:, 2].repeat_interleave(2, 1))


@pytest.mark.parametrize(
    ("interleaved", "real", "imaginary"), [(True, [0, 2, 4], [1, 3, 5]), (False, [0, 1, 2], [3, 4, 5])]
)
@pytest.mark.parametrize("align", ["br", "tl"])
def test_rotary_embedding_is_a_product_of_complex_numbers(interleaved, real, imaginary, align):
    q, k = Q.clone(), K.clone()
    for x in (q, k[:, 4:]):
        turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * ANGLES[4:7, None]).exp()
        x[..., real], x[..., imaginary] = turned.real, turned.imag
    out, _ = reference_attention(Q, K, V, **ROTARY, rotary_interleaved=interleaved, align=align)
    torch.testing.assert_close(out, plain(q, k, V))


def test_dropout_thins_the_probabilities_and_leaves_the_lse():
    out, lse = reference_attention(Q, K, V, dropout_p=0.25, dropout_mask=KEPT)
    k, v = (x.repeat_interleave(2, 2) for x in (K, V))
    weights = (torch.einsum("bqhd,bkhd->bhqk", Q, k) / math.sqrt(8)).softmax(3) * KEPT / 0.75
    torch.testing.assert_close(out, torch.einsum("bhqk,bkhd->bqhd", weights, v))
    assert torch.equal(lse, reference_attention(Q, K, V)[1])


TOGETHER = {**SCALES, **ROTARY, "indices": LISTS, "dropout_p": 0.25, "dropout_mask": KEPT, "softcap": 2.0}


def test_gradients_with_every_feature_at_once():
    leaves = [x.clone().requires_grad_() for x in (Q, K, V, ANGLES[0, :1].repeat(4), K[:1, None, :, 0, 0])]

    def attend(q, k, v, sinks, bias):
        return reference_attention(q, k, v, sinks=sinks, bias=bias, **TOGETHER)

    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True)


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"k_scale": torch.ones(4)}, "one for each KV head"),
        ({"out_scale": 0}, "other than 0"),
        ({"indices": LISTS.float()}, "int32 or int64"),
        ({"indices": LISTS[0]}, r"must be \[B, Sq, K\]"),
        ({"indices": LISTS.clamp(min=0)}, r"indices\[0, 0\] lists key 0 twice"),
        ({"rotary_cos": ANGLES}, "needs rotary_cos and rotary_sin"),
        ({"rotary_interleaved": True}, "needs rotary_cos and rotary_sin"),
        (dict.fromkeys(ROTARY, ANGLES[:6]), "too few for 7 keys"),
        (dict.fromkeys(ROTARY, ANGLES.repeat(1, 2)), "one for each pair"),
        ({"dropout_p": 0.5}, "without dropout_mask"),
        ({"dropout_p": 1.0, "dropout_mask": KEPT}, "not including 1"),
        ({"dropout_p": 0.5, "dropout_mask": KEPT.float()}, "must be bool"),
        ({"dropout_mask": KEPT}, "needs dropout_p"),
    ],
)
def test_a_value_that_means_nothing_is_refused(keywords, said):
    with pytest.raises(ValueError, match=said):
        reference_attention(Q, K, V, **keywords)
