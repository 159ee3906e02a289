"""Judges fused kernels on the activations of real models, as they are and with a 5% fault.

Usage: python benchmarks/activations.py save FOLDER     downloads three models, and saves some of their attention calls
       python benchmarks/activations.py check FOLDER    needs no network; takes the GPU's kernels, or else the CPU's
"""

import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from traceback import extract_tb

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attn_conformance import Unsupported, check_attention
from attn_conformance.cases.tensors import TORCH_DTYPES
from attn_conformance.direct import dumps
from attn_conformance.direct.spying import SdpaSpy
from attn_conformance.direct.watched_calls import of_sdpa

# A decoder with GQA, an encoder, and a model with a bias.
MODELS = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "T5": "google-t5/t5-small",
}
TEXT = """\
The harbour master kept two ledgers. In the first she wrote each ship as it came in, with its draught, its cargo and
the hour of the tide. In the second she wrote what she expected, a week ahead, and on Fridays she compared the two.
For years they differed only by weather. Then, one spring, the grain boats began to arrive 40 minutes early, every one
of them, and nobody could say why. She measured the channel again, and found it no deeper. She asked the pilots, who
shrugged. At last she climbed the tower, opened the back of the great clock, and found a wren's nest resting against
the pendulum. "So the ships were right," she wrote, "and we were slow, slow, slow." She left the nest where it was
until the young had flown, and added 40 minutes to every line of the ledger: 06:10 became 06:50, 12:35 became 13:15,
and 23:30 fell on the next day.
"""
FAULT = 1.05
RESULTS = ("out", "dq", "dk", "dv")
# Which calls of each model are saved, counted from 0. T5's are its encoder's, its decoder's and those between the two.
_SAVED = {"SmolLM2": (0, 3, 11, 20, 29), "MiniLM": (0, 2, 5), "T5": (0, 5, 6, 7, 16, 17)}


def load(name, dtype=torch.float32):
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(MODELS[name], dtype=dtype, attn_implementation="sdpa")
    return model, AutoTokenizer.from_pretrained(MODELS[name])


def run(model, tokenizer, tokens, padded=False):
    """The last hidden state on some text. With `padded`, a shorter text shares the batch, which takes a mask."""
    texts = [TEXT, TEXT[600:680]] if padded else [TEXT]
    inputs = tokenizer(texts, return_tensors="pt", padding=True, truncation=True, max_length=tokens)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, : tokens // 2]
    return model(**inputs).last_hidden_state


def calls_with_gradients(model, tokenizer, tokens, padded=False):
    """Each call as `check_attention` takes it, with the gradients of a loss on the next token's embedding."""
    calls = []
    with SdpaSpy(lambda arguments, out: calls.append((arguments, out))):
        hidden = run(model, tokenizer, tokens, padded)
    loss = torch.nn.functional.cosine_similarity(hidden[:, :-1], hidden[:, 1:].detach(), 2).sum()
    douts = torch.autograd.grad(loss, [out for _, out in calls], retain_graph=True)
    for (arguments, out), dout in zip(calls, douts, strict=True):
        dout = dout / dout.abs().max() * 8  # as a loss scale does, so that fp16 holds it
        inputs = [arguments[name] for name in ("query", "key", "value")]
        grads = torch.autograd.grad(out, inputs, dout, retain_graph=True)
        yield {**of_sdpa(arguments, out), "dout": dout, "grads": grads}


def recorded(name):
    """The inputs of the calls that are saved."""
    calls = [*calls_with_gradients(*load(name), 160)]
    for n in _SAVED[name]:
        given = {key: calls[n].get(key) for key in ("q", "k", "v", "dout", "bias", "causal", "scale")}
        if given["bias"] is not None:
            given["bias"] = given["bias"].masked_fill(given["bias"] < -1e4, -torch.inf)
        yield {key: x.half().contiguous() if torch.is_tensor(x) else x for key, x in given.items()}


def save(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in MODELS:
        for n, call in zip(_SAVED[name], recorded(name), strict=True):
            dumps.save(folder / f"{name}-{n}.safetensors", call)


def saved_calls(folder, name):
    return [{"bias": None, "scale": None} | dumps.load(folder / f"{name}-{n}.safetensors") for n in _SAVED[name]]


def sdpa(backend, q, k, v, *, causal, scale, bias):
    with sdpa_kernel(backend):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]), None


