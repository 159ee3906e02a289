"""What to ask a kernel: cases, their ids and tensors, the corpus and the generator."""

from attn_conformance.cases.capabilities import Capabilities
from attn_conformance.cases.case import Case

__all__ = ["Capabilities", "Case"]
