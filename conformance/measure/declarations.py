"""The options of `@kernel` that are easily declared wrongly, so that a right kernel looks broken."""

from collections.abc import Iterator
from itertools import combinations

from attn_conformance.backends.layouts import LAYOUTS

Options = dict[str, str]


def alternatives(layout: str, align: str | None, lse_base: str | None, precision: str) -> Iterator[Options]:
    """Each way to declare them otherwise, the fewest changes first. One that is None stays as it is."""
    changes = [("lse_base", "2" if lse_base == "e" else "e")] if lse_base else []
    changes += [("align", "tl" if align == "br" else "br")] if align else []
    changes += [("layout", other)] if (other := LAYOUTS[layout].mistaken_for) else []
    changes += [("precision", "tf32"), ("precision", "scores16")] if precision == "fp32" else []
    each = (chosen for count in range(1, 5) for chosen in combinations(changes, count))
    return (dict(chosen) for chosen in each if len(dict(chosen)) == len(chosen))


def spelt(options: Options) -> str:
    return " and ".join(f'{option}="{value}"' for option, value in options.items())
