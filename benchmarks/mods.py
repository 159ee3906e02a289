"""Times a check with a `mask_mod` and a `score_mod` beside one with `causal=True`, on the same tensors."""

import time

import torch

from attn_conformance import check_attention, reference_attention

TOKENS = 4096


def _seconds(action, on_gpu):
    """The best of three. On the CPU it is processor time, which other programs disturb less."""
    clock = time.perf_counter if on_gpu else time.process_time
    times = []
    for _ in range(3):
        start = clock()
        assert action().ok
        times.append(clock() - start)
    return min(times)


def main():
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    heads, kv_heads = (32, 8) if on_gpu else (4, 1)
    q = torch.randn(1, TOKENS, heads, 128, device=device).bfloat16()
    k, v = torch.randn(2, 1, TOKENS, kv_heads, 128, device=device).bfloat16()
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
    table = torch.randn(heads, 2 * TOKENS, device=device)
    score_mods = {
        "ALiBi": lambda score, b, h, i, j: score + slopes[h] * (j - i),
        "a table of relative biases": lambda score, b, h, i, j: score + table[h, i - j + TOKENS],
        "a softcap": lambda score, b, h, i, j: 20 * torch.tanh(score / 20),
    }

    def seconds(**keywords):
        out = reference_attention(q, k, v, **keywords)[0].bfloat16()
        return _seconds(lambda: check_attention(out, q, k, v, **keywords), on_gpu)

    causal = seconds(causal=True)
    print(f"a check of {TOKENS:,} tokens and {heads}/{kv_heads} heads on {device}, with causal=True: {causal:.3f} s")
    for name, score_mod in score_mods.items():
        both = seconds(mask_mod=lambda b, h, i, j: j <= i, score_mod=score_mod)
        print(f"  with a causal mask_mod and {name}: {both:.3f} s, {both / causal:.2f} times")


if __name__ == "__main__":
    main()
