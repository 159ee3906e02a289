"""The sink weighs as much as all keys together and V is all ones, so the output must be 0.5. It prints 0.333, as if
each of two splits counted the sink. With 8 tokens, which are not split, it prints 0.500.
"""

import numpy as np
import onnxruntime
from onnx import helper

kernel, n = 1, 257  # the flash kernel, and enough tokens to be split
zeros = np.zeros((1, n, 64), np.float16)  # every logit is 0, so each of the last query's n keys weighs 1
feed = {"q": zeros, "k": zeros, "v": zeros + 1, "sink": np.log([n]).astype(np.float16)}
feed |= {"last": np.array([n - 1], np.int32), "total": np.array([n], np.int32)}
inputs, outputs = ["q", "k", "v", "", "", "last", "total", "", "", "", "", "sink"], ["y", "present_k", "present_v"]
node = helper.make_node("GroupQueryAttention", inputs, outputs, domain="com.microsoft", num_heads=1, kv_num_heads=1)
ports = [
    helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None) for name, x in feed.items()
]
graph = helper.make_graph([node], "g", ports, [*map(helper.make_empty_tensor_value_info, outputs)])
opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
model = helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
session = onnxruntime.InferenceSession(model, providers=[("CUDAExecutionProvider", {"sdpa_kernel": kernel})])
last = float(session.run(["y"], feed)[0][0, -1, 0])
print(f"{last:.3f}")
assert abs(last - 0.5) < 0.01, "the sink weighs as much as all keys together, so the output must be 0.5"
