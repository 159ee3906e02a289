"""The edge cases at one kind of layer's heads and dims. As with the phases, no case here may change or go."""

from collections.abc import Iterator

from attn_conformance.cases.case import Case
from attn_conformance.cases.models.phases import LayerLoad

EDGES = "edges"
_LOGITS = (-1e4, 100.0)
_SPIKES = ("spike-first", "spike-last", "rising")


def edges(load: LayerLoad) -> Iterator[Case]:
    if load.layer.prefills:
        yield from _of_prefill(load)
    if load.layer.decodes:
        for causal in (True, False):
            yield from _of_decode(load, causal)
    if load.layer.span:
        yield from _of_span(load, load.layer.span)


def _of_prefill(load: LayerLoad) -> Iterator[Case]:
    case = load.case
    length = min(load.layer.length or 130, 257)
    yield from (case(length, logits=logits) for logits in _LOGITS)
    yield from (case(length, values=values) for values in _SPIKES)
    yield case(length, b=3, poison="nan")
    yield case(length, reuse="dirty")
    yield case(length, b=2, views=("packed", "packed", "packed", "plain"))  # slices of one fused projection
    if load.layer.length:
        return
    yield from (case(n) for n in (1, 63, 64, 65, 127, 128, 129, 257))
    yield from (case(0, 5), case(5, 0), case([5, 0, 70]), case([65, 3, 128], poison="nan"))
    if load.layer.causal:
        yield from (case(70, 5), case([130, 9, 4], [2, 0, 64]))  # rows before the first key
        yield from (case(q, kv) for q, kv in ((64, 129), (129, 256), (127, 257)))
        yield case(70, 256, align="tl")  # a prompt in a cache of fixed size
        yield from (case([33, 1, 64], [63, 65, 256], page=page, poison="nan") for page in (1, 64))


def _of_decode(load: LayerLoad, causal: bool) -> Iterator[Case]:
    case = load.case
    yield from (case(1, keys, b=2, causal=causal) for keys in (0, 1, 128, 257))
    yield from (case(1, 300, causal=causal, logits=logits) for logits in _LOGITS)
    yield from (case(1, 1025, causal=causal, values=values) for values in _SPIKES)
    yield case(1, 130, b=3, causal=causal, poison="nan")
    yield case(1, [130, 0, 1, 0], causal=causal)  # engines pad a batch with empty requests
    for page in (1, 16, 64, 256):
        yield case(1, [page, page + 1, 2 * page - 1, 3 * page], causal=causal, page=page, poison="nan")
    yield case(1, 1025, b=2, causal=causal, splits=7, values="segments")
    yield from (case(1, 300, b=2, causal=causal, reuse=reuse) for reuse in ("dirty", "graph"))


def _of_span(load: LayerLoad, span: int) -> Iterator[Case]:
    """Around the first key that a window or a chunk hides."""
    layer = load.layer
    case = load.case
    around = [max(1, span - 1), span, span + 1, span + 2, 2 * span, 2 * span + 1]
    if layer.prefills:
        yield case(min(span + 65, load.longest_prefill))
    if layer.prefills and layer.causal:
        yield from (case(130, max(130, keys)) for keys in (span + 1, span + 65, 2 * span + 1))
    if layer.decodes:
        yield case(4, span + 2, b=2)
        for causal in (True, False):
            yield from (case(1, keys, causal=causal) for keys in around[1:4])
            yield from (case(1, around, causal=causal, page=page) for page in (None, 16))
