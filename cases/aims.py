"""Aims: what makes a case worth asking, and so what must survive when it is fitted to a kernel's domain.

A fitted case keeps every option of its origin, such as its logits, its views and its poison. An aim adds facts about
the shape, which fitting may otherwise change.
"""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from attn_conformance.cases import kv_formats
from attn_conformance.cases.fields import USUAL_HEAD_DIMS, Fields

# A fitted case keeps a fact if it has the same value there, or if the origin's value is false.
Fact = Callable[[Fields], Hashable]

_HIDE_WHOLE_ROWS = ("rows", "everything")


@dataclass(frozen=True)
class Aim:
    keeps: tuple[Fact, ...] = ()
    tells_apart: tuple[Fact, ...] = ()  # these need not survive, but cases that differ in one are no duplicates
    any_options: bool = False  # an option that the kernel lacks is turned off, where it would lose the aim
    exact: bool = False  # it stands for a model's call, so it is given no option that would change the result
    cost: int = 2**21  # what a fitted case may cost, in scores, unless its origin costs about as much

    def kept(self, origin: Fields, fitted: Fields) -> bool:
        for fact in (*_OF_OPTIONS, *self.keeps):
            wanted = fact(origin)
            if wanted and fact(fitted) != wanted:
                return False
        return True

    def facts(self, case: Fields) -> tuple[Hashable, ...]:
        return tuple(fact(case) for fact in (*_OF_OPTIONS, *self.keeps, *self.tells_apart))


def reach(case: Fields) -> tuple[int, int]:
    """A window's left side hides a key if it is less than the first of these, and its right side likewise."""
    queries = max(case.q) - 1
    keys = max(case.kv) - 1
    return (keys, queries) if case.align == "br" else (queries, keys)


def window_hides(case: Fields) -> bool:
    if not case.window:
        return False
    left, right = case.window
    to_left, to_right = reach(case)
    if left is not None and left < to_left:
        return True
    return right is not None and right < to_right and not case.causal


def chunk_hides(case: Fields) -> bool:
    return case.chunk is not None and case.chunk < max(*case.q, *case.kv)


def has_neighbours(case: Fields) -> bool:
    """Poison and a shared prefix are about the other requests."""
    return bool(case.poison or case.shared) and case.batch > 1


def empty_part(case: Fields) -> bool:
    return 0 in (case.parts or ())


# Every aim keeps these: an option that is still there, and has no effect, asks nothing.
_OF_OPTIONS: tuple[Fact, ...] = (window_hides, chunk_hides, has_neighbours, empty_part)


def empty_rows(case: Fields) -> bool:
    """Whether some query sees no key."""
    patterns = (case.mask, case.bias)
    if any(pattern in _HIDE_WHOLE_ROWS for pattern in patterns):
        return True
    if "left-pad" in patterns and case.causal and case.q == case.kv:
        return True
    left, right = case.window or (None, None)
    if case.causal:
        right = 0
    # Queries that outnumber the keys lie before the first key under `br`, and past the last under `tl`.
    slack = right if case.align == "br" else left
    for queries, keys in zip(case.q, case.kv, strict=True):
        if queries and not keys:
            return True
        if slack is not None and queries - keys > slack:
            return True
    return False


def no_keys(case: Fields) -> bool:
    return 0 in case.kv


def no_queries(case: Fields) -> bool:
    return 0 in case.q


def off_diagonal(case: Fields) -> int:
    """1 if queries outnumber keys in a sequence, else -1 if keys outnumber queries in one, else 0."""
    if any(map(operator.gt, case.q, case.kv)):
        return 1
    return 0 if case.q == case.kv else -1


def longest(case: Fields) -> int:
    """It decides how full the last tile is."""
    return max(*case.q, *case.kv)


def partial_tile(case: Fields) -> bool:
    """Of 128."""
    return any(length % 128 for length in (*case.q, *case.kv))


def long_keys(case: Fields) -> bool:
    return max(case.kv) > 512


def long_queries(case: Fields) -> bool:
    return max(case.q) > 512


def query_bits(case: Fields) -> int:
    """How many bits it takes to number the queries of a sequence."""
    return (max(case.q) - 1).bit_length()


def causal(case: Fields) -> bool:
    """A lone query on the last key sees every key either way."""
    return case.causal and (max(case.q) > 1 or case.align == "tl")


def decode(case: Fields) -> bool:
    return max(case.q) == 1


def phase(case: Fields) -> str:
    if decode(case):
        return "decode"
    if off_diagonal(case) == 1:
        return "more queries than keys"
    if case.q == case.kv:
        return "prefill"
    return "draft" if max(case.q) <= 8 else "chunked prefill"


def batched(case: Fields) -> bool:
    return case.batch > 1


def ragged(case: Fields) -> bool:
    return case.ragged


def mixed_step(case: Fields) -> bool:
    """Short requests beside a long one. Where a kernel cannot decode, they are the shortest that it takes."""
    return max(case.q) > 2 * min(case.q)


def large_batch(case: Fields) -> int:
    """How many of the limits of 8 and 10 bits it reaches."""
    return sum(case.batch >= limit for limit in (256, 1024))


def several_waves(case: Fields) -> bool:
    return case.batch * case.heads > 528


def grouped(case: Fields) -> bool:
    return case.heads != case.kv_heads


def group(case: Fields) -> int:
    return case.heads // case.kv_heads


def many_heads(case: Fields) -> int:
    """How many of the limits of 6 and 7 bits it passes."""
    return sum(case.heads > limit for limit in (64, 128))


def own_value_dim(case: Fields) -> bool:
    return case.dv != case.d


def rare_head_dim(case: Fields) -> tuple[int, int] | None:
    return None if case.d == case.dv and case.d in USUAL_HEAD_DIMS.values() else (case.d, case.dv)


def kind_of_format(case: Fields) -> str | None:
    """A case about scales asks the same in any format. These two kinds are about something else."""
    if case.kv_format == kv_formats.MLA:
        return "latent"
    return "16 bits" if case.kv_format in kv_formats.SIXTEEN_BITS else None


def _layer(case: Fields) -> Hashable:
    return case.heads, case.kv_heads, case.d, case.dv, case.dtype, case.latent


def _seen_keys(case: Fields) -> Hashable:
    """How a model masks. The alignment matters only off the diagonal."""
    placed = causal(case) or case.window or case.chunk or case.alibi
    alignment = case.align if placed and case.q != case.kv else None
    return causal(case), case.window, case.chunk, alignment


def _step(case: Fields) -> Hashable:
    """A draft and a chunk of a prompt differ only in length."""
    return decode(case), off_diagonal(case), case.batch, case.ragged


def _band(case: Fields) -> Hashable:
    return case.window, case.chunk


def _as_causal(case: Fields) -> bool:
    return case.causal or decode(case)


def _as_noncausal(case: Fields) -> bool:
    return not case.causal and not decode(case)


# Any shape will do.
PLAIN = Aim()
# Of a case that was drawn at random.
ANYTHING = Aim(any_options=True)
# Of a model's case: only its lengths and its pages may move.
OF_MODEL = Aim(keeps=(_layer, _seen_keys, _step, no_keys, no_queries), tells_apart=(longest,), exact=True, cost=2**26)
# Of an edge case at a model's layer, which may move to any phase and batch.
OF_LAYER = Aim(
    keeps=(_layer, _band, _as_causal, _as_noncausal, empty_rows, no_keys, no_queries), exact=True, cost=OF_MODEL.cost
)
