"""The page size of a paged KV cache. The paged layout reads it."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import WHOLE, bounded

FEATURE = Feature(
    "page",
    WHOLE,
    check=lambda case: bounded("page", [case.page], 1, 2**16),
    draw=lambda draw: draw.rarely("page", *draw.page_sizes or (16, 1, 2, 64, 256)),
    words={"page": "paged KV"},
)
