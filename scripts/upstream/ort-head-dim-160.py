"""V is all ones, so the output must be too. It prints `{128: 0.0, 160: 1.0, 192: 0.0}`, the error at each head dim."""

import numpy as np
import onnxruntime
from onnx import helper

n, errors = 70, {}
for d in (128, 160, 192):
    zeros = np.zeros((1, n, 2 * d), np.float16)  # V is all ones, so the output must be too
    past = np.zeros((1, 2, 50, d), np.float16)
    feed = {"q": zeros[:, 50:], "k": zeros[:, 50:], "v": zeros[:, 50:] + 1, "past_k": past, "past_v": past + 1}
    feed |= {"last": np.array([n - 1], np.int32), "total": np.array([n], np.int32)}
    outputs = ["y", "present_k", "present_v"]
    node = helper.make_node("GroupQueryAttention", feed, outputs, domain="com.microsoft", num_heads=2, kv_num_heads=2)
    ports = [helper.make_tensor_value_info(x, helper.np_dtype_to_tensor_dtype(feed[x].dtype), None) for x in feed]
    graph = helper.make_graph([node], "g", ports, [*map(helper.make_empty_tensor_value_info, outputs)])
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=[("CUDAExecutionProvider", {"sdpa_kernel": 1})])
    errors[d] = float(np.abs(session.run(["y"], feed)[0] - 1).max())
print(errors)
assert max(errors.values()) < 0.01
