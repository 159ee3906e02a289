"""Planted faults that show only at the sizes that models run, by the family that stretches their axis."""

from dataclasses import replace

import torch

from planted.declare import Design
from planted.fault import Fault, options, put, unwritten
from planted.tiled import Style
from planted.tiles import DROPPED

# Wide tiles keep long rows quick.
TRAINING = Design("scale causal window softcap", ("bf16", "fp16"), head_dims=(64, 128), style=Style((512, 512)))
FORWARD = replace(TRAINING, backward=False)
ANY_DIM = replace(FORWARD, keywords="scale causal window softcap sinks", head_dims=None)
PAGED = replace(FORWARD, layout="paged", dtypes=("bf16",), head_dims=(128,))
LATENT = replace(PAGED, head_dims=(576, 512))
LONG = replace(FORWARD, head_dims=(32, 64, 128), style=Style((16, 2048), splits=16))
MULTIPROCESSORS = 132


def _group_padded_to_eight(owner, s):
    return torch.arange(s.heads) // 8


def _first_eight_of_each_group(shares, s):
    return put(shares, torch.arange(s.heads) % s.group >= 8, 0)


def _accumulator_kept_from_last_wave(out, s):
    """A program takes one head of one sequence at a time."""
    later = s.index * s.heads + torch.arange(s.heads) >= MULTIPROCESSORS
    return torch.where(later[:, None], out + out.roll(1, 1), out)


# fmt: off
FAMILIES = {
    "head-groups": [
        Fault("odd-group-padded-in-decode", "output", None, PAGED, {"kv_head": _group_padded_to_eight},
              lambda s: s.group in (5, 6, 7) and s.sq == 1),
        Fault("group-of-seven-drops-window", "mask", "window-ignored", FORWARD, options(window=None),
              lambda s: s.group == 7 and s.window),
        Fault("dk-from-eight-heads", "grad", None, TRAINING, {"shares": _first_eight_of_each_group},
              lambda s: s.group > 8),
    ],
    "many-heads": [
        Fault("head-index-6-bit", "output", None, FORWARD,
              {"kv_head": lambda x, s: torch.arange(s.heads) % 64 // s.group}, lambda s: s.heads > 64),
        Fault("heads-past-128-unwritten", "output", "uninitialised", FORWARD,
              {"out": lambda x, s: unwritten(x, (slice(None), slice(128, None)))}, lambda s: s.heads > 128),
        Fault("latent-rereads-first-64-heads", "output", None, LATENT,
              {"q": lambda x, s: x[:, torch.arange(s.heads) % 64]}, lambda s: s.heads > 64),
    ],
    "head-dims": [
        Fault("fp16-at-256-drops-window", "mask", "window-ignored", ANY_DIM, options(window=None),
              lambda s: s.d == 256 and s.dtype == torch.float16 and s.window),
        Fault("bf16-at-32-drops-softcap", "output", "softcap-ignored", ANY_DIM, options(softcap=None),
              lambda s: s.d == 32 and s.dtype == torch.bfloat16 and s.softcap),
        Fault("192-128-drops-sinks", "output", "sinks-ignored", ANY_DIM, options(sinks=None),
              lambda s: s.d == 192 and s.sinks is not None),
        Fault("head-dim-80-read-as-64", "output", None, ANY_DIM,
              {"q": lambda x, s: put(x, (..., slice(64, None)), 0)}, lambda s: s.d == 80),
    ],
    "large-batches": [
        Fault("batch-index-8-bit", "output", None, FORWARD, {"load": lambda pair, s: [pair[0][s.index % 256]]},
              lambda s: s.index >= 256),
        Fault("requests-past-1024-skipped", "output", "zeros", replace(FORWARD, lse=False),
              {"tiles": lambda tiles, s: []}, lambda s: s.index >= 1024),
        Fault("page-number-16-bit", "output", None, PAGED, {"pages": lambda pages, s: pages % 2**16},
              lambda s: s.batch * s.sk > 2**15 * s.page, also=("unowned-storage",)),
    ],
    "serving-steps": [
        Fault("prefill-after-decodes-not-causal", "mask", "causal-ignored", PAGED, options(causal=False),
              lambda s: s.causal and s.index >= 32 and s.sq > 128),
    ],
    "long-keys": [
        Fault("keys-past-8192-dropped", "output", None, PAGED, {"tiles": lambda tiles, s: tiles[:16]},
              lambda s: s.sk > 8192, also=(DROPPED,)),
        Fault("keys-past-65536-dropped", "output", None, LONG, {"tiles": lambda tiles, s: tiles[:32]},
              lambda s: s.sk > 65536, also=(DROPPED,)),
        Fault("one-split-5-percent-heavy", "output", None, LONG, {"weights": lambda x, s: put(x, 2, x[2] * 1.05)},
              lambda s: s.sk > 8192 and not s.window),
    ],
    "long-queries": [
        Fault("queries-past-4096-unwritten", "output", "uninitialised", FORWARD,
              {"out": lambda x, s: unwritten(x, slice(4096, None))}, lambda s: s.sq > 4096),
        Fault("backward-stops-at-2048-queries", "grad", None, TRAINING,
              {"backward_tiles": lambda tiles, s: tiles if s.rows.start < 2048 else []}, lambda s: s.sq > 2048),
    ],
    "waves": [
        Fault("accumulator-kept-from-last-wave", "output", None, FORWARD, {"out": _accumulator_kept_from_last_wave},
              lambda s: (s.index + 1) * s.heads > MULTIPROCESSORS),
    ],
}
# fmt: on
