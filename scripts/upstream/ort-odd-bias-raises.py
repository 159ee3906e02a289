"""The first two calls run. The third raises, after the kernel has printed `attn_bias is not correctly aligned`."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

node = helper.make_node("MultiHeadAttention", [*"qkv", "", "", "b"], ["y"], domain="com.microsoft", num_heads=2)
ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, None) for name in "qkvby"]
opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
model = helper.make_model(helper.make_graph([node], "g", ports[:4], ports[4:]), ir_version=10, opset_imports=opsets)
provider = "CUDAExecutionProvider", {"sdpa_kernel": 2}
session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider], enable_fallback=0)
for queries, keys in ((40, 16), (41, 9), (40, 9)):
    q, k = (np.ones((1, n, 128), np.float16) for n in (queries, keys))
    session.run(None, {"q": q, "k": k, "v": k, "b": np.zeros((1, 2, queries, keys), np.float16)})
    print(f"{queries} queries and {keys} keys run")
