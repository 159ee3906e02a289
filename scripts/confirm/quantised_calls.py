"""The kernels on quantised numbers, and the CPU runtimes, called as in calls.py."""

import ctypes
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch
from packing import heads_first, offsets, packed

GGML = Path(
    os.environ.get("GGML_LIBRARY_DIR") or Path(shutil.which("llama-cli") or "/usr/bin/x").resolve().parents[1] / "lib",
    "libggml-cpu.so",
)


def sage(smooth, q, k, v, causal=False, scale=None):
    from sageattention import sageattn

    return sageattn(q, k, v, tensor_layout="NHD", is_causal=causal, sm_scale=scale, smooth_k=smooth), None


def sage_varlen(q, k, v, causal=False, scale=None, lengths=None):
    from sageattention import sageattn_varlen

    out = sageattn_varlen(*packed(q, k, v), *offsets(q, k, lengths), is_causal=causal, sm_scale=scale)
    return out.view(q.shape), None


def cudnn_fp8(q, k, v, causal=False, scale=None, window=None):
    """The inputs are cast with no scale. The output is in fp8 too, times 64."""
    import cudnn

    kinds = cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=kinds.FP8_E4M3, intermediate_data_type=kinds.FLOAT, compute_data_type=kinds.FLOAT
    )
    given = heads_first(*(x if x.itemsize == 1 else x.to(torch.float8_e4m3fn) for x in (q, k, v)))
    given += [torch.full((1, 1, 1, 1), float(x), device="cuda") for x in (1, 1, 1, 1 / 256, 256, 64)]
    ports = [graph.tensor_like(x) for x in given]
    bounds = {"right_bound": 0} if causal else {}
    bounds |= {"left_bound": window[0] + 1, "right_bound": window[1]} if window else {}
    scale = q.shape[3] ** -0.5 if scale is None else scale
    results = graph.sdpa_fp8(*ports, attn_scale=scale, generate_stats=True, **bounds)
    rows = given[0].shape[:3]
    made = [given[0].new_empty(*rows, v.shape[3])]
    made += [torch.zeros(shape, device="cuda") for shape in ((*rows, 1), (1, 1, 1, 1), (1, 1, 1, 1))]
    for port, x in zip(results, made, strict=True):
        port.set_output(True).set_dim(list(x.shape)).set_stride(list(x.stride()))
        port.set_data_type(kinds.FP8_E4M3 if x.itemsize == 1 else kinds.FLOAT)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")
    graph.execute(dict(zip((*ports, *results), (*given, *made), strict=True)), workspace)
    return made[0].float().transpose(1, 2) / 64, made[1][..., 0]


def ggml_version():
    if not GGML.exists():
        return None
    library = ctypes.CDLL(str(GGML))
    library.ggml_version.restype = ctypes.c_char_p
    return library.ggml_version().decode()


def ggml(kind, q, k, v, scale=None, softcap=0, bias=None, sinks=None):
    """ggml allocates each tensor, and converts K and V with its own encoder."""
    library = ctypes.CDLL(str(GGML))
    pointer = ctypes.c_void_p

    class Parameters(ctypes.Structure):
        _fields_ = (("size", ctypes.c_size_t), ("buffer", pointer), ("no_alloc", ctypes.c_bool))

    def call(name, *arguments):
        function = getattr(library, f"ggml_{name}")
        function.restype = pointer
        return pointer(function(*arguments))

    def tensor(x, kind):
        x = x.float().contiguous()
        made = call("new_tensor_4d", context, kind, *map(ctypes.c_int64, reversed(x.shape)))
        sizes = map(ctypes.c_int64, (0, x.shape[:3].numel(), x.shape[3]))
        call("quantize_chunk", kind, pointer(x.data_ptr()), call("get_data", made), *sizes, None)
        return made

    call("cpu_init")
    context = call("init", Parameters(2**28, None, False))
    inputs = [tensor(x, own) for x, own in zip(heads_first(q, k, v), (0, kind, kind), strict=True)]
    numbers = map(ctypes.c_float, (q.shape[3] ** -0.5 if scale is None else scale, 0, softcap))
    result = call("flash_attn_ext", context, *inputs, None if bias is None else tensor(bias, 1), *numbers)
    if sinks is not None:
        call("flash_attn_ext_add_sinks", result, tensor(sinks.view(1, 1, 1, -1), 0))
    call("flash_attn_ext_set_prec", result, 10)
    graph = call("new_graph", context)
    call("build_forward_expand", graph, result)
    call("graph_compute_with_ctx", context, graph, 2)
    out = torch.empty(*q.shape[:3], v.shape[3])
    ctypes.memmove(out.data_ptr(), call("get_data", result), 4 * out.numel())
    call("free", context)
    return out, None


