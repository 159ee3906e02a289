"""A covering set: every three values of the axes below meet in some cheap case.

Faults that need three ordinary things together, such as a format, a phase and a length, slip between families that
each stretch one axis. All the combinations would be thousands of cases, and a few hundred cover every three.
"""

from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path

from attn_conformance.cases.families.pieces import MAIN

# A value for each axis, as its place in the axis's list.
Choice = tuple[int, ...]

PHASES = ("decode", "draft", "chunked prefill", "prefill", "more queries than keys")
GROUPS = (1, 4, 7)
KEYS = ("short", "medium", "long")
BATCHES = ("one", "even", "ragged")
LAYOUTS = ("", "views=permuted+packed+packed+strided", "page=64")
FORMATS = (*MAIN, f"{MAIN[0]},fp8=kv", f"{MAIN[0]},fp8=qkv")
MASKS = ("", "causal=br", "causal=br,window=40:", "mask=random", "bias=dense")
AXES = (PHASES, GROUPS, KEYS, BATCHES, LAYOUTS, FORMATS, MASKS)

# The queries and the keys of each phase, at each length of keys. The more queries, the fewer keys stay cheap.
_LENGTHS = {
    "decode": ((1, 70), (1, 600), (1, 4100)),
    "draft": ((2, 70), (4, 600), (2, 4100)),
    "chunked prefill": ((19, 70), (70, 300), (20, 1100)),
    "prefill": ((37, 37), (130, 130), (270, 270)),
    "more queries than keys": ((40, 9), (100, 70), (200, 140)),
}
STORED = Path(__file__).parents[1] / "crossings.txt"


def crossings() -> Iterator[str]:
    """Read from a file, because `covering_set` takes seconds. `python -m` on this module writes the file."""
    yield from STORED.read_text().split()


def case_id(choice: Choice) -> str:
    phase, group, keys, batch, layout, number_format, mask = choice
    queries, length = _LENGTHS[PHASES[phase]][keys]
    shape = f"q={queries},kv={length}"
    if BATCHES[batch] == "even":
        shape += ",b=2"
    elif BATCHES[batch] == "ragged":  # a short request first, so that the long one starts at an odd place
        fewer = min(queries, 5)
        shape = f"q={fewer}+{queries},kv={5 if queries == length else 21}+{length}"
    # A fault in finding a head's keys needs two KV heads, which only short keys afford.
    kv_heads = 2 if KEYS[keys] == "short" or GROUPS[group] == 1 else 1
    heads = f"h={GROUPS[group] * kv_heads}/{kv_heads}"
    return ",".join(filter(None, (shape, heads, FORMATS[number_format], LAYOUTS[layout], MASKS[mask])))


def triples(choice: Choice) -> set[tuple[tuple[int, int], ...]]:
    return set(combinations(enumerate(choice), 3))


def covering_set() -> list[str]:
    """Greedy: each case is the one that meets the most new triples, and among those, the one with the least work."""
    choices = sorted(product(*(range(len(axis)) for axis in AXES)), key=_work)
    unmet = {choice: triples(choice) for choice in choices}
    chosen: list[Choice] = []
    while True:
        best = max(unmet, key=lambda choice: len(unmet[choice]))
        met = set(unmet[best])
        if not met:
            return [case_id(choice) for choice in sorted(chosen)]
        chosen.append(best)
        for left in unmet.values():
            left -= met


def _work(choice: Choice) -> tuple[int, Choice]:
    _, group, keys, batch, *_ = choice
    return 2 * keys + group + (BATCHES[batch] == "even"), choice


if __name__ == "__main__":
    STORED.write_text("".join(f"{text}\n" for text in covering_set()))
