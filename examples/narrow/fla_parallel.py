"""flash-linear-attention's `parallel_attn`, from `pip install fla-core`."""

from fla.ops.attn import parallel_attn

from attn_conformance import kernel


@kernel(name="fla", dtypes="bf16", head_dims=(64, 128), self_attention=True, always_causal=True, backward=True)
def attend(q, k, v, *, scale, window, sinks):
    size = None if window is None or window[0] is None else window[0] + 1
    return parallel_attn(q, k, v, scale=scale, window_size=size, sink_bias=sinks)
