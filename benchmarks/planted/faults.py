"""The planted faults, by the family of bug reports that each imitates. One entry is one fault."""

from dataclasses import replace
from math import inf

import torch

from planted import features, formats, sizes
from planted.declare import Design
from planted.fault import Fault, as_contiguous, backward_options, empty_rows, options, put, rounded, unwritten
from planted.tiled import LOG2E, Style
from planted.tiles import DROPPED, IN_THE_LOOP, UNRESCALED

# Kernels as users write them: few take everything.
FULL = Design()
TUTORIAL = Design("scale causal", ("fp16",), "bhsd", "tl", gqa=False, head_dims=(16, 32, 64, 128), lse=False)
TEACHING = Design("causal", ("fp32",), gqa=False, lse=False, backward=False, style=Style((32, 32)))
SDPA = Design("scale causal mask bias", layout="bhsd", align="tl", lse=False)
FLASH = Design("scale causal window softcap alibi_slopes", ("bf16", "fp16"), style=Style(round_p=True))
VARLEN = replace(FLASH, layout="varlen")
LOCAL = Design("causal window", ("bf16",), align="tl", gqa=False, head_dims=(64,), lse=False)
SERVING = Design("scale causal window softcap sinks", ("bf16",), "paged", head_dims=(128,), backward=False)
SPLIT = replace(SERVING, style=Style(splits=4, exp2=True))
RING = Design("scale causal", ("bf16",), head_dims=(64, 128))
FP32 = Design("scale causal window mask", ("fp32",), head_dims=(64,), gqa=False)
HALF = Design("scale causal window softcap bias", ("fp16",), head_dims=(128,), backward=False)
CHUNKED = Design("scale causal chunk", ("bf16",), "varlen", head_dims=(128,))

# A wrong address also reads storage that the call does not own.
STRAYS = ("unowned-storage",)


def _page_tail_leaks(x, s):
    return x + 0 * x[s.sk :].sum(0)


def _next_request_leaks(loaded, s):
    return [loaded[1] + 0 * loaded[0][s.index + 1, :1].sum(0)]


def _scales_q_in_place(out, s):
    s.inputs[0].data.mul_(s.scale)
    return out


def _mean_of_v(out, s):
    mean = s.inputs[2].float().mean(0).repeat_interleave(s.group, 0).to(s.dtype)
    return torch.where(empty_rows(s)[..., None], mean, out)


def _lse_without_sink(lse, s):
    return lse + torch.log1p(-(s.sinks[:, None] - lse).exp().clamp(max=1))


def _stale_workspace():
    lengths = [0]

    def hook(out, s):
        lengths.append(s.sk)
        return out * 1.5 if lengths.pop(0) > s.sk + 2048 else out

    return hook


def _narrower_left(by):
    return {"reach": lambda reach, s: (reach[0] - by, reach[1])}


def _has_left(s):
    return s.window and s.window[0] is not None


