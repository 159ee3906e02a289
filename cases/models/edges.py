"""The edge cases of one kind of layer: the corpus's own, fitted to the layer as if it were a kernel's domain."""

from collections.abc import Iterator

from attn_conformance.cases import corpus
from attn_conformance.cases.capabilities import BASIC, Capabilities
from attn_conformance.cases.case import Case
from attn_conformance.cases.models.phases import LayerLoad
from attn_conformance.cases.tailoring import Target, Wanted, tailor

EDGES = "edges"
# What an engine may do with any layer, whatever the model.
_OF_ENGINES = frozenset({"ragged", "br", "tl", "page", "splits", "graph"})
_OPTIONS = ("window", "chunk", "scale", "softcap", "alibi", "sinks", "topk")
_MOST_SCORES = 2**32  # room for a prompt that is just longer than any window or chunk


def edges(load: LayerLoad) -> Iterator[Case]:
    wanted = [Wanted(case, family) for case, family in corpus.for_models().items()]
    domain = _domain(load)
    tailored = tailor([wanted], Target(domain=domain, why_not=domain.why_not, cost=_MOST_SCORES))
    for place, (case, _) in enumerate(wanted):
        if place not in tailored.declined:
            yield case
    for fitted in tailored.fitted:
        yield fitted.case


def _domain(load: LayerLoad) -> Capabilities:
    """The calls that this layer can make."""
    layer = load.layer
    plain = load.case(2)
    options = [(key, getattr(plain, key)) for key in _OPTIONS if getattr(plain, key)]
    if plain.dv != plain.d and not plain.latent:
        options.append(("dv", None))
    features = (BASIC - {"noncausal"}) | _OF_ENGINES | plain.features
    if not layer.prefills:
        features -= {"prefill"}
    if layer.length:  # every image has as many patches
        features -= {"ragged", "page"}
    return Capabilities(
        features=features,
        dtypes=(plain.dtype,),
        head_dims=(plain.d, plain.dv),
        latent=plain.latent,
        heads=((plain.heads, plain.kv_heads),),
        max_length=layer.length or load.context,
        self_attention=not layer.causal,
        always=tuple(options),
    )
