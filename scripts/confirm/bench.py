"""What the experiments in faults/ share. Each takes a `Bench`, and returns whether it saw its fault and what it saw."""

import math

import torch


class Bench:
    """Random inputs for one entry point, and the textbook answer."""

    def __init__(self, name, device, call):
        self.name = name
        self.device = device
        self.call = call
        self.dtype = torch.float32 if device == "cpu" else torch.bfloat16
        torch.manual_seed(0)

    def qkv(self, sq, sk, batch=1, d=128, grad=False, heads=(2, 2)):
        shapes = [(batch, sq, heads[0], d), *[(batch, sk, heads[1], d)] * 2]
        return [torch.randn(shape).to(self.device, self.dtype).requires_grad_(grad) for shape in shapes]

    def hide_first_row(self, as_bias):
        keep = (torch.arange(16, device=self.device) > 0).view(1, 1, 16, 1).repeat(1, 2 if as_bias else 1, 1, 16)
        return {"bias": keep.float().log().to(self.dtype)} if as_bias else {"mask": keep}

    def sinks(self, value):
        return torch.full((2,), float(value), device=self.device)

    def dirty(self, value):
        """Leaves `value` in the blocks that the allocator will hand out next."""
        return [torch.full((2**n,), value, device=self.device) for n in range(5, 21) for _ in range(8)] and None


def textbook(q, k, v, left=math.inf, right=math.inf, scale=None, extra=0):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    ahead = j - i[:, None] - (len(j) - len(i))
    logits = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale) + (extra(ahead) if extra else 0)
    logits = logits.masked_fill((ahead > right) | (ahead < -left), -math.inf)
    return (logits.softmax(3).nan_to_num(0) @ v).transpose(1, 2), logits.logsumexp(3)


def far_from(got, want, by=0.1):
    gap = (got.double().cpu() - want.cpu()).abs().nan_to_num(math.inf).max().item()
    return gap > by, f"off by {gap:.3g}"


def lse_is(lse, test):
    return bool(test(lse).all()), f"LSE {lse.flatten()[0].item():.6g}"


def raises(action, words):
    try:
        action()
        if torch.cuda.is_initialized():
            torch.ones(1, device="cuda")  # a launch that failed unchecked is reported by the next one
            torch.cuda.synchronize()
    except Exception as error:
        return any(word in str(error) for word in words), " ".join(str(error).split())[:90]
    return False, "no exception"