# fmt: off
FAMILIES = {
    "empty-rows": [
        Fault("lse-plus-inf", "empty-lse", "lse-plus-inf", FLASH, {"lse": lambda x, s: put(x, x == -inf, inf)}),
        Fault("lse-sentinel", "empty-lse", "lse-finite", SPLIT, {"lse": lambda x, s: put(x, x == -inf, -5e4)}),
        Fault("lse-zero-in-skipped-tile", "empty-lse", "lse-finite", RING,
              {"lse": lambda x, s: put(x, (..., slice(128)), 0)}, lambda s: s.causal and s.sq - s.sk >= 128),
        Fault("masked-row-is-mean-of-v", "empty-output", "mean-of-v", SDPA, {"out": _mean_of_v},
              lambda s: s.mask is not None and s.sk),
        Fault("window-row-divides-by-zero", "empty-output", "nan", LOCAL,
              {"out": lambda x, s: put(x, empty_rows(s), torch.nan)}, lambda s: s.window),
        Fault("masked-first-tile-is-nan", "output", "nan", FP32, {"base": lambda pair, s: pair[:1]},
              lambda s: s.mask is not None and s.sk > 64),
        Fault("empty-row-grad-is-nan", "empty-grad", "nan", FLASH,
              {"saved_lse": lambda x, s: put(x, x == inf, -inf)}, lambda s: s.window and not s.causal),
        Fault("skipped-tile-unwritten", "empty-output", "uninitialised", HALF,
              {"out": lambda x, s: unwritten(x, slice(128))}, lambda s: s.causal and s.sq - s.sk >= 128),
    ],
    "zero-lengths": [
        Fault("no-keys-unwritten", "empty-output", "uninitialised", SERVING, {"out": lambda x, s: unwritten(x, ...)},
              lambda s: s.sk == 0 and s.sq == 1 and s.batch > 1),
        Fault("no-keys-in-last-slot", "empty-lse", "lse-finite", VARLEN, {"lse": lambda x, s: torch.zeros_like(x)},
              lambda s: s.sk == 0 and 0 < s.index == s.batch - 1),
        Fault("no-queries-dk-unwritten", "empty-grad", "uninitialised", VARLEN,
              {"dk": lambda x, s: unwritten(x, ...)}, lambda s: s.sq == 0 and s.d == 128 and s.group > 1),
    ],
    "windows": [
        Fault("window-alone-ignored", "mask", "window-ignored", FP32, options(window=None),
              lambda s: s.window and not s.causal),
        Fault("window-ignored-in-decode", "mask", "window-ignored", SERVING, options(window=None),
              lambda s: s.window and s.sq == 1 and s.group > 1),
        Fault("window-zero-is-off", "mask", "window-ignored", LOCAL, options(window=None),
              lambda s: s.window and s.window[0] == 0 and s.causal),
        Fault("window-one-short", "mask", "window-off-by-one", LOCAL, _narrower_left(1), _has_left),
        Fault("window-one-long-at-tile", "mask", "window-off-by-one", HALF, _narrower_left(-1),
              lambda s: _has_left(s) and s.window[0] % 64 == 63),
        Fault("window-swapped", "mask", "window-swapped", FLASH, options(window=lambda s: s.window[::-1]),
              lambda s: s.window and None not in s.window and not s.causal),
        Fault("window-clamped", "mask", "window-clamped", FLASH, options(window=lambda s: (s.window[0], s.sk)),
              lambda s: s.window and not s.causal and (s.window[1] is None or s.window[1] > s.sk) and s.sq > s.sk),
        Fault("window-skips-partial-tile", "mask", None, FLASH, {"tiles": lambda tiles, s: tiles[len(tiles) > 4 :]},
              lambda s: _has_left(s) and 128 < s.window[0] < s.sk),
        Fault("window-overrides-causal", "mask", "causal-ignored", FLASH, options(causal=False),
              lambda s: s.causal and s.window and s.window[1]),
    ],
    "chunks": [
        Fault("chunk-ignored-in-decode", "mask", "chunk-ignored", CHUNKED, options(chunk=None),
              lambda s: s.chunk and s.sq == 1),
        Fault("chunk-as-window", "mask", "chunk-as-window", CHUNKED,
              options(chunk=None, window=lambda s: (s.chunk - 1, 0)), lambda s: s.chunk and s.causal),
        Fault("chunks-from-first-query", "mask", "chunk-misplaced", CHUNKED, {"chunk_origin": lambda x, s: s.shift},
              lambda s: s.chunk and s.sq > 1),
        Fault("backward-ignores-chunk", "grad", "chunk-ignored", CHUNKED, backward_options(chunk=None),
              lambda s: s.chunk and s.sk > 128),
    ],
    "alignment": [
        Fault("top-left-for-short-queries", "mask", "causal-alignment", RING, options(align="tl"),
              lambda s: s.causal and 1 < s.sq < s.sk),
        Fault("shift-clamped-at-zero", "mask", "causal-alignment", TEACHING, {"shift": lambda x, s: max(x, 0)},
              lambda s: s.causal and s.sq > s.sk),
        Fault("decode-drops-causal", "mask", "causal-ignored", SERVING, options(causal=False),
              lambda s: s.causal and 1 < s.sq <= 4 and s.group > 1),
        Fault("diagonal-one-late-past-tile", "mask", "causal-off-by-one", TUTORIAL,
              {"reach": lambda reach, s: (reach[0], 1)}, lambda s: s.causal and s.sk > 128),
        Fault("shift-rounded-to-tile", "mask", None, RING, {"shift": lambda x, s: x // 64 * 64},
              lambda s: s.causal and s.sk - s.sq > 64 and s.sq > 64),
    ],
    "extreme-logits": [
        Fault("max-starts-at-sentinel", "output", "zeros", SERVING, {"first_max": lambda x, s: -5e4}),
        Fault("max-starts-at-zero", "output", "zeros", replace(TEACHING, head_dims=(64,)),
              {"first_max": lambda x, s: 0.0}),
        Fault("finite-mask-value", "output", None, TUTORIAL, {"minus_inf": lambda x, s: -1e4}, lambda s: s.causal),
        Fault("max-over-hidden-keys", "output", "zeros", LOCAL,
              {"tile_max": lambda x, s: s.unmasked.amax(2, keepdim=True)}, lambda s: s.causal or s.window),
        Fault("scores-overflow-fp16", "output", "nan", HALF,
              {"dots": lambda x, s: x.masked_fill(x.abs() > 65504 * abs(s.scale), torch.nan)}),
        Fault("no-rescale-of-small-steps", "output", None, RING,
              {"decay": lambda x, s: x.masked_fill(x > 0.9, 1)}, lambda s: s.sk > 64, also=(UNRESCALED,)),
    ],
    "tile-edges": [
        Fault("lone-last-key-dropped", "mask", DROPPED, TUTORIAL, {"tiles": lambda tiles, s: tiles[:-1]},
              lambda s: s.sk > 128 and s.sk % 128 == 1 and not s.causal),
        Fault("lone-last-row-unwritten", "output", "uninitialised", replace(RING, head_dims=(64,)),
              {"out": lambda x, s: unwritten(x, -1)}, lambda s: s.sq > 64 and s.sq % 64 == 1),
        Fault("padding-keys-counted", "output", None, TEACHING,
              {"total": lambda x, s: x + 0.05 * (s.keys.stop == s.sk)}, lambda s: s.sk > 256 and s.sk % 32 == 31),
        Fault("full-last-tile-dropped", "mask", DROPPED, HALF, {"tiles": lambda tiles, s: tiles[:-1]},
              lambda s: s.sk >= 256 and s.sk % 256 == 0),
        Fault("mask-stops-at-tile", "mask", None, SDPA, {"mask": lambda x, s: x | (s.rows.start >= 128)},
              lambda s: s.mask is not None and s.sq > 128),
        *IN_THE_LOOP,
    ],
    "precision": [
        Fault("accumulator-16-bit", "output", None, replace(RING, style=Style((128, 16))), {"acc": rounded()},
              lambda s: s.sk > 128),
        Fault("sum-16-bit", "lse", None, replace(HALF, style=Style((128, 16))), {"total": rounded()},
              lambda s: s.sk > 128),
        Fault("dq-accumulator-16-bit", "grad", None, replace(FLASH, style=Style((128, 16))), {"dq_acc": rounded()},
              lambda s: s.sk > 256),
        Fault("fp16-p-through-bf16", "output", None, TUTORIAL, {"p": rounded(torch.bfloat16)}),
        Fault("fp32-through-fp16", "output", None, TEACHING, {"k": rounded(torch.float16)}),
        Fault("scores-16-bit", "output", "narrow-scores", RING, {"dots": rounded()}, lambda s: s.sq > 1),
        Fault("divisor-epsilon", "output", None, TEACHING, {"divisor": lambda x, s: x + 1e-4}),
    ],
    "split-kv": [
        Fault("split-lse-layout", "lse", "lse-layout", SPLIT, {"lse": lambda x, s: x.T.reshape(x.shape)},
              lambda s: s.sk > 512 and s.group > 1 and s.batch == 1),
        Fault("sink-in-every-split", "output", None, SPLIT,
              {"states": lambda states, s: states + states[-1:] * (len(states) - 2)},
              lambda s: s.sinks is not None and s.sk > 512),
        Fault("split-remainder-dropped", "mask", None, SPLIT, {"tiles": lambda tiles, s: tiles[: len(tiles) // 4 * 4]},
              lambda s: s.sk > 2048 and s.sq <= 16, also=(DROPPED,)),
        Fault("split-weights-wrong-base", "lse", None, SPLIT, {"weights": lambda x, s: x**LOG2E},
              lambda s: s.sk > 1024 and s.softcap),
        Fault("split-ignores-window", "mask", "window-ignored", SPLIT, options(window=None),
              lambda s: s.window and s.sk > 1024 and s.batch > 1),
    ],
    "merge": [
        Fault("lse-base-2", "lse", "lse-base-2", RING, {"lse": lambda x, s: x * LOG2E}),
        Fault("lse-base-2-in-decode", "lse", "lse-base-2", SERVING, {"lse": lambda x, s: x * LOG2E},
              lambda s: s.sq == 1 and s.group >= 4),
        Fault("empty-part-lse-zero", "merge", "lse-finite", RING, {"lse": lambda x, s: torch.zeros_like(x)},
              lambda s: s.sk == 0),
        Fault("lse-grad-dropped", "lse-grad", "lse-grad-dropped", RING, {"dlse": lambda x, s: x * 0}),
        Fault("lse-grad-negated", "lse-grad", None, FP32, {"dlse": lambda x, s: -x}, lambda s: s.causal),
    ],
    "paging": [
        Fault("page-tail-leaks", "isolation", "unowned-storage", SERVING, {"paged": _page_tail_leaks},
              lambda s: s.sk > s.page and s.sk % s.page),
        Fault("pages-taken-as-consecutive", "output", None, replace(SERVING, page_sizes=(64,)),
              {"pages": lambda pages, s: put(pages, slice(4, None), pages[4:].sort().values)},
              lambda s: s.sk > 5 * s.page, also=STRAYS),
        Fault("partial-last-page-dropped", "mask", None, replace(SERVING, dtypes=("fp16",), page_sizes=(32,)),
              options(sk=lambda s: s.sk - 1), lambda s: s.sk > s.page and s.sk % s.page == 1 and not s.causal,
              also=(DROPPED,)),
        Fault("next-request-leaks", "isolation", "other-request", replace(HALF, gqa=False),
              {"load": _next_request_leaks}, lambda s: s.index + 1 < s.batch and s.sk % 64),
        Fault("q-scaled-in-place", "isolation", "input-modified", TEACHING, {"out": _scales_q_in_place},
              lambda s: s.sq == 1),
    ],
    "gqa": [
        Fault("gqa-interleaved", "output", "gqa-order", RING,
              {"kv_head": lambda x, s: torch.arange(s.heads) % s.kv_heads}, lambda s: s.group > 1),
        Fault("gqa-group-of-three", "output", None, FLASH, {"kv_head": lambda x, s: torch.arange(s.heads) // 4},
              lambda s: s.group == 3 and s.causal),
        Fault("mqa-dk-from-one-head", "grad", None, SDPA, {"shares": lambda x, s: put(x, slice(1, None), 0)},
              lambda s: s.kv_heads == 1 < s.heads and s.sk > 64),
        Fault("gqa-slopes-by-kv-head", "output", None, FLASH,
              options(alibi_slopes=lambda s: s.alibi_slopes[torch.arange(s.heads) // s.group]),
              lambda s: s.alibi_slopes is not None and s.group > 1),
    ],
    "modifiers": [
        Fault("softcap-ignored-with-window", "output", "softcap-ignored", SERVING, options(softcap=None),
              lambda s: s.softcap and s.window and s.causal),
        Fault("softcap-after-mask", "mask", "softcap-after-mask",
              replace(FULL, keywords="softcap mask", lse=False, backward=False),
              {"minus_inf": lambda x, s: -s.softcap}, lambda s: s.softcap and s.mask is not None),
        Fault("softcap-before-scale", "output", None, replace(HALF, head_dims=None),
              options(softcap=lambda s: s.softcap * abs(s.scale)), lambda s: s.softcap and s.scale),
        Fault("sinks-ignored-in-decode", "output", "sinks-ignored", SERVING, options(sinks=None),
              lambda s: s.sinks is not None and s.sq == 1),
        Fault("lse-without-sink", "lse", "lse-without-sink", SERVING, {"lse": _lse_without_sink},
              lambda s: s.sinks is not None),
        Fault("alibi-ignored-without-causal", "output", "alibi-ignored", FLASH, options(alibi_slopes=None),
              lambda s: s.alibi_slopes is not None and not s.causal),
        Fault("alibi-by-key-position", "lse", "lse-alibi-shift", FLASH,
              {"lse": lambda x, s: x + s.alibi_slopes[:, None] * (torch.arange(s.sq) + s.shift)},
              lambda s: s.alibi_slopes is not None and s.causal),
        Fault("alibi-without-abs", "output", None, FLASH, {"distance": lambda x, s: -s.ahead},
              lambda s: s.alibi_slopes is not None and s.window),
        Fault("bias-ignored-with-mask", "output", "bias-ignored", SDPA, options(bias=None),
              lambda s: s.bias is not None and s.mask is not None),
        Fault("bias-scaled", "output", None, HALF, {"bias": lambda x, s: x * abs(s.scale)},
              lambda s: s.bias is not None and s.scale),
        Fault("mask-ignored-with-causal", "mask", "mask-ignored", SDPA, options(mask=None),
              lambda s: s.mask is not None and s.causal),
        Fault("mask-of-first-head", "mask", None, FP32, {"mask": lambda x, s: x[:1]}, lambda s: s.mask is not None),
    ],
    "layouts": [
        Fault("v-taken-as-contiguous", "output", None, RING, {"v": as_contiguous}, lambda s: s.causal, also=STRAYS),
        Fault("k-taken-as-contiguous", "output", None, replace(FP32, head_dims=(128,)), {"k": as_contiguous},
              also=STRAYS),
        Fault("dout-taken-as-contiguous", "grad", None, FLASH, {"dout": as_contiguous}, lambda s: s.sq > 1,
              also=STRAYS),
    ],
    "odd-parameters": [
        Fault("head-dim-tail-dropped", "output", None, FLASH,
              {"q": lambda x, s: put(x, (..., slice(s.d // 16 * 16, None)), 0)}, lambda s: s.d > 16 and s.d % 16),
        Fault("scale-ignored-in-decode", "output", "scale-ignored", HALF, options(scale=lambda s: s.d**-0.5),
              lambda s: s.sq == 1 and s.scale != s.d**-0.5),
        Fault("scale-zero-is-default", "output", "scale-ignored", TUTORIAL, options(scale=lambda s: s.d**-0.5),
              lambda s: s.scale == 0),
        Fault("negative-scale-unmasks", "output", "nan", FLASH, {"minus_inf": lambda x, s: inf},
              lambda s: s.scale < 0 and s.causal),
    ],
    "backward": [
        Fault("backward-always-causal", "grad", None, TUTORIAL, backward_options(causal=True), lambda s: not s.causal),
        Fault("backward-ignores-window", "grad", "window-ignored", LOCAL, backward_options(window=None),
              lambda s: s.window and s.sk > 128),
        Fault("backward-top-left", "grad", "causal-alignment", RING, backward_options(align="tl"),
              lambda s: s.causal and s.sq != s.sk),
        Fault("backward-window-one-short", "grad", "window-off-by-one", FLASH,
              {"backward_reach": _narrower_left(1)["reach"]}, lambda s: _has_left(s) and s.window[0] >= 64),
        Fault("backward-skips-softcap-slope", "grad", None, FLASH, {"slope": lambda x, s: 1}, lambda s: s.softcap),
        Fault("dk-default-scale", "grad", None, TUTORIAL, {"dk_scale": lambda x, s: s.d**-0.5},
              lambda s: s.scale != s.d**-0.5),
        Fault("dv-last-key-lost", "grad", None, RING, {"dv": lambda x, s: put(x, -1, 0)},
              lambda s: s.sk > 128 and s.sk % 64 == 1 and s.sq > 128),
        Fault("unseen-keys-dk-unwritten", "empty-grad", "uninitialised", TUTORIAL,
              {"dk": lambda x, s: unwritten(x, slice(-(-s.sq // 64) * 64, None))}, lambda s: s.causal and s.sk > s.sq),
    ],
    **sizes.FAMILIES,
    **features.FAMILIES,
    "reuse": [
        Fault("stale-workspace", "isolation", "stale-state", SERVING, {"out": _stale_workspace()},
              lambda s: s.batch == 1 and s.sq == 1 and not s.causal),
    ],
    "index-overflow": [
        Fault("key-index-16-bit", "mask", None, replace(FLASH, style=Style((128, 512))),
              {"tiles": lambda tiles, s: [keys for keys in tiles if keys.start < 2**15]}, lambda s: s.sk > 2**15,
              also=(DROPPED,)),
    ],
}
# fmt: on
for _family, _faults in formats.FAMILIES.items():
    FAMILIES[_family] = [*FAMILIES.get(_family, ()), *_faults]
FAULTS = {fault.name: fault for faults in FAMILIES.values() for fault in faults}
