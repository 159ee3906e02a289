"""The text form of a case: comma-separated `key=value`."""

import re
from typing import Any

from attn_conformance.cases import features
from attn_conformance.cases.fields import Fields, dtype_name
from attn_conformance.cases.syntax import LENGTHS, MAX_BATCH, WHOLE, Syntax, bounded, integer, spell_runs
from attn_conformance.cases.user_input import InputError, one_of

LISTED = 64  # up to this many sequences, an id lists each length


def _read_heads(text: str) -> tuple[int, int]:
    heads, slash, kv_heads = text.partition("/")
    return integer(heads), integer(kv_heads if slash else heads)


# In the order that an id lists them.
KEYS: dict[str, Syntax] = {
    "q": LENGTHS,
    "kv": LENGTHS,
    "h": Syntax(_read_heads, "H or Hq/Hkv", lambda heads: "/".join(map(str, dict.fromkeys(heads)))),
    "d": WHOLE,
    "dtype": Syntax(dtype_name),
    "b": WHOLE,
    "dv": WHOLE,
    **{feature.key: feature.syntax for feature in features.ALL},
}
KEYS["causal"] = Syntax(lambda text: one_of("alignment", text, ("br", "tl")), "br or tl")


def parse(text: str) -> dict[str, Any]:
    """The fields that an id stands for. Spaces, letter case and key order do not matter."""
    fields: dict[str, Any] = {}
    tidy = text.strip(" \t\r\n\xa0\ufeff").lower()
    tidy = re.sub(r"\s+(?=[,=+/:])|(?<=[,=+/:])\s+", "", tidy)
    for term in filter(None, tidy.split(",")):
        word, equals, value = term.partition("=")
        key = one_of("key", word, KEYS)
        if key in fields:
            raise InputError(f"{key} is given twice")
        alone = not equals and getattr(Fields, key, None) is False and key != "causal"  # a switch, by its name alone
        fields[key] = KEYS[key].value(key, "1" if alone else value)
    if missing := [key for key in ("q", "kv", "h", "d", "dtype") if key not in fields]:
        raise InputError(f"missing {', '.join(missing)}; an id starts like q=8,kv=8,h=2,d=64,dtype=bf16")
    if "b" in fields:
        batch = fields.pop("b")
        bounded("b", [batch], 1, MAX_BATCH)
        for key in ("q", "kv"):
            if batch % len(fields[key]):
                raise InputError(f"b={batch}, but {key} has {len(fields[key])} lengths")
            fields[key] *= batch // len(fields[key])
    if "causal" in fields:
        if fields.setdefault("align", fields["causal"]) != fields["causal"]:
            raise InputError(f"causal={fields['causal']} contradicts align={fields['align']}")
        fields["causal"] = True
    fields["heads"], fields["kv_heads"] = fields.pop("h")
    fields.setdefault("dv", fields["d"])
    return fields


def period(lengths: tuple[int, ...]) -> tuple[int, ...]:
    """The shortest list that gives `lengths` when it is repeated."""
    for size in range(1, len(lengths)):
        if len(lengths) % size == 0 and lengths[size:] == lengths[:-size]:
            return lengths[:size]
    return lengths


def spell(case: Fields) -> str:
    listed = case.ragged and case.batch <= LISTED
    q = case.q if listed else period(case.q)
    kv = case.kv if listed else period(case.kv)
    values = {
        "q": q if listed else spell_runs(q),
        "kv": kv if listed else spell_runs(kv),
        "h": (case.heads, case.kv_heads),
        "d": case.d,
        "dtype": case.dtype,
        "b": None if len(q) == len(kv) == case.batch else case.batch,
        "dv": None if case.dv == case.d else case.dv,
        **{feature.key: getattr(case, feature.key) for feature in features.in_use(case)},
    }
    if case.causal:
        values |= {"causal": case.align, "align": None}
    return ",".join(f"{key}={KEYS[key].spell(value)}" for key, value in values.items() if value is not None)
