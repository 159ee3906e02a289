"""The built-in models as the page's chooser needs them: what a case must have to speak for each kind of layer."""

import json
from functools import cache
from importlib.resources import files

from attn_conformance.cases.models import Layer, read_model
from attn_conformance.reports.traits import traits_of


@cache
def model_needs() -> dict[str, dict[str, list[str]]]:
    """By model and kind of layer, traits and fields of a case id."""
    names = json.loads((files("attn_conformance.cases.models") / "built_in.json").read_bytes())
    models = (read_model(name) for name in names)
    return {model.name: {layer.name: _needs(layer) for layer in model.layers} for model in models}


def _needs(layer: Layer) -> list[str]:
    """Leaves out head counts, the scale and the sizes of windows, which few cases of the corpus share with a model."""
    traits = traits_of(f"q=1,kv=1,{layer.terms}") - {"decode", "dv"}
    dims = [f"d={layer.d}", f"dv={layer.dv}"] if layer.dv != layer.d else [f"d={layer.d}"]
    return [*sorted(traits), *dims, f"dtype={layer.dtype}"]
