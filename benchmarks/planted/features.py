"""Planted faults in fp8, appending, placement, structured masks, top-k lists, dropout and learned options."""

import random
from dataclasses import replace

import torch

from planted.declare import APPEND, FP8, MODS, Design
from planted.fault import Fault, as_contiguous, backward_options, empty_rows, options, put
from planted.tiled import Style
from planted.tiles import DROPPED

DECODER = Design("scale causal window", ("bf16",), "paged", head_dims=(128,), backward=False, style=Style(round_p=True))
FP8_KV = replace(DECODER, keywords="scale causal k_scale v_scale", head_scales=True)
FP8_ALL = replace(FP8_KV, keywords=f"scale causal {FP8}", lse=False)
APPENDS = replace(DECODER, keywords=f"causal {APPEND}", dtypes=("bf16", "fp16"), head_dims=(64, 128))
PADDED = replace(DECODER, keywords="causal cache_leftpad", layout="cache")
GAPPY = Design("causal seqused_q seqused_k", ("bf16",), "varlen", head_dims=(128,))
MASKED = Design("mask", ("bf16",), head_dims=(128,), backward=False)
SPARSE = replace(DECODER, keywords="scale indices")
DROPS = Design("causal dropout_p", ("bf16", "fp16"), style=Style(round_p=True))
FLEXIBLE = Design(f"scale causal {MODS}", ("fp16",), "bhsd", style=Style(round_p=True))
LEARNS = Design("scale causal bias sinks", ("fp16",), head_dims=(64,), style=Style(round_p=True))


def _scales(**changes):
    return {"fp8": lambda scales, s: scales | {name: change(scales) for name, change in changes.items()}}


def _first_head(scale):
    return scale[0] if torch.is_tensor(scale) else scale


def _saturates(p, s):
    """P is scaled by 1,024 on its way to e4m3, which holds 448."""
    return p.clamp(max=448 / 1024) if s.p_dtype else p


def _without_last_key(p, s):
    return put(p, (..., -1), 0) if s.p_dtype and s.keys.stop == s.sk else p


def _within_first_page(slots, s):
    return slots[:1] // s.page * s.page + slots % s.page if len(slots) else slots


def _to_the_pages_end(slots, s):
    return torch.cat([slots, slots[-1] + 1 + torch.arange(-s.sk % s.page)]) if len(slots) else slots


def _pages_until_zero(loaded, s):
    """Takes a request's last page from the end of its row, where the engine used to pad with 0."""
    row = loaded[0][s.index]
    pages = loaded[1]
    return [torch.cat([pages[:-1], row[row != 0][-1:]]) if len(pages) else pages]


def _shared_pages_once(loaded, s):
    """A page that an earlier request has read counts as done."""
    table, pages = loaded
    earlier = torch.isin(pages, table[: s.index, :1])
    return [torch.where(earlier, pages[-1:], pages) if len(pages) else pages]


def _as_a_chain(mask, s):
    return (s.ahead <= 0).expand_as(mask)


def _kept_whole(mask, s):
    return mask.flatten(1).any(1)[:, None, None].expand_as(mask)


def _lse_of_kept(lse, s):
    q, k, _ = (x.float().transpose(0, 1) for x in s.inputs)
    scores = q @ k.repeat_interleave(s.group, 0).mT * s.scale
    return scores.masked_fill(~s.kept, -torch.inf).logsumexp(2)


def _drops(s):
    return s.dropout_p


def _has_draws(s):
    return s.dropout_p and s.sq > 1 and s.sk > 1


def _always_drops(where):
    return {"draws": lambda x, s: put(x, where(s), 0)}


def _own_key(s):
    return ..., torch.arange(s.sk) == torch.arange(s.sq)[:, None] + s.shift


