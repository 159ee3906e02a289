"""JAX's Pallas `mha`. Without a GPU it runs under Pallas's interpreter."""

import torch
from jax import numpy as jnp
from jax.experimental.pallas.ops.gpu.attention import mha

from attn_conformance import kernel


@kernel(name="pallas-mha", align="tl", dtypes=("fp16", "bf16"), head_dims=(64,), gqa=False, length_multiple=128)
def attend(q, k, v, *, scale, causal):
    arrays = [jnp.from_dlpack(x.contiguous()) for x in (q, k, v)]
    return torch.from_dlpack(mha(*arrays, None, scale, causal, interpret=not q.is_cuda).block_until_ready()).clone()