def mlx(q, k, v, causal=False, scale=None, window=None, mask=None, bias=None, sinks=None):
    import mlx.core as mx

    dtype = {torch.float32: mx.float32, torch.float16: mx.float16, torch.bfloat16: mx.bfloat16}[q.dtype]

    def array(x):
        return mx.array(x.numpy()) if x.dtype == torch.bool else mx.array(x.float().numpy()).astype(dtype)

    options = {name: array(x) for name, x in (("mask", mask), ("mask", bias), ("sinks", sinks)) if x is not None}
    options |= {"mask": "causal"} if causal else {}
    options |= {"window_size": window[0] + 1} if window else {}
    scale = q.shape[3] ** -0.5 if scale is None else scale
    out = mx.fast.scaled_dot_product_attention(*map(array, heads_first(q, k, v)), scale=scale, stream=mx.cpu, **options)
    return torch.from_numpy(np.array(out.astype(mx.float32))).transpose(1, 2), None


def openvino(cache, q, k, v, causal=False, scale=None, mask=None, bias=None):
    """With a cache, the keys before the queries' own go through an earlier call, as in generation."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino as ov
    from openvino import opset13 as ops
    from openvino.utils.node_factory import NodeFactory

    added = mask if bias is None else bias
    if added is None:
        added = torch.zeros(1, 1, 1, k.shape[1])
    q, k, v, added = (x.contiguous().numpy() for x in (*heads_first(q, k, v), added))
    ports = [ops.parameter([-1, x.shape[1], -1, x.shape[3]], np.float32) for x in (q, k, v)]
    ports.append(ops.parameter([-1] * 4, added.dtype))
    operands = list(ports)
    stores = []
    if cache:
        ports.append(ops.parameter([-1], np.int32))
        for number, x in ((1, k), (2, v)):
            info = ov.op.util.VariableInfo()
            info.data_shape, info.data_type, info.variable_id = ports[number].partial_shape, ov.Type.f32, str(number)
            state = ov.op.util.Variable(info)
            empty = ops.concat([ops.shape_of(ports[4]), np.array([x.shape[1], 0, x.shape[3]])], 0)
            past = ops.read_value(ops.broadcast(ops.constant(np.float32(0)), empty), state)
            operands[number] = ops.concat([ops.gather(past, ports[4], 0), ports[number]], 2)
            stores.append(ops.assign(operands[number], state))
    if scale is not None:
        operands.append(ops.constant(np.float32(scale)))
    node = NodeFactory("opset13").create(
        "ScaledDotProductAttention", [x.output(0) for x in operands], {"causal": causal}
    )
    settings = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": cache or "f32"}
    request = ov.compile_model(ov.Model([ops.result(node)], stores, ports), "CPU", settings).create_infer_request()
    beams = [np.arange(len(q), dtype=np.int32)] if cache else []
    held = k.shape[2] - q.shape[2] if cache else 0
    if held:
        early = [np.zeros((*q.shape[:2], held, q.shape[3]), np.float32), k[:, :, :held], v[:, :, :held]]
        request.infer([*early, np.ones((1, 1, held, held), added.dtype), *beams])
    out = request.infer([q, k[:, :, held:], v[:, :, held:], added, *beams])[0]
    return torch.from_numpy(out).transpose(1, 2), None


CALLS = {
    "sage-dense": ("sageattention", "cuda", partial(sage, True)),
    "sage-dense-unsmoothed": ("sageattention", "cuda", partial(sage, False)),
    "sage-varlen": ("sageattention", "cuda", sage_varlen),
    "cudnn-fp8": ("nvidia-cudnn-frontend", "cuda", cudnn_fp8),
    **{
        f"ggml-{name}": ("ggml", "cpu", partial(ggml, kind))
        for name, kind in {"f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q4_0": 2}.items()
    },
    "mlx-sdpa": ("mlx", "cpu", mlx),
    "openvino-sdpa": ("openvino", "cpu", partial(openvino, None)),
    "openvino-stateful": ("openvino", "cpu", partial(openvino, "f32")),
    "openvino-stateful-f16": ("openvino", "cpu", partial(openvino, "f16")),
}