# fmt: off
FAMILIES = {
    "fp8": [
        Fault("v-scale-unused", "output", "fp8-scale-ignored", FP8_KV, _scales(v=lambda x: 1.0)),
        Fault("q-scale-unused", "output", "fp8-scale-ignored", replace(FP8_ALL, lse=True), _scales(q=lambda x: None)),
        Fault("out-scale-unused", "output", "fp8-scale-ignored", FP8_ALL, _scales(out=lambda x: None)),
        Fault("kv-scales-swapped", "output", "fp8-scales-swapped", FP8_KV,
              _scales(k=lambda x: x["v"], v=lambda x: x["k"])),
        Fault("kv-scales-swapped-with-fp8-q", "output", "fp8-scales-swapped", FP8_ALL,
              {"fp8": lambda x, s: x | {"k": x["v"], "v": x["k"]} if s.p_dtype else x}),
        Fault("divides-by-v-scale", "output", "fp8-scale-inverted", FP8_KV, _scales(v=lambda x: 1 / x["v"])),
        Fault("first-heads-scales", "output", "fp8-first-head", FP8_ALL,
              {"fp8": lambda x, s: {name: _first_head(each) for name, each in x.items()}}),
        Fault("k-scale-as-power-of-two", "output", None, FP8_KV,
              _scales(k=lambda x: torch.as_tensor(x["k"]).log2().round().exp2())),
        Fault("fp8-q-loses-the-last-key", "mask", None, FP8_ALL, {"p": _without_last_key},
              lambda s: s.sq == 1 and s.sk > 256, also=(DROPPED,)),
        Fault("fp8-p-saturates", "output", None, FP8_ALL, {"p": _saturates}),
    ],
    "append": [
        Fault("cache-never-written", "cache", "cache-not-written", APPENDS, {"slots": lambda x, s: x[:0]}),
        Fault("write-stays-in-one-page", "cache", "cache-stray-write", APPENDS, {"slots": _within_first_page},
              lambda s: s.sq > 1, also=("cache-not-written",)),
        Fault("write-fills-the-page", "cache", "cache-stray-write", APPENDS, {"slots": _to_the_pages_end}),
        Fault("stores-keys-unrotated", "cache", "cache-unrotated", APPENDS, {"stored": lambda x, s: x[:1]}),
        Fault("rotary-ignored", "output", "rotary-ignored", APPENDS, {"rotates": lambda x, s: False},
              also=("cache-unrotated", "rotary-position")),
        Fault("rotary-always-halves", "output", "rotary-pairs", APPENDS, {"interleaved": lambda x, s: False}),
        Fault("rotary-from-zero", "output", "rotary-position", APPENDS, {"positions": lambda x, s: x - s.sk + s.sq},
              lambda s: s.sq > 1),
    ],
    "placement": [
        Fault("gap-is-attended", "mask", None, GAPPY, {"room": lambda x, s: x[:1]},
              also=("unowned-storage", "lse-finite")),
        Fault("left-padding-ignored", "output", None, PADDED, {"leftpad": lambda x, s: 0}, also=("unowned-storage",)),
        Fault("last-page-from-the-rows-end", "output", None, DECODER, {"table": _pages_until_zero},
              also=("unowned-storage",)),
        Fault("shared-page-read-once", "output", None, DECODER, {"table": _shared_pages_once},
              also=("unowned-storage",)),
        Fault("v-read-with-ks-strides", "output", None, replace(MASKED, keywords="causal"), {"v": as_contiguous},
              lambda s: s.sq == 1, also=("unowned-storage",)),
    ],
    "structured-masks": [
        Fault("tree-as-a-chain", "mask", "mask-as-causal", MASKED, {"mask": _as_a_chain}, lambda s: s.mask is not None,
              also=("mask-ignored",)),
        Fault("partial-tiles-kept-whole", "mask", "mask-by-tiles", replace(MASKED, style=Style((64, 64))),
              {"mask": _kept_whole}, lambda s: s.mask is not None, also=("mask-ignored",)),
    ],
    "top-k": [
        Fault("indices-ignored", "mask", "indices-ignored", SPARSE, {"listed": lambda x, s: None}),
        Fault("padding-reads-key-0", "mask", "indices-padding-read", SPARSE,
              {"lists": lambda x, s: x.clamp(min=0)}, lambda s: s.sk),
        Fault("padding-wraps-around", "mask", "indices-padding-read", SPARSE,
              {"lists": lambda x, s: x % s.sk}, lambda s: s.sk),
        Fault("stops-at-padding", "mask", "indices-cut-at-padding", SPARSE,
              {"lists": lambda x, s: x.masked_fill((x < 0).cumsum(1) > 0, -1)}),
    ],
    "dropout": [
        Fault("dropout-ignored", "dropout", "dropout-ignored", DROPS, options(kept=None), _drops),
        Fault("dropout-unscaled", "output", "dropout-unscaled", DROPS, {"gain": lambda x, s: 1.0}, _drops),
        Fault("dropout-before-softmax", "output", "dropout-before-softmax", DROPS,
              options(mask=lambda s: s.kept, kept=None), _drops),
        Fault("lse-after-dropout", "lse", "lse-after-dropout", DROPS, {"lse": _lse_of_kept},
              lambda s: s.dropout_p and not s.causal),
        Fault("p-is-the-keep-rate", "dropout", "dropout-rate", DROPS, {"rate": lambda p, s: 1 - p}, _drops),
        Fault("heads-share-their-draws", "dropout", "dropout-repeats", DROPS,
              {"draws": lambda x, s: x[:1].expand_as(x)}, _drops),
        Fault("tiles-share-their-draws", "dropout", "dropout-repeats", DROPS,
              {"draws": lambda x, s: x[..., torch.arange(s.sk) % 128]}, lambda s: s.dropout_p and s.sk > 128),
        Fault("always-drops-key-0", "dropout", "dropout-rate", DROPS, _always_drops(lambda s: (..., 0)), _has_draws),
        Fault("always-drops-last-key", "dropout", "dropout-rate", DROPS, _always_drops(lambda s: (..., -1)),
              _has_draws),
        Fault("always-drops-own-key", "dropout", "dropout-rate", DROPS, _always_drops(_own_key), _has_draws),
        Fault("always-drops-last-row", "dropout", "dropout-rate", DROPS, _always_drops(lambda s: (slice(None), -1)),
              _has_draws),
        Fault("never-drops-key-0", "dropout", "dropout-rate", DROPS, {"draws": lambda x, s: put(x, (..., 0), 1)},
              _has_draws),
        Fault("own-generator", "dropout", "dropout-unseeded", DROPS,
              {"generator": lambda x, s: torch.Generator().manual_seed(random.getrandbits(32))}, _drops),
        Fault("generator-not-advanced", "dropout", "dropout-frozen", DROPS,
              {"generator": lambda x, s: torch.Generator().manual_seed(torch.initial_seed() + s.index)}, _drops),
        Fault("backward-forgets-dropout", "grad", "dropout-ignored", DROPS, backward_options(kept=None), _drops),
        Fault("backward-draws-again", "grad", None, DROPS, backward_options(kept=lambda s: s.kept.roll(1, 2)), _drops),
    ],
    "mods": [
        Fault("mask-mod-ignored", "mask", "mask-mod-ignored", FLEXIBLE, options(mask_mod=None), lambda s: s.mask_mod),
        Fault("score-mod-ignored", "output", "score-mod-ignored", FLEXIBLE, options(score_mod=None),
              lambda s: s.score_mod),
        Fault("backward-forgets-mask-mod", "grad", "mask-mod-ignored", FLEXIBLE, backward_options(mask_mod=None),
              lambda s: s.mask_mod),
        Fault("backward-skips-mod-slope", "grad", "score-mod-ignored", FLEXIBLE,
              {"mod_slope": lambda x, s: torch.ones_like(x)}, lambda s: s.score_mod),
        Fault("mask-mod-gets-kv-head", "mask", "mask-mod-misindexed", FLEXIBLE,
              {"indices": lambda x, s: (x[0], x[1] // s.group, *x[2:])}, lambda s: s.mask_mod and not s.score_mod),
        Fault("score-mod-gets-sequence-0", "output", "score-mod-misindexed", FLEXIBLE,
              {"indices": lambda x, s: (x[0] * 0, *x[1:])}, lambda s: s.score_mod and not s.mask_mod),
        Fault("mods-get-the-key-in-its-tile", "mask", None, FLEXIBLE,
              {"indices": lambda x, s: (*x[:3], x[3] % 64)}, lambda s: s.mask_mod and s.sk > 64),
    ],
    "learned": [
        Fault("dbias-dropped", "learned-grad", "learned-grad-dropped", LEARNS, {"dbias": lambda x, s: None}),
        Fault("dbias-times-scale", "learned-grad", "learned-grad-scaled", LEARNS, {"dbias": lambda x, s: x * s.scale}),
        Fault("dbias-of-last-sequence", "learned-grad", None, LEARNS, {"dbias": lambda x, s: x * 0},
              lambda s: s.index < s.batch - 1),
        Fault("dbias-nan-on-empty-rows", "learned-grad", "nan", LEARNS,
              {"dbias": lambda x, s: put(x, empty_rows(s).T, torch.nan)}),
        Fault("dsinks-sign", "learned-grad", "learned-grad-scaled", LEARNS, {"sink_terms": lambda x, s: -x}),
        Fault("dsinks-of-first-tile", "learned-grad", None, LEARNS, {"sink_terms": lambda x, s: x[:, :128]},
              lambda s: s.sq > 128),
    ],
}
# fmt: on
