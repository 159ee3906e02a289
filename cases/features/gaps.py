"""Unused tokens after each sequence of packed K and V."""

from attn_conformance.cases.padding import padding

FEATURE = padding("gaps", "gaps between packed keys")