def flash_attn_2(q, k, v, *, causal, scale, bias):
    from flash_attn import flash_attn_func

    if bias is not None:
        raise Unsupported("takes no bias")
    inputs = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, _ = flash_attn_func(*inputs, softmax_scale=scale, causal=causal, return_attn_probs=True)
    return out.transpose(1, 2), lse


HALF = ("bf16", "fp16")
# Each with its dtypes, and whether it takes fewer KV heads than query heads.
KERNELS = {
    "cuda": {
        "flash-attn 2": (flash_attn_2, HALF, True),
        "efficient": (partial(sdpa, SDPBackend.EFFICIENT_ATTENTION), (*HALF, "fp32"), False),
        "cuDNN": (partial(sdpa, SDPBackend.CUDNN_ATTENTION), HALF, True),
    },
    "cpu": {"CPU flash": (partial(sdpa, SDPBackend.FLASH_ATTENTION), (*HALF, "fp32"), True)},
}


@dataclass
class Tally:
    """Of one kernel, in one dtype, on one model's calls."""

    judged: int = 0
    right: int = 0
    ratio: float = 0.0
    caught: Counter = field(default_factory=Counter)
    remarks: Counter = field(default_factory=Counter)

    def add(self, kernel, call, dtype, device, gqa):
        call = {name: x.to(device, dtype) if torch.is_tensor(x) else x for name, x in call.items()}
        q, k, v, dout = (call.pop(name) for name in ("q", "k", "v", "dout"))
        if call["bias"] is not None and not call["bias"].any():
            call["bias"] = None
        k, v = (x if gqa else x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        out, lse = kernel(*(x.requires_grad_() for x in (q, k, v)), **call)
        sound = dict(zip(RESULTS, (out, *torch.autograd.grad(out, (q, k, v), dout)), strict=True))

        def judged(*faulty):
            out, *grads = (x * FAULT if name in faulty else x for name, x in sound.items())
            return check_attention(out, q, k, v, lse=lse, dout=dout, grads=grads, layout="bhsd", align="tl", **call)

        result = judged()
        faults = {name: judged(name) for name in RESULTS} | {"grads": judged(*RESULTS[1:])}
        self.judged += 1
        self.ratio = max(self.ratio, result.ratio)
        self.right += result.status == "right"
        self.caught.update(name for name, faulty in faults.items() if faulty.status == "wrong")
        if not result.ok:
            self.remarks[str(result)] += 1

    @property
    def holds(self):
        declined = all(remark.startswith("Unsupported") for remark in self.remarks)
        return declined and self.right == self.caught["out"] == self.caught["grads"] == self.judged


def remark_on(error):
    remark = f"{type(error).__name__}: {error!s:.200}"
    if not isinstance(error, Unsupported):
        for frame in reversed(extract_tb(error.__traceback__)[-3:]):
            remark += f" < {Path(frame.filename).name}:{frame.lineno}"
    return remark


def check(folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    faults = ("out", "grads", *RESULTS[1:])
    holds = True
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}")
    print("Calls that are judged, that pass as they are, and that fail with a 5% fault in each result:")
    print(f"{'kernel':13}dtype {'model':8}judged  pass  worst", *(f"{name:>5}" for name in faults), "seconds")
    saved = {name: saved_calls(folder, name) for name in MODELS}
    for name, (kernel, dtypes, gqa) in KERNELS[device].items():
        for dtype, model in ((dtype, model) for dtype in dtypes for model in MODELS):
            tally = Tally()
            start = time.perf_counter()
            for call in saved[model]:
                try:
                    tally.add(kernel, call, TORCH_DTYPES[dtype], device, gqa)
                except Exception as error:  # the other rows are still worth having
                    tally.remarks[remark_on(error)] += 1
            counts = f"{tally.judged:6}{tally.right:6}{tally.ratio:7.2f}", *(f"{tally.caught[x]:5}" for x in faults)
            print(f"{name:13}{dtype:6}{model:8}" + " ".join(counts), f"{time.perf_counter() - start:7.1f}", flush=True)
            for remark, count in tally.remarks.most_common(2):
                print(f"    {count} x {remark:.450}")
            holds &= tally.holds
    print("Every call passes, and fails with a fault." if holds else "Some calls did not come out as they should.")
    return holds


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["save", folder]:
            save(Path(folder))
        case ["check", folder]:
            sys.exit(not check(Path(folder)))
        case _:
            sys.exit(__doc__)
