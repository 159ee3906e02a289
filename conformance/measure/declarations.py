"""The options of `@kernel` that are easily declared wrongly, so that a right kernel looks broken."""

from collections.abc import Iterator
from itertools import combinations

from attn_conformance.backends.layouts import LAYOUTS

Options = dict[str, str]


def alternatives(layout: str, align: str | None, lse_base: str | None, precision: str) -> Iterator[Options]:
    """Each way to declare them otherwise, the fewest changes first. One that is None stays as it is."""
    changes = []
    if lse_base:
        changes.append(("lse_base", "2" if lse_base == "e" else "e"))
    if align:
        changes.append(("align", "tl" if align == "br" else "br"))
    if other_layout := LAYOUTS[layout].mistaken_for:
        changes.append(("layout", other_layout))
    if precision == "fp32":
        changes += [("precision", "tf32"), ("precision", "scores16")]
    if precision != "int8":
        changes.append(("precision", "int8"))
    for count in range(1, len(changes) + 1):
        for chosen in combinations(changes, count):
            options = dict(chosen)
            if len(options) == count:  # no option is changed twice
                yield options


def spelt(options: Options) -> str:
    return " and ".join(f'{option}="{value}"' for option, value in options.items())
