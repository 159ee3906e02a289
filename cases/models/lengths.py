"""Token counts as people write them."""

import re
from fractions import Fraction

from attn_conformance.cases.user_input import InputError

MAX_LENGTH = 2**20
_UNITS = {"": 1, "k": 2**10, "m": 2**20}


def length(text: str) -> int:
    """131072 for `128k`, `131072` or `131,072`."""
    match = re.fullmatch(r"([1-9]\d{0,2}(?:[,_]\d{3}){1,9}|\d{1,30}(?:\.\d{1,9})?) ?([km]?)", text.strip().lower())
    # Without a unit, 32.000 may mean thirty-two thousand.
    if not match or ("." in match[1] and not match[2]):
        raise InputError(f"a length is a number of tokens such as 4096, 128k or 1m, not {text[:80]!r}")
    tokens = Fraction(re.sub("[,_]", "", match[1])) * _UNITS[match[2]]
    if tokens.denominator != 1:
        raise InputError(f"{text!r} is not a whole number of tokens; k is 1,024")
    if not 1 <= tokens <= MAX_LENGTH:
        raise InputError(f"a length must be between 1 and the limit of {MAX_LENGTH:,}, not {int(tokens):,}")
    return int(tokens)
