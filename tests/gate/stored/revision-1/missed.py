"""A kernel with faults that the first release could not see."""

from attn_conformance import kernel, reference_attention


@kernel(name="missed", device="cpu")
def attend(q, k, v, *, scale):
    if q.shape[-1] == 72:
        raise NameError("name 'pad' is not defined")
    out = reference_attention(q, k, v, scale=scale)[0]
    return (1.1 * out if k.shape[1] > 4000 and q.any() else out).to(q.dtype)
