"""All keys weigh the same, and key j has the value j. The last of 8 tokens should see keys 4 to 7, which give 5.5.
It prints `EXTEND 5.5` and `DECODE 6.0`. It also shows the fault without a GPU, if `TRITON_INTERPRET=1` is set.
"""

import torch
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.test.kits.attention_unittest.attention_methods import dense_attention as kit

device = "cuda" if torch.cuda.is_available() else "cpu"
window = 4 - 1  # as SGLang's models hand on a sliding_window of 4
sizes = {"num_heads": 1, "num_kv_heads": 1, "head_dim": 64}
model = kit.TinyModelConfig(**sizes, hidden_size=64, context_len=64, sliding_window_size=window)
layer = RadixAttention(**sizes, scaling=1.0, layer_id=0, sliding_window_size=window)
v = torch.arange(8, dtype=torch.float16, device=device)[:, None].repeat(1, 64)
runner = None
for mode, start in ((ForwardMode.EXTEND, 0), (ForwardMode.DECODE, 7)):
    case = kit.DenseAttentionCase("", "triton", mode, 1, 1, 1, (start,), (8 - start,), window)
    runner = runner or kit.MockModelRunner(
        case=case, model_config=model, dtype=v.dtype, device=device, max_context_len=64, head_dim=64
    )
    backend = TritonAttnBackend(runner)
    batch = kit._make_forward_batch(case, runner, max_context_len=64, device=device)
    with forward_context(ForwardContext(attn_backend=backend)):
        backend.init_forward_metadata(batch)
        last = layer(0 * v[start:], 0 * v[start:], v[start:], batch)[-1, 0].item()
    print(mode.name, last)
assert last == 5.5, "a decode step must see the same keys as a prefill"
