"""It prints a largest error of 0.000 when V's head dim is 192, and of 0.664 when it is 128."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

node = helper.make_node("MultiHeadAttention", ["q", "k", "v"], ["y"], domain="com.microsoft", num_heads=2)
ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, None) for name in "qkvy"]
opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
model = helper.make_model(helper.make_graph([node], "g", ports[:3], ports[3:]), ir_version=10, opset_imports=opsets)
provider = "CUDAExecutionProvider", {"sdpa_kernel": 2}
session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider])
random = np.random.default_rng(0)
for dv in (192, 128):
    q, k, v = (random.standard_normal((n, 2, d)).astype(np.float16) for n, d in ((20, 192), (70, 192), (70, dv)))
    out = session.run(None, {name: x.reshape(1, len(x), -1) for name, x in zip("qkv", (q, k, v), strict=True)})[0]
    weights = np.exp(np.einsum("qhd,khd->qhk", q.astype(float), k) / 192**0.5)
    expected = np.einsum("qhk,khd->qhd", weights / weights.sum(2, keepdims=True), v)
    error = np.abs(out.reshape(expected.shape) - expected).max()
    print(f"dv={dv}: the largest error is {error:.3f}")
    assert error < 0.01
