"""Which entry of a file is which tensor or keyword, under the names that people give them."""

import re
from collections.abc import Mapping
from typing import Any

from attn_conformance.cases.user_input import InputError, one_of, unknown
from attn_conformance.direct.keywords import KEYWORDS, OTHER_NAMES, from_library

_TENSORS = {
    "q": "q query queries query_states query_layer q_states xq",
    "k": "k key keys key_states key_layer k_states xk k_cache key_cache",
    "v": "v value values value_states value_layer v_states xv v_cache value_cache",
    "out": "out output o y attn_out attn_output attention_output context_layer result",
    "lse": "lse softmax_lse logsumexp log_sum_exp",
}
_OF_GRADIENTS = ("d{}", "d_{}", "grad_{}", "grads_{}", "{}_grad")
_MEANINGS = {
    **{name: name for name in (*KEYWORDS, "dtype", "cu_seqlens")},
    **OTHER_NAMES,
    **{name: meant for meant, names in _TENSORS.items() for name in names.split()},
    **{
        form.format(name): f"d{meant}"
        for meant, names in _TENSORS.items()
        for name in names.split()
        for form in _OF_GRADIENTS
    },
    **{f"grads_{n}": f"d{name}" for n, name in enumerate("qkv")},
}
_LISTED = 12


def recognised(entries: Mapping[str, Any], picks: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The tensors and keywords, and the entries left over. `picks` gives some their entry, or "" for none."""
    picks = {one_of("name", meant, dict.fromkeys(_MEANINGS.values())): entry for meant, entry in picks.items()}
    for entry in (entry for entry in picks.values() if entry and entry not in entries):
        raise unknown("entry", entry, entries)
    candidates: dict[str, list[str]] = {}
    for entry in (entry for entry in entries if entry not in picks.values() and entries[entry] is not None):
        candidates.setdefault(_MEANINGS.get(_spelling(entry), ""), []).append(entry)
    unused = candidates.pop("", [])
    for meant, names in candidates.items():
        if names[1:] and meant not in picks:
            part = ", or take one call of several with --under PREFIX" * any("." in name for name in names)
            raise InputError(
                f"{meant} is ambiguous: it could be {listed(names)}; choose with --name {meant}=ENTRY{part}"
            )
    given: dict[str, Any] = {}
    for meant, entry in ({meant: names[0] for meant, names in candidates.items()} | picks).items():
        if entry:
            own = _spelling(entry)
            given |= from_library(own if _MEANINGS.get(own) == meant and own in OTHER_NAMES else meant, entries[entry])
    if (offsets := given.pop("cu_seqlens", None)) is not None:
        given = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets} | given
    for meant in (meant for meant in "qkv" if meant not in given and not (meant == "v" and given.get("latent"))):
        raise InputError(f"no entry is named like {meant} among {listed([*entries])}; choose with --name {meant}=ENTRY")
    return given, unused


def _spelling(entry: str) -> str:
    """The end of a dotted name that says what it is: `q_grad` of `layer.q.grad`, and `q` of `layer.q`."""
    parts = re.split("[./]", re.sub(r"[\s-]+", "_", entry.strip().lower()))
    return both if (both := "_".join(parts[-2:])) in _MEANINGS else parts[-1]


def under(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries whose dotted names start so, without that start, over those that have no dot."""
    start = re.compile(f"{re.escape(prefix.rstrip('./'))}[./]")
    own = {entry[found.end() :]: x for entry, x in entries.items() if (found := start.match(entry))}
    if not own:
        raise InputError(f"no entry lies under {prefix!r}; there are {listed([*entries])}")
    return {entry: x for entry, x in entries.items() if not re.search("[./]", entry)} | own


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" * (len(names) > _LISTED)
    return ", ".join(f"{name!r:.80}" for name in names[:_LISTED]) + more or "no entries"
