"""How the call is made again, for the `isolation` clause."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import choice

FEATURE = Feature(
    "reuse",
    choice("reuse", ("dirty", "graph", "repeat")),
    words={"graph": "CUDA graph capture"},
    needs=lambda case: ["graph"] if case.reuse == "graph" else [],
)
