"""Gives a draft other lengths. Its window, its chunks and its parts move along, so that they mean what they did."""

import math

from attn_conformance.cases import aims
from attn_conformance.cases.capabilities import Capabilities
from attn_conformance.cases.drafts import draft_of
from attn_conformance.cases.fields import Fields

_CORPUS_TILE = 64  # the corpus's lengths are chosen to cross the edges of tiles of this size
_MOST_TILES_KEPT = 3


def in_whole_tiles(draft: Fields, domain: Capabilities) -> Fields:
    multiple = domain.length_multiple

    def whole(length: int) -> int:
        if length and length % multiple == 0:
            return length
        # A length that spanned several of the corpus's tiles spans several of the kernel's.
        spanned = min(math.ceil(length / _CORPUS_TILE), _MOST_TILES_KEPT)
        return multiple * max(1, spanned, math.ceil(length / multiple))

    if "prefill" not in domain.features:
        return with_lengths(draft, domain, draft.q, tuple(map(whole, draft.kv)))
    rounded = {}
    for queries, keys in set(zip(draft.q, draft.kv, strict=True)):
        new_queries = whole(queries)
        new_keys = whole(keys)
        # The longer side stays the longer.
        if queries < keys:
            new_keys = max(new_keys, new_queries + multiple)
        elif queries > keys:
            new_queries = max(new_queries, new_keys + multiple)
        rounded[queries, keys] = (new_queries, new_keys)
    q, kv = zip(*map(rounded.__getitem__, zip(draft.q, draft.kv, strict=True)), strict=True)
    return with_lengths(draft, domain, q, kv)


def no_longer_than(draft: Fields, domain: Capabilities, most: int) -> Fields:
    """All lengths shrink in proportion, so that the shape stays, but for short ones, which stay as they are."""
    multiple = domain.length_multiple
    most -= most % multiple
    longest = aims.longest(draft)

    def shorter(length: int) -> int:
        scaled = max(length * most // longest, min(16, most // 2), 1)
        return min(length, scaled + -scaled % multiple)

    return with_lengths(draft, domain, tuple(map(shorter, draft.q)), tuple(map(shorter, draft.kv)))


def with_lengths(draft: Fields, domain: Capabilities, q: tuple[int, ...], kv: tuple[int, ...]) -> Fields:
    """With every option that counts keys moved along."""
    other = draft_of(draft, q=q, kv=kv)
    if draft.parts and kv[0] != draft.kv[0]:
        other = draft_of(other, parts=_parts(draft.parts, kv[0], domain.length_multiple))
    if draft.shared and draft.shared > min(other.held) > 0:
        other = draft_of(other, shared=min(other.held))
    return with_edges_moved(draft, other, domain)


def _parts(parts: tuple[int, ...], keys: int, multiple: int) -> tuple[int, ...]:
    """In proportion, and in whole tiles. The longest takes what is left, and an empty part stays empty."""
    tiles = keys // multiple
    scaled = [multiple * max(1, part * tiles // sum(parts)) if part else 0 for part in parts]
    longest = max(range(len(parts)), key=lambda number: (parts[number], number))
    scaled[longest] += keys - sum(scaled)
    return tuple(scaled)


def with_edges_moved(before: Fields, after: Fields, domain: Capabilities) -> Fields:
    """A window or a chunk that hid keys still hides some, and one that hid none still hides none."""
    fixed = {key for key, value in domain.always if value is not None}
    if after.window and "window" not in fixed:
        sides = zip(after.window, aims.reach(before), aims.reach(after), strict=True)
        # A side of 0 is the diagonal, whatever the lengths.
        window = tuple(side and _edge(side, old, new) for side, old, new in sides)
        after = draft_of(after, window=window)
    if after.chunk and "chunk" not in fixed:
        after = draft_of(after, chunk=max(1, _edge(after.chunk, aims.longest(before), aims.longest(after))))
    return after


def _edge(size: int, old_reach: int, new_reach: int) -> int:
    """A size hides keys if it is less than the reach."""
    if size >= old_reach - 1:  # it was about the very last key, and stays as far from that
        return max(0, size + new_reach - old_reach)
    if size >= new_reach:
        return size * max(new_reach, 0) // old_reach
    return size
