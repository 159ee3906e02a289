"""Unused tokens after each sequence of packed Q."""

from attn_conformance.cases.padding import padding

FEATURE = padding("qgaps", "gaps between packed queries")
