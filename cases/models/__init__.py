"""The attention that a model runs, read from its `config.json` or its name. docs/models.md has the rules."""

from attn_conformance.cases.models.lengths import length
from attn_conformance.cases.models.model import Layer, Model
from attn_conformance.cases.models.sources import read_model

__all__ = ["Layer", "Model", "length", "read_model"]
