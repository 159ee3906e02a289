"""Other values for the same shapes."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import WHOLE, bounded

FEATURE = Feature(
    "seed", WHOLE, check=lambda case: bounded("seed", [case.seed], 0, 2**20), draw=lambda draw: draw.pick(0, 1, 2)
)
