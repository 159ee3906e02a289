"""A case in plain words, for a reader who does not know its id."""

from collections.abc import Callable
from functools import lru_cache

from attn_conformance.cases import Case, ids
from attn_conformance.reports.case_ids import case_of, size_of
from attn_conformance.reports.text import plural

_SIZES = ("q", "kv", "h", "d", "dv", "dtype", "b")
_TENSORS = ("Q", "K", "V", "the output's gradient")
_VIEWS = {
    "permuted": "with its heads and tokens transposed",
    "packed": "as a part of a QKV buffer",
    "strided": "with a gap after each token",
    "padded": "with a gap after each head",
    "offset": "at an offset into its storage",
    "longer": "as the start of a longer cache",
    "longer-permuted": "as the start of a longer, transposed cache",
    "halves": "as one half of a KV buffer",
    "halves-permuted": "as one half of a transposed KV buffer",
    "broadcast": "with a stride of 0 over its heads",
    "inner": "with a last stride of 2",
    "unaligned": "at an address that 16 does not divide",
    "far": "with offsets past 2^31 elements",
}
_ALIGNED = {"br": "bottom-right", "tl": "top-left"}
# By the key of an id: what it stands for, and how to say it with its value. The script has the details.
_OPTIONS: dict[str, tuple[str, str | Callable[[Case], str]]] = {
    "causal": ("causal mask", lambda case: f"a causal mask aligned {_ALIGNED[case.align]}"),
    "align": ("top-left alignment", "positions aligned top-left"),
    "window": ("window", lambda case: _window(case)),
    "chunk": ("chunks", "attention within chunks of {}"),
    "scale": ("scale of its own", "a scale of {}"),
    "softcap": ("softcap", "a softcap of {}"),
    "alibi": ("ALiBi", "ALiBi"),
    "sinks": ("sinks", "attention sinks"),
    "mask": ("boolean mask", "a boolean mask"),
    "bias": ("bias", "a bias"),
    "rank": ("dropped axes", "a mask or bias of {} axes"),
    "page": ("page size of its own", "pages of {} keys"),
    "values": ("special values", "specially drawn values"),
    "logits": ("shifted logits", "every logit near {}"),
    "views": ("strided tensors", lambda case: _views(case)),
    "poison": ("poison", "non-finite or huge values in unused memory and in other requests"),
    "splits": ("forced splits", "the keys split in {}"),
    "parts": ("parts", lambda case: f"the keys in parts of {', '.join(map(str, case.parts or ()))}, which are merged"),
    "reuse": ("further call", "the call made more than once"),
    "fp8": ("fp8", "inputs in fp8"),
    "e5m2": ("e5m2", "fp8 in its e5m2 form"),
    "head_scales": ("scale for each head", "an fp8 scale for each KV head"),
    "kv_format": ("stored format", "K and V stored as {}"),
    "codes": ("special rows", "rows of K and V that are hard to encode"),
    "bias_dtype": ("other dtype of the bias", "the bias in {}"),
    "sinks_dtype": ("other dtype of the sinks", "the sinks in {}"),
    "latent": ("V taken from K", "V taken from K"),
    "topk": ("lists of keys", "a list of {} keys for each query"),
    "append": ("appending", "new keys that the call appends to the cache"),
    "rotary": ("rotary embedding", "rotary embedding on {} columns"),
    "interleaved": ("interleaving", "neighbouring columns rotated together"),
    "gaps": ("gaps between keys", "gaps between the sequences of K and V"),
    "qgaps": ("gaps between queries", "gaps between the sequences of Q"),
    "leftpad": ("left padding", "unused slots before each sequence's keys"),
    "shared": ("shared pages", "the first {} keys shared by all requests"),
    "table": ("unusual block table", "an unusual block table"),
    "freed": ("freed pages", "the pages left of the window freed"),
    "dropout": ("dropout", "dropout of {}"),
    "learned": ("gradient of an option", "a gradient for the {}"),
    "mask_mod": ("mask_mod", "the mask_mod {}"),
    "score_mod": ("score_mod", "the score_mod {}"),
    "extension": ("option of its own", "the kernel's own option {}"),
}
WORDED_KEYS = {*_SIZES, *_OPTIONS, "seed"}


def in_words(case: Case) -> str:
    lengths = f"{plural(case.batch, 'sequence')} of {_size(case, 'q')} and {_size(case, 'kv')}"
    sizes = [lengths, _size(case, "h"), _size(case, "d"), case.dtype]
    return ", ".join([*sizes, *options_in_words(case)])


def options_in_words(case: Case) -> list[str]:
    return [_option(case, key) for key, value in _terms(case.id).items() if value and key in _OPTIONS]


def passing_changes(case_id: str, passing: set[str]) -> list[str]:
    """For each key, a passing case that differs from the failing one in that key alone: the largest, or one without."""
    own = _terms(case_id)
    failing = case_of(case_id)
    changes = {}
    removals = {}
    for other in sorted(passing, key=size_of):
        differing = [(key, value) for key, value in _terms(other).items() if value != own[key]]
        # Another seed or one more option says nothing of what the fault needs.
        if len(differing) != 1:
            continue
        ((key, value),) = differing
        if own[key] and key in _SIZES:
            changes[key] = _size(case_of(other), key)
        elif key in _OPTIONS and not value:
            removals[key] = f"no {_OPTIONS[key][0]}"
        elif own[key] and key in _OPTIONS and _differs_in_words(case_of(other), failing, key):
            changes[key] = _option(case_of(other), key)
    changes |= removals
    return [changes[key] for key in own if key in changes]


def _differs_in_words(first: Case, second: Case, key: str) -> bool:
    """By one change that the words show. A view of another tensor is two changes."""
    same_tensors = [view == "plain" for view in first.views] == [view == "plain" for view in second.views]
    return same_tensors and _option(first, key) != _option(second, key)


@lru_cache(maxsize=2**16)
def _terms(case_id: str) -> dict[str, str]:
    """Each key of an id with its value, which is empty where the id leaves it out."""
    return dict.fromkeys(ids.KEYS, "") | dict(term.split("=") for term in case_id.split(","))


def _option(case: Case, key: str) -> str:
    _, words = _OPTIONS[key]
    return words(case) if callable(words) else words.format(_terms(case.id)[key])


def _size(case: Case, key: str) -> str:
    grouped = f" on {plural(case.kv_heads, 'KV head')}" if case.kv_heads != case.heads else ""
    dims = f"head dim {case.d}" + (f" ({case.dv} for V)" if case.dv != case.d else "")
    words = {
        "q": _lengths(case.q, "query", "queries"),
        "kv": _lengths(case.kv, "key", "keys"),
        "h": plural(case.heads, "head") + grouped,
        "d": dims,
        "dv": dims,
        "dtype": case.dtype,
        "b": plural(case.batch, "sequence"),
    }
    return words[key]


def _lengths(lengths: tuple[int, ...], noun: str, nouns: str) -> str:
    longest = plural(max(lengths), noun, nouns)
    return f"{min(lengths):,} to {longest}" if min(lengths) < max(lengths) else longest


def _window(case: Case) -> str:
    sides = case.window or (None, None)
    left, right = ("any number of keys" if side is None else plural(side, "key") for side in sides)
    if case.causal:
        return f"a window of {left} before the query's own"
    return f"a window of {left} to the left and {right} to the right"


def _views(case: Case) -> str:
    named = zip(_TENSORS, case.views, strict=True)
    return " and ".join(f"{tensor} {_VIEWS[view]}" for tensor, view in named if view != "plain")
