"""The parts that KV is cut into for the `merge` clause."""

from collections.abc import Callable
from typing import Any

from attn_conformance.cases import features
from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.syntax import LENGTHS
from attn_conformance.cases.user_input import InputError


def _moved_by_cutting(value_of: Callable[[str], Any]) -> list[str]:
    """Cutting KV moves the diagonal, which changes what these features mean."""
    moved = [feature.key for feature in features.ALL if feature.positional and not feature.last_part_only]
    return [key for key in moved if value_of(key)]


def _check(case: Fields) -> None:
    parts = case.parts or ()
    if case.ragged or sum(parts) != case.kv[0] or not 2 <= len(parts) <= 64 or min(parts) < 0:
        raise InputError("parts takes 2 to 64 lengths that add up to kv, in a batch that is not ragged")
    if moved := _moved_by_cutting(vars(case).get):
        raise InputError(f"parts cannot be combined with {moved[0]}")
    if case.causal and (case.align != "br" or parts[-1] < case.q[0]):
        raise InputError("causal parts need causal=br and a last part of at least q keys")


def _draw(draw: Draw) -> tuple[int, int] | None:
    kv = draw.fields["kv"]
    causal = draw.fields["causal"]
    last = draw.fields["q"][0] if causal else 0  # the fewest keys of the last part
    if not draw.chance(15) or "ragged" in draw.taken or _moved_by_cutting(draw.fields.get):
        return None
    if kv[0] < last or (causal and draw.fields["align"] == "tl"):
        return None
    first = draw.integer(0, kv[0] - last)
    return first, kv[0] - first


FEATURE = Feature("parts", LENGTHS, check=_check, draw=_draw)
