"""The last query sees only the first key, whose value is 1. It prints `{64000: 1.0, 66000: 0.0}`, that query's output
at each length. The mask takes 9 GB.
"""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

names = ["q", "k", "v", "mask", "y"]
ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, None) for name in names]
graph = helper.make_graph([helper.make_node("Attention", names[:4], ["y"])], "g", ports[:4], ports[4:])
model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 23)])
provider = "CUDAExecutionProvider", {"sdpa_kernel": 2}
outputs = {}
for n in (64000, 66000):
    q, v = np.zeros((2, 1, 1, n, 64), np.float16)
    v[..., 0, :] = 1
    mask = np.zeros((1, 1, n, n), np.float16)
    mask[..., -1, 1:] = -np.inf
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider])
    outputs[n] = round(float(session.run(None, {"q": q, "k": q, "v": v, "mask": mask})[0][0, 0, -1, 0]), 3)
print(outputs)
assert set(outputs.values()) == {1}
