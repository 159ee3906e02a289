"""Chunked attention, as in Llama 4: a query sees only the keys of its own chunk."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import WHOLE, bounded

FEATURE = Feature(
    "chunk",
    WHOLE,
    check=lambda case: bounded("chunk", [case.chunk], 1, 2**30),
    draw=lambda draw: max(1, draw.length(300)) if draw.sometimes("chunk", 15) else None,
    words={"chunk": "chunked attention"},
    keywords=("chunk",),
    off_defaults={"chunk": (0, -1)},
    positional=True,
    diagnoses=("chunk-ignored", "chunk-as-window", "chunk-misplaced"),
)
