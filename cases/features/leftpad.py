"""Unused slots before each sequence's keys, in a cache without pages."""

from attn_conformance.cases.padding import padding

FEATURE = padding("leftpad", "left padding")
