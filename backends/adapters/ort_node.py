"""Runs one operator of ONNX Runtime, on the kernel that was asked for. Repro scripts copy all of this."""

import os
import re
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.base import Unsupported


def only_on(sdpa_kernel: int, run: Callable[[], Any]) -> Any:
    """`sdpa_kernel` cannot turn the unfused kernel off. The provider prints which kernel it took, from C++."""
    os.environ["ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO"] = "1"
    wanted = {1: "FLASH_ATTENTION", 2: "EFFICIENT_ATTENTION"}[sdpa_kernel]
    stdout = os.dup(1)
    failure = None
    with tempfile.TemporaryFile("w+", errors="replace") as printed:
        os.dup2(printed.fileno(), 1)
        try:
            result = run()
        except Exception as error:
            failure = error
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        printed.seek(0)
        taken = set(re.findall(r"SdpaKernel=(\w+)", printed.read()))
    if others := taken - {wanted}:
        raise Unsupported(f"the provider gives this call to {min(others)}")
    if "fallback to CPU EP has been explicitly disabled" in str(failure):
        raise Unsupported("the provider has no kernel for this version of the operator")
    if failure:
        raise failure
    if not taken:
        raise Unsupported("the provider did not say which kernel it took")
    return result


def run_node(
    op: str, inputs: dict[str, Any], opset: int, sdpa_kernel: int | None, in_place: bool = False, **attributes: Any
) -> Tensor:
    """Runs a graph of one node. An input of None is left out, and so is an attribute.

    With `in_place`, the past and the present share their buffers, which are then copied back to the past's tensors.
    """
    import onnxruntime
    from onnx import helper

    if any(x is not None and x.dtype == torch.bfloat16 for x in inputs.values()):
        raise Unsupported("its inputs go through NumPy, which has no bf16")
    feed = {name: x.contiguous().cpu().numpy() for name, x in inputs.items() if x is not None}
    # Inputs go by position: one that is left out has an empty name, and those at the end are dropped.
    positions = [name if name in feed else "" for name in inputs]
    while not positions[-1]:
        positions.pop()
    node = helper.make_node(
        op,
        positions,
        ["y"] if "nonpad_kv_seqlen" in feed else ["y", "pk", "pv"],
        domain="" if op == "Attention" else "com.microsoft",
        **attributes,
    )
    given = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), None) for n, x in feed.items()]
    model = helper.make_model(
        helper.make_graph([node], op, given, [helper.make_empty_tensor_value_info(name) for name in node.output]),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if sdpa_kernel:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider = ("CUDAExecutionProvider", {"sdpa_kernel": sdpa_kernel}) if sdpa_kernel else "CPUExecutionProvider"

    def run() -> Any:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, [provider], enable_fallback=0)
        if not in_place:
            return session.run(None, feed)[0]
        binding = session.io_binding()
        caches = {"past_k": "pk", "past_v": "pv"}
        binding.bind_output("y")
        for name in feed.keys() - caches.keys():
            binding.bind_cpu_input(name, feed[name])
        buffers = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(feed[name], inputs["q"].device.type) for name in caches
        }
        for name, buffer in buffers.items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(caches[name], buffer)
        session.run_with_iobinding(binding)
        for name, buffer in buffers.items():
            inputs[name].copy_(torch.from_numpy(buffer.numpy()))
        return binding.copy_outputs_to_cpu()[0]

    return torch.from_numpy(only_on(sdpa_kernel, run) if sdpa_kernel else run()).to(inputs["q"].device)
