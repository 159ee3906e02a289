"""ONNX Runtime's operators, called as in calls.py. `kernel` is the CUDA provider's `sdpa_kernel`, or None."""

import os

import torch
import torch.nn.functional as F
from packing import heads_first


def run(kernel, op, inputs, shares_cache=False, **attributes):
    import onnxruntime
    from onnx import helper

    os.environ["ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO"] = "1"  # so that the log shows which CUDA kernel ran
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    feed = {
        name: (x.half() if kernel and x.is_floating_point() else x).contiguous().cpu().numpy()
        for name, x in zip(names, inputs, strict=True)
        if name
    }
    outputs = ["y", "present_k", "present_v"] if op == "GroupQueryAttention" else ["y"]
    node = helper.make_node(op, names, outputs, domain="" if op == "Attention" else "com.microsoft", **attributes)
    ports = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), None) for n, x in feed.items()]
    graph = helper.make_graph([node], "g", ports, [*map(helper.make_empty_tensor_value_info, outputs)])
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
    provider = ("CUDAExecutionProvider", {"sdpa_kernel": kernel}) if kernel else "CPUExecutionProvider"
    session = onnxruntime.InferenceSession(model, providers=[provider], enable_fallback=0)
    if not shares_cache:
        return torch.tensor(session.run(None, feed)[0], device=inputs[0].device)
    binding = session.io_binding()
    caches = {"x3": "present_k", "x4": "present_v"}
    binding.bind_output("y")
    for name in feed.keys() - caches.keys():
        binding.bind_cpu_input(name, feed[name])
    buffers = {name: onnxruntime.OrtValue.ortvalue_from_numpy(feed[name], inputs[0].device.type) for name in caches}
    for name, buffer in buffers.items():
        binding.bind_ortvalue_input(name, buffer)
        binding.bind_ortvalue_output(caches[name], buffer)
    session.run_with_iobinding(binding)
    return torch.tensor(binding.copy_outputs_to_cpu()[0], device=inputs[0].device)


def gqa(shares_cache, kernel, q, k, v, causal=False, scale=None, bias=None, sinks=None):
    earlier = k.shape[1] - q.shape[1]
    total = torch.tensor([k.shape[1]], dtype=torch.int32)
    new = [x.flatten(2) for x in (q, k[:, earlier:], v[:, earlier:])]
    past = [F.pad(x[:, :earlier].transpose(1, 2), (0, 0, 0, q.shape[1] * shares_cache)) for x in (k, v)]
    inputs = [*new, *(x if x.numel() else None for x in past), total - 1, total, None, None, None, bias, sinks]
    options = {"num_heads": q.shape[2], "kv_num_heads": k.shape[2], "causal": int(causal), "scale": scale}
    return run(kernel, "GroupQueryAttention", inputs, shares_cache, **options).view(q.shape), None


def mha(kernel, q, k, v, causal=False, scale=None, bias=None, mask=None):
    inputs = [*(x.flatten(2) for x in (q, k, v)), None, None if mask is None else mask[:, 0].int(), bias]
    out = run(kernel, "MultiHeadAttention", inputs, num_heads=q.shape[2], unidirectional=int(causal), scale=scale)
    return out.view(*q.shape[:3], v.shape[3]), None


def attention(kernel, q, k, v, causal=False, scale=None, bias=None, mask=None):
    inputs = [*heads_first(q, k, v), bias if mask is None else mask]
    return run(kernel, "Attention", inputs, is_causal=int(causal), scale=scale).transpose(1, 2), None
