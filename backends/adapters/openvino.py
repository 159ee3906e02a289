"""OpenVINO's `ScaledDotProductAttention` on the CPU. The graph decides which of the plugin's two kernels runs.

Alone, the operation becomes a fused subgraph of generated code. Behind a KV cache that is kept as the model's state, as
in an exported language model, it becomes a kernel of its own. Each row checks the compiled graph for its kernel.
"""

import os
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attn_conformance.backends.adapters.translations import every_score, more_queries_than_keys
from attn_conformance.backends.base import About, Library, Unsupported
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case

OPENVINO = Library(
    "openvino",
    "openvino",
    ("openvino",),
    "pip install openvino",
    environment=(("OPENVINO_TELEMETRY_OPTOUT", "1"),),  # or importing it reports to its makers
)


def openvino_module() -> Any:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # for a script
    import openvino

    return openvino


def openvino_cache(new: Any, name: str, beams: Any, group: int) -> tuple[Any, Any]:
    """The pattern that the plugin fuses: the keys or values to attend to, and the node that stores them."""
    ov = openvino_module()
    ops = ov.opset13
    info = ov.op.util.VariableInfo()
    info.data_shape = new.get_partial_shape()
    info.data_type = ov.Type.f32
    info.variable_id = name
    state = ov.op.util.Variable(info)
    heads, width = (new.get_partial_shape()[axis].get_length() for axis in (1, 3))
    no_keys = ops.concat([ops.shape_of(beams), np.array([heads, 0, width])], 0)
    past = ops.read_value(ops.broadcast(ops.constant(np.float32(0)), no_keys), state)
    whole = ops.concat([ops.gather(past, beams, 0), new], 2)
    stored = ops.assign(whole, state)
    if group == 1:
        return whole, stored
    repeated = ops.multiply(ops.unsqueeze(whole, 2), np.ones((1, 1, group, 1, 1), np.float32))
    return ops.reshape(repeated, [0, heads * group, -1, width], True), stored


@lru_cache(maxsize=64)
def openvino_model(shapes: tuple[tuple[int, ...], ...], causal: bool, mask: Any, sinks: bool, cache: str | None) -> Any:
    """`shapes` are those of Q, K and V, with -1 for a size that may vary. `mask` is its NumPy dtype, or None."""
    ov = openvino_module()
    ops = ov.opset13
    inputs = [ops.parameter(list(shape), np.float32) for shape in shapes]
    operands = list(inputs)
    stores = []
    if cache:
        beams = ops.parameter([-1], np.int32)
        for number, name in enumerate("kv", 1):
            operands[number], stored = openvino_cache(inputs[number], name, beams, shapes[0][1] // shapes[1][1])
            stores.append(stored)
        inputs.append(beams)
    options = [ops.parameter([-1] * 4, mask) if mask else ops.constant(np.float32(0)), ops.parameter([], np.float32)]
    if sinks:
        options.append(ops.parameter([1, -1, 1, 1], np.float32))
    inputs += options if mask else options[1:]
    edges = [node.output(0) for node in (*operands, *options)]
    factory = ov.utils.node_factory.NodeFactory("opset13")
    attention = factory.create("ScaledDotProductAttention", edges, {"causal": causal})

    settings = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": cache or "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = ov.Core().compile_model(ov.Model([ops.result(attention)], stores, inputs), "CPU", settings)
    kinds = {node.get_rt_info()["layerType"].astype(str) for node in compiled.get_runtime_model().get_ordered_ops()}
    is_fused = "ScaledDotProductAttention" in kinds if cache else kinds.isdisjoint(("MatMul", "Softmax"))
    return compiled if is_fused else None


def openvino_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    cache: str | None,
) -> Tensor:
    inputs = [q, k.float(), v.float()]  # it takes new keys in Q's dtype, and stores them in that of its cache
    shapes = tuple((-1, x.shape[1], -1, x.shape[3]) if cache else (-1,) * 4 for x in inputs)
    held = k.shape[2] - q.shape[2] if cache else 0
    past = {"k": inputs[1][:, :, :held], "v": inputs[2][:, :, :held]}
    if cache:
        inputs = [q, *(x[:, :, held:] for x in inputs[1:]), torch.arange(len(q), dtype=torch.int32)]
    added = mask if bias is None else bias.float()
    if cache and added is None:  # the scale comes after the mask, and this kernel cannot read a scalar in its place
        added = q.new_zeros(1, 1, 1, k.shape[2])
    inputs += [x for x in (added, torch.tensor(scale)) if x is not None]
    if sinks is not None:
        inputs.append(sinks.float().view(1, -1, 1, 1))
    mask_dtype = None if added is None else added.numpy().dtype
    compiled = openvino_model(shapes, causal, mask_dtype, sinks is not None, cache)
    if compiled is None:
        raise Unsupported("OpenVINO gives this graph to separate operations")
    request = compiled.create_infer_request()
    for state in request.query_state() if held else ():
        state.state = openvino_module().Tensor(past[state.name].contiguous().numpy())
    return torch.from_numpy(request.infer([x.contiguous().numpy() for x in inputs])[0])


def _in_fp32(case: Case) -> str | None:
    """The adapter would otherwise have to cast them."""
    return None if {case.bias_dtype, case.sinks_dtype} <= {None, "fp32"} else "takes a bias and sinks only in fp32"


def _appends(case: Case) -> str | None:
    return "stores a new key for each query" if more_queries_than_keys(case) else _in_fp32(case)


def _row(name: str, entry_point: str, cache: str | None, **options: Any) -> None:
    kernel(
        partial(openvino_attend, cache=cache),
        name=f"openvino-{name}",
        device="cpu",
        layout="bhsd",
        dtypes="fp32",
        mask_ranks=False,
        lacks=["views"],
        conflicts=(("mask", "bias"), ("mask", "causal"), ("bias", "causal")),
        scratch_bytes=every_score,
        about=About(OPENVINO, f"opset13.scaled_dot_product_attention, {entry_point}"),
        **options,
    )


_row("sdpa", "fused by Snippets", None, align="tl", gqa=False, declines=_in_fp32)
_row("stateful", "with a cache in f32", "f32", declines=_appends)
_row("stateful-f16", "with a cache in f16", "f16", kv_format="fp16", declines=_appends)
