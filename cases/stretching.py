"""Stretches one or two axes of a drawn case to the sizes that models run, and trims the others to bound its cost."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

from attn_conformance.cases import features
from attn_conformance.cases.case import Case
from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.user_input import InputError


def cost(case: Fields) -> int:
    """Elements of the largest kind of tensor: Q, K as it is stored, the scores, or a mask and a bias."""
    width = max(case.d, case.dv)
    # Pages are rounded up, and a cache without pages is padded, which costs less than keys that are judged.
    keys = max(sum(case.kv) + case.batch * ((case.page or 1) - 1), case.batch * max(case.kv) // 4)
    # Some kernels repeat K and V for each head of a group, so a large group counts too.
    heads = max(case.kv_heads, case.heads // 4)
    masks = sum(feature.elements(case) for feature in features.WITH_ELEMENTS if feature.is_on(case))
    return max(sum(case.q) * case.heads * width, keys * heads * width, case.scores, masks)


def _with_heads(case: Fields, kv_heads: int, group: int) -> Fields:
    return replace(case, kv_heads=kv_heads, heads=kv_heads * group)


def _group_of(case: Fields) -> int:
    return case.heads // case.kv_heads


def _first(case: Fields, lengths: tuple[int, ...], length: int) -> tuple[int, ...]:
    """Only a ragged batch can have one long sequence among short ones."""
    return (length, *lengths[1:]) if case.ragged else (length,) * case.batch


def _prompt(case: Fields, length: int) -> Fields:
    return replace(case, q=_first(case, case.q, length), kv=_first(case, case.kv, length))


def _batch(case: Fields, size: int) -> Fields:
    return replace(case, q=tuple(islice(cycle(case.q), size)), kv=tuple(islice(cycle(case.kv), size)))


def _decodes(case: Fields, count: int) -> Fields:
    """A serving step: the case's own sequences after many that decode."""
    return replace(case, q=(1,) * count + case.q, kv=(case.kv[-1] % 32 + 1,) * count + case.kv)


class Axis(NamedTuple):
    most: int
    stretch: Callable[[Fields, int], Fields]
    needs: tuple[str, ...] = ()


# In the order in which they are applied.
AXES = {
    "group": Axis(128, lambda case, size: _with_heads(case, case.kv_heads, size), ("gqa",)),
    "heads": Axis(160, lambda case, size: _with_heads(case, size, _group_of(case))),
    "queries": Axis(8200, lambda case, size: replace(case, q=_first(case, case.q, size)), ("prefill",)),
    "keys": Axis(2**17, lambda case, size: replace(case, kv=_first(case, case.kv, size))),
    "prompt": Axis(8200, _prompt, ("prefill",)),
    "batch": Axis(4200, _batch, ("batch",)),
    "decodes": Axis(300, _decodes, ("batch", "ragged")),
}


def draw_sizes(draw: Draw) -> dict[str, int]:
    """Most often none. A case shrinks by losing an axis or by lowering its size."""
    names = [name for name, axis in AXES.items() if all(map(draw.allows, axis.needs))]
    if draw.fields["latent"]:
        names.remove("heads")
    sizes = {}
    count = draw.pick(0, 0, 0, 0, 0, 0, 0, 1, 1, 2)
    for _ in range(count):
        # Hypothesis favours small numbers in a wide range, so the size is a step of a narrow one, plus a little.
        name = draw.pick(*names)
        step = draw.integer(1, 100)
        more = draw.integer(0, 15)
        sizes[name] = min(AXES[name].most, math.ceil(AXES[name].most * (step / 100) ** 2) + more)
    if draw.few_variants and "group" in sizes:
        sizes["group"] = 7  # some kernels compile for each group
    return sizes


def _halves(lengths: tuple[int, ...]) -> tuple[int, ...]:
    return tuple((length + 1) // 2 for length in lengths)


def _trimmed(case: Fields) -> Iterator[Fields]:
    yield replace(case, q=_halves(case.q), kv=_halves(case.kv))
    yield _with_heads(case, (case.kv_heads + 1) // 2, _group_of(case))
    yield _batch(case, (case.batch + 1) // 2)
    if not case.latent:
        yield _with_heads(case, case.kv_heads, min(_group_of(case), 2))


def _applied(case: Fields, sizes: dict[str, int]) -> Fields:
    for name, axis in AXES.items():
        if sizes.get(name):
            case = axis.stretch(case, sizes[name])
    return case


def stretched(case: Case, sizes: dict[str, int], limit: int) -> Case:
    """`case` with these sizes, at a cost of at most `limit`. The other axes give way first, and then the sizes."""

    def cost_of(base: Fields) -> int:
        return cost(_applied(base, sizes))

    base = Fields(**{name: getattr(case, name) for name in Fields.__dataclass_fields__})
    while cost_of(base) > limit:
        smaller = min(_trimmed(base), key=cost_of)
        if cost_of(smaller) >= cost_of(base):
            break
        base = smaller
    while any(sizes.values()) and cost_of(base) > limit:
        sizes = {name: size * 7 // 8 for name, size in sizes.items()}
    fields = _applied(base, sizes)
    if case.parts and fields.kv[0] != case.kv[0]:
        first = fields.kv[0] * case.parts[0] // max(1, case.kv[0])
        fields = replace(fields, parts=(first, fields.kv[0] - first))
    # Parts do not go with every shape, and two stretches can give more heads than a case may have.
    for parts in (fields.parts, None):
        with suppress(InputError):
            return Case(**vars(replace(fields, parts=parts)))
    return case
