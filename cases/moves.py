"""Moves a case into a domain, one axis at a time. The aim is checked after each, so that a lost aim has a reason."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from attn_conformance.cases import aims, features, kv_formats
from attn_conformance.cases.aims import Aim
from attn_conformance.cases.capabilities import ONLY_SQUARE, Capabilities, lacking, only_with
from attn_conformance.cases.case import Case
from attn_conformance.cases.drafts import cost, draft_of
from attn_conformance.cases.fields import USUAL_HEAD_DIMS, Fields
from attn_conformance.cases.resizing import in_whole_tiles, no_longer_than, with_edges_moved, with_lengths
from attn_conformance.cases.user_input import InputError

# The features that describe a shape. A move can take each of these away; every other is an option.
_OF_SHAPE = frozenset({"ragged", "prefill", "batch", "gqa", "dv", "causal", "noncausal", "br", "tl", "lookahead"})
_NEAREST_DTYPES = {"fp32": ("fp16", "bf16"), "bf16": ("fp16", "fp32"), "fp16": ("bf16", "fp32")}
_LATENT_DIMS = (576, 512)
_LATENT_HEADS = ((16, 1), (32, 1), (64, 1), (128, 1))  # what MLA kernels are written for
# For a kernel that must have an option, and a case that lacks it. One value each, because kernels compile for it.
_WHEN_REQUIRED = {"softcap": 50.0, "chunk": 64, "topk": 100, "mask": "random", "bias": "dense", "fp8": "qkvo"}
_REQUIRED_WINDOW = 100
TOO_LARGE = "takes no case of this kind that is small enough"


class Lost(Exception):
    """The domain rules the aim out. The message completes a sentence about the kernel, as `why_not` does."""


def finished(draft: Fields) -> Case:
    try:
        return Case(**vars(draft))
    except InputError as error:
        raise Lost(f"takes no case of this kind, because {error}") from None


def moved(case: Case, aim: Aim, domain: Capabilities) -> Fields:
    """The fields of the nearest case in `domain`, which are not yet checked against one another."""
    origin = _with_options_taken(case, aim, domain)
    if aim.exact:  # a model's window stays as it is, whatever the lengths
        own = [(key, getattr(case, key)) for key in ("window", "chunk") if getattr(case, key)]
        domain = replace(domain, always=(*domain.always, *own))
    in_format = _after(_MOVES_OF_FORMAT, origin, aim, domain)
    draft = _in_shape(in_format, aim, domain)
    if isinstance(draft, str):
        raise Lost(draft)
    return _small_enough(origin, draft, aim, domain)


def _after(moves: Sequence["Move"], origin: Fields, aim: Aim, domain: Capabilities) -> Fields:
    draft = origin
    for move in moves:
        for draft, reason in move(draft, aim, domain):  # noqa: B020 - each step starts from the one before
            if not aim.kept(origin, draft):
                raise Lost(reason)
    return draft


@lru_cache(maxsize=64)
def _in_shape(draft: Fields, aim: Aim, domain: Capabilities) -> Fields | str:
    """Or why the aim is lost. A family asks a case in several formats in a row, and these often move to one."""
    try:
        return _after(_MOVES_OF_SHAPE, draft, aim, domain)
    except Lost as lost:
        return str(lost)


def _with_options_taken(case: Case, aim: Aim, domain: Capabilities) -> Fields:
    missing = case.features - domain.features - _OF_SHAPE
    if not missing:
        return draft_of(case)
    if not aim.any_options:
        raise Lost(lacking(missing))
    off: dict[str, Any] = {}
    for feature in case.in_use:  # a feature comes after the one that it goes with
        if not missing.isdisjoint(feature.words) or feature.only_with in off:
            off[feature.key] = feature.default
    return draft_of(case, **off)


# A move yields the draft after each of its steps, with the limit that called for the step.
Steps = Iterator[tuple[Fields, str]]
Move = Callable[[Fields, Aim, Capabilities], Steps]


def _move_kv_format(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    if draft.kv_format not in domain.kv_formats:
        draft = _in_a_format_taken(draft, aim, domain)
        yield draft, domain.only_formats
    if draft.latent and not domain.latent and kv_formats.gives_k_for_v(draft.kv_format):
        yield draft_of(draft, latent=False), "reads no V from the stored rows of K"


def _in_a_format_taken(draft: Fields, aim: Aim, domain: Capabilities) -> Fields:
    options = [_in_format(draft, name) for name in domain.kv_formats if name]
    if not options or (aim.exact and draft.kv_format):
        raise Lost(domain.only_formats)
    # Where several formats will do, they take turns.
    turn = sum(draft.q) + sum(draft.kv) + draft.heads + draft.seed
    options = options[turn % len(options) :] + options[: turn % len(options)]
    return max(options, key=lambda other: (aim.kept(draft, other), other.d == draft.d))


def _in_format(draft: Fields, name: str) -> Fields:
    stored = kv_formats.FORMATS[name]
    if name == kv_formats.MLA:
        return draft_of(with_head_dims(draft, *kv_formats.MLA_DIMS), kv_format=name, latent=True)
    d, dv = (width + -width % stored.multiple for width in (draft.d, draft.dv))
    return draft_of(with_head_dims(draft, d, dv), kv_format=name, dtype=draft.dtype if stored.is_scaled else "fp32")


def _move_dtype(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    if draft.dtype in domain.dtypes:
        return
    for dtype in _NEAREST_DTYPES[draft.dtype]:
        if dtype in domain.dtypes:
            other = draft_of(draft, dtype=dtype)
            # To the head dim that the corpus has for that dtype, which the kernel has then compiled already.
            if domain.head_dims is None and draft.d == draft.dv == USUAL_HEAD_DIMS[draft.dtype] and not aim.exact:
                other = with_head_dims(other, USUAL_HEAD_DIMS[dtype], USUAL_HEAD_DIMS[dtype])
            yield other, f"takes no {draft.dtype}"
            return
    raise Lost(f"takes no {draft.dtype}")


def _move_head_dims(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    dims = domain.head_dims
    reason = domain.only_head_dims
    if domain.latent or ("dv", None) in domain.always:
        if dims and {draft.d, draft.dv} == {max(dims), min(dims)} and draft.latent == domain.latent:
            return
        # Of the two head dims that such a kernel declares, the wider is that of Q and K.
        d, dv = (max(dims), min(dims)) if dims else _LATENT_DIMS
        if domain.latent and not draft.latent:
            reason = "takes no V apart from K"
    else:
        d = _nearest(draft.d, dims)
        dv = d if draft.dv == draft.d else _nearest(draft.dv, dims)
        if dv != d and "dv" not in domain.features:
            dv = d
            reason = lacking(frozenset({"dv"}))
        if (d, dv) == (draft.d, draft.dv):
            return
    yield draft_of(with_head_dims(draft, d, dv), latent=domain.latent), reason


def with_head_dims(draft: Fields, d: int, dv: int) -> Fields:
    rotary = draft.rotary and min(draft.rotary, d - d % 2)
    return draft_of(draft, d=d, dv=dv, rotary=rotary)


def _nearest(size: int, sizes: tuple[int, ...] | None) -> int:
    """By ratio, and the larger of two that are as near."""
    if sizes is None or size in sizes:
        return size
    return min(sizes, key=lambda other: (max(other, size) / min(other, size), -other))


def head_pairs(domain: Capabilities) -> tuple[tuple[int, int], ...] | None:
    """Those that a fitted case may have."""
    if domain.heads is None and domain.latent:
        return _LATENT_HEADS if "gqa" in domain.features else None
    return domain.heads


def _move_heads(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    # A model's heads are what the kernel must serve, whether or not they are the usual ones.
    pairs = domain.heads if aim.exact else head_pairs(domain)
    if pairs is None:
        if draft.heads != draft.kv_heads and "gqa" not in domain.features:
            yield draft_of(draft, kv_heads=draft.heads), lacking(frozenset({"gqa"}))
        return
    if (draft.heads, draft.kv_heads) in pairs:
        return

    def distance(pair: tuple[int, int]) -> tuple[bool, float, float]:
        other = draft_of(draft, heads=pair[0], kv_heads=pair[1])
        in_group = abs(math.log2(aims.group(other) / aims.group(draft)))
        in_heads = abs(math.log2(other.heads / draft.heads))
        return not aim.kept(draft, other), round(in_group, 6), round(in_heads, 6)

    heads, kv_heads = min(pairs, key=distance)
    yield draft_of(draft, heads=heads, kv_heads=kv_heads), replace(domain, heads=pairs).only_heads


def _move_page(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    if draft.page is not None and domain.page_sizes and draft.page not in domain.page_sizes:
        yield draft_of(draft, page=_nearest(draft.page, domain.page_sizes)), f"takes no page size {draft.page}"


def _move_causal(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    takes = domain.features
    left, right = draft.window or (None, None)
    if draft.causal and "causal" not in takes:
        # A right side of 0 hides what causal masking hid, which for a lone query is nothing.
        window = draft.window and (left, right if aims.decode(draft) else 0)
        yield draft_of(draft, causal=False, window=window), lacking(frozenset({"causal"}))
    elif not draft.causal and "noncausal" not in takes:
        window = None if left is None else (left, None)
        yield draft_of(draft, causal=True, window=window), lacking(frozenset({"noncausal"}))
    elif right and not draft.causal and "lookahead" not in takes:
        yield draft_of(draft, window=(left, 0)), lacking(frozenset({"lookahead"}))


def _move_batch(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    if draft.batch > 1 and "batch" not in domain.features:
        queries, keys = _largest_sequence(draft)
        yield with_lengths(draft, domain, (queries,), (keys,)), lacking(frozenset({"batch"}))
    elif "ragged" not in domain.features and draft.ragged:
        queries, keys = _largest_sequence(draft)
        even = with_lengths(draft, domain, (queries,) * draft.batch, (keys,) * draft.batch)
        yield even, lacking(frozenset({"ragged"}))


def _largest_sequence(draft: Fields) -> tuple[int, int]:
    return max(zip(draft.q, draft.kv, strict=True), key=lambda lengths: (lengths[0] * lengths[1], lengths))


def _move_phase(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    if "prefill" not in domain.features and set(draft.q) != {1}:
        yield with_lengths(draft, domain, (1,) * draft.batch, draft.kv), lacking(frozenset({"prefill"}))
    elif domain.self_attention and draft.q != draft.kv:
        lengths = tuple(map(max, draft.q, draft.kv))
        yield with_lengths(draft, domain, lengths, lengths), ONLY_SQUARE


def _move_alignment(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    if draft.align in domain.features:
        return
    other = "tl" if draft.align == "br" else "br"
    reason = lacking(frozenset({draft.align}))
    positional = draft.causal or draft.window or draft.chunk or draft.alibi
    if draft.q == draft.kv or not positional:  # the two alignments agree
        return
    if other not in domain.features:
        lengths = tuple(map(max, draft.q, draft.kv))
        yield with_lengths(draft, domain, lengths, lengths), reason
    elif other == "tl" and aims.decode(draft) and not (draft.window or draft.chunk or draft.alibi):
        # A lone query on the first key would see that key alone. On the last it sees all, as it does with no mask.
        changes = {"causal": False} if "noncausal" in domain.features else {"align": "tl"}
        yield draft_of(draft, **changes), reason
    else:
        yield with_edges_moved(draft, draft_of(draft, align=other), domain), reason


def _move_to_required(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    for key, value in domain.always:
        if key == "dv":
            continue
        current = getattr(draft, key)
        is_on = features.BY_KEY[key].is_on(draft)
        if is_on and value in (None, current):
            continue
        if aim.exact and key != "append":  # which gives the same result as a cache that already holds the keys
            raise Lost(only_with(key))
        draft = with_required(draft, domain, key, value)
        yield draft, only_with(key)


def with_required(draft: Fields, domain: Capabilities, key: str, value: Any) -> Fields:
    if key == "append":
        keys = tuple(map(max, draft.q, draft.kv))  # each query brings a key
        return draft_of(with_lengths(draft, domain, draft.q, keys), append=True)
    if key == "parts":
        last = max(draft.kv[0] // 2, draft.q[0] if draft.causal else 0)
        return draft_of(draft, parts=(draft.kv[0] - last, last))
    if value is None:
        usual = _WHEN_REQUIRED | {"window": (_REQUIRED_WINDOW, None if draft.causal else 0)}
        value = usual.get(key, True)
    fixed = draft_of(draft, **{key: value})
    # The lengths follow the edge of a window or a chunk, so that each sequence ends as far past it as it did.
    own_span = _span(draft, key)
    span = _span(fixed, key)
    if own_span is None or span is None:
        return fixed
    keys = tuple(max(1, n + span - own_span) if n >= own_span - 1 else n for n in draft.kv)
    return with_lengths(fixed, domain, keys if draft.q == draft.kv else draft.q, keys)


def _span(draft: Fields, key: str) -> int | None:
    """How many keys back a query sees under this option."""
    if key == "window" and draft.window and draft.window[0] is not None:
        return draft.window[0] + 1
    return draft.chunk if key == "chunk" else None


def _move_lengths(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    multiple = domain.length_multiple
    if multiple > 1:
        whole = in_whole_tiles(draft, domain)
        if (whole.q, whole.kv) != (draft.q, draft.kv):
            draft = whole
            yield draft, domain.only_multiples
    if domain.max_length is not None and aims.longest(draft) > domain.max_length:
        yield no_longer_than(draft, domain, domain.max_length), domain.only_up_to


def _check_parts(draft: Fields, aim: Aim, domain: Capabilities) -> Steps:
    """Each part is a call of its own, which the kernel must take too. A merge op is given no such call."""
    if draft.parts and ("parts", None) not in domain.always:
        if domain.self_attention:
            raise Lost(ONLY_SQUARE)
        if domain.length_multiple > 1 and min(draft.parts) < domain.length_multiple:
            raise Lost(domain.only_multiples)
    yield from ()


_MOVES_OF_FORMAT: tuple[Move, ...] = (_move_kv_format, _move_dtype, _move_head_dims)
_MOVES_OF_SHAPE: tuple[Move, ...] = (
    _move_heads,
    _move_page,
    _move_causal,
    _move_batch,
    _move_phase,
    _move_alignment,
    _move_to_required,
    _move_lengths,
    _check_parts,
)


def _small_enough(origin: Fields, draft: Fields, aim: Aim, domain: Capabilities) -> Fields:
    now = cost(draft)
    if now <= aim.cost:
        return draft
    # However large the domain's tiles and heads, there is room for two sequences of two tiles.
    fewest_heads = min(head_pairs(domain) or [(1, 1)])[0]
    limit = max(aim.cost, 2 * cost(origin), 8 * fewest_heads * domain.length_multiple**2)
    while now > limit:
        for smaller in _smaller(draft, domain):
            if cost(smaller) < now and aim.kept(origin, smaller):
                draft = smaller
                now = cost(smaller)
                break
        else:
            raise Lost(TOO_LARGE)
    return draft


def _smaller(draft: Fields, domain: Capabilities) -> Iterator[Fields]:
    """What matters least gives way first."""
    pairs = head_pairs(domain)
    if pairs is None:
        kv_heads = (draft.kv_heads + 1) // 2
        pairs = ((kv_heads * aims.group(draft), kv_heads), (min(aims.group(draft), 2), 1))
    for heads, kv_heads in pairs:
        if heads < draft.heads:
            yield draft_of(draft, heads=heads, kv_heads=kv_heads)
    if draft.batch > 2:
        batch = (draft.batch + 1) // 2
        yield with_lengths(draft, domain, draft.q[:batch], draft.kv[:batch])
    most = aims.longest(draft) * 3 // 4
    if most >= domain.length_multiple:
        yield no_longer_than(draft, domain, most)
