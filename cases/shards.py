"""How a context-parallel kernel's tokens are shared among its ranks, and the cases that aim at the ranks' edges."""

from collections.abc import Iterator

from attn_conformance.cases.capabilities import Capabilities
from attn_conformance.cases.case import Case
from attn_conformance.cases.tailoring import Wanted

SPLITS = ("contiguous", "zigzag", "striped")
MOST_RANKS = 64
_LEAST_SHARD = 24  # in tokens, so that a rank has a whole tile of 16 and part of another


def chunks_of(ranks: int, split: str) -> int:
    """Every length must be a multiple of this."""
    return 2 * ranks if split == "zigzag" else ranks


def tokens_of(rank: int, ranks: int, split: str, length: int) -> list[int]:
    """The positions that a rank holds, in its own order."""
    if split == "striped":
        return list(range(rank, length, ranks))
    chunks = [rank, 2 * ranks - 1 - rank] if split == "zigzag" else [rank]
    size = length // (ranks * len(chunks))
    return [position for chunk in chunks for position in range(chunk * size, (chunk + 1) * size)]


def rank_of(position: int, ranks: int, split: str, length: int) -> int:
    return next(rank for rank in range(ranks) if position in tokens_of(rank, ranks, split, length))


def at_the_edges(ranks: int, split: str, domain: Capabilities) -> Iterator[Wanted]:
    """Each with the family whose aim it shares. Fitting gives them the kernel's heads and dtypes."""
    unit = domain.length_multiple
    length = -(-_LEAST_SHARD * ranks // unit) * unit
    shard = length // ranks
    chunk = length // chunks_of(ranks, split)

    def case(options: str, *lengths: int) -> Case:
        spelt = "+".join(map(str, lengths or [length]))
        return Case.parse(f"q={spelt},kv={spelt},h=2,d=32,dtype=fp32,{options}".rstrip(","))

    # Under a causal mask, an early rank sees nothing of a later one's keys. A sentinel for that fails at low logits.
    for options in ("", "causal=br,b=2", "causal=br,values=offset", "causal=br,logits=-1e5", "causal=br,sinks=1"):
        yield Wanted(case(options), "ordinary")

    # A window that ends just before, on and just after the start of a rank's tokens, and one that passes over a rank.
    for left in sorted({0, 1, chunk - 1, chunk, chunk + 1, shard, shard + 1, length - shard - 1} - {-1}):
        yield Wanted(case(f"causal=br,window={left}:"), "windows")
    yield Wanted(case(f"window={chunk}:{chunk}"), "windows")
    yield Wanted(case("window=1:1"), "windows")
    yield Wanted(case(f"causal=br,chunk={chunk + 1}"), "windows")

    # The first sequence of a padded batch is half padding, so some ranks hold nothing else.
    for keyword in ("mask", "bias"):
        for pattern in ("left-pad", "right-pad", "single", "everything", "documents"):
            for causal in ("", ",causal=br"):
                yield Wanted(case(f"{keyword}={pattern},b=2,values=offset{causal}"), "empty-rows")

    # Documents that end before, on and after the first rank's last token, and one that crosses every rank.
    whole = 2 * length
    near = 2 * chunk // unit * unit
    ends = sorted({end for end in (near - unit, near, near + unit) if 0 < end < whole})
    documents = [(end, whole - end) for end in ends] + [(unit, whole - 2 * unit, unit)] * (whole > 2 * unit)
    for lengths in documents:
        for options in ("", "causal=br", f"causal=br,window={chunk}:"):
            yield Wanted(case(options, *lengths), "ordinary")
