"""Experiments on the kernels that round to 8 bits, and on the CPU runtimes."""

import ctypes
import math
from unittest import mock

import torch
import torch.nn.functional as F
from bench import far_from, textbook


def _error(got, want):
    """The RMS error, as a share of the right value."""
    return float((got.double() - want).norm() / want.norm())


def _call_on_copies(b, *inputs, **options):
    return b.call(*(x.clone() for x in inputs), **options)[0]


def padding_attended(b):
    whole = b.qkv(20, 128)
    control = _error(_call_on_copies(b, *whole), textbook(*whole)[0])
    q, k, v = b.qkv(20, 70)
    k -= k.mean(1, keepdim=True)  # so that smoothing changes nothing
    out = _call_on_copies(b, q, k, v)
    seen = _error(out, textbook(q, k, v)[0])
    as_padded = _error(out, textbook(q, *(F.pad(x, (0, 0, 0, 0, 0, 58)) for x in (k, v)))[0])
    words = f"off by {seen:.0%} on 70 keys, {control:.1%} on 128, and {as_padded:.1%} from attending to 58 zeros too"
    return seen > 0.2 and max(control, as_padded) < 0.03, words


def k_modified(b):
    q, k, v = b.qkv(64, 64)
    before = k.clone()
    b.call(q, k, v)
    return far_from(k, before, by=0)


def _empty_before_nan(shape, *, dtype, device):
    count = math.prod(map(int, shape))
    memory = torch.full((count + 256,), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)
    return memory[:count].view(*map(int, shape))


def causal_scale_overread(b):
    """37 keys have one scale for each head, and the causal kernel reads two."""
    counts = []
    for length in (128, 37):
        inputs = b.qkv(length, length)
        with mock.patch("torch.empty", _empty_before_nan):
            counts.append(int(b.call(*inputs, causal=True)[0].isnan().sum()))
    return counts[1] > 0 == counts[
        0
    ], f"with NaN after each tensor, {counts[1]} NaN on 37 tokens and {counts[0]} on 128"


def values_summed_in_fp16(b):
    """With Q = 0 the output is the mean of V, which is all ones."""
    means = []
    for queries, d in ((64, 128), (63, 128), (64, 1)):
        q, k, v = b.qkv(queries, 4096, d=d)
        means.append(float(b.call(q * 0, k, v * 0 + 1)[0].mean()))
    words = "out {:.3f} on 64 queries, {:.3f} on 63, and {:.3f} at head dim 1".format(*means)
    return abs(means[0] - 1) < 0.01 and max(means[1:]) < 0.6, words


def zero_scale_is_default(b):
    inputs = b.qkv(20, 70)
    control = _error(b.call(*inputs, scale=0.25)[0], textbook(*inputs, scale=0.25)[0])
    out = b.call(*inputs, scale=0.0)[0]
    seen = _error(out, textbook(*inputs, scale=0)[0])
    as_default = _error(out, textbook(*inputs)[0])
    return seen > 0.2 and max(control, as_default) < 0.01, f"off by {seen:.0%}, and {as_default:.2%} from the default"


def mask_row_nan(b):
    out = b.call(*b.qkv(16, 16), **b.hide_first_row(as_bias=False))[0]
    return bool(out[0, 0].isnan().all()), f"out {out[0, 0, 0, 0]}"


def no_keys_output_unwritten(b):
    inputs = b.qkv(5, 0)
    ctypes.CDLL(None).mallopt(-6, 0xAA)  # M_PERTURB: malloc fills what it hands out with the bytes 0x55
    out = b.call(*inputs)[0].contiguous()
    return bool((out.view(torch.uint8) == 0x55).all()), f"out {out.flatten()[0]}"


def softcap_uncovers_padding(b):
    """Every logit is at the cap's floor, so the output is the mean of V, which is all ones."""
    means = []
    for keys in (64, 33):
        q, k, v = (torch.ones_like(x) for x in b.qkv(70, keys))
        means.append(float(b.call(-8 * q, 8 * k, v, softcap=30)[0].mean()))
    return abs(means[0] - 1) < 0.01 and means[1] < 0.6, f"out {means[1]:.3f} on 33 keys and {means[0]:.3f} on 64"


def scale_of_0_or_less_wrong_in_fp8(b):
    inputs = [x.to(torch.float8_e4m3fn).float() for x in b.qkv(20, 70)]
    errors = [
        _error(b.call(*inputs, scale=scale)[0], textbook(*inputs, scale=scale)[0]) for scale in (0.25, -0.25, 0.0)
    ]
    words = "off by {:.0%} at a scale of 0.25, {:.0%} at -0.25 and {:.0%} at 0".format(*errors)
    return errors[0] < 0.1 and errors[1] > 0.5 and math.isnan(errors[2]), words


def fp32_bias_misread(b):
    inputs = b.qkv(64, 64)
    bias = torch.randn(1, 2, 64, 64, device=b.device).to(b.dtype)
    want = textbook(*inputs, extra=lambda ahead: bias)[0]
    control, seen = (_error(b.call(*inputs, bias=given)[0], want) for given in (bias, bias.float()))
    return control < 0.02 and not seen < 0.2, f"off by {seen:.0%}, and by {control:.1%} with the same bias in bf16"
