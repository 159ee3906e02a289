"""The text form of a case: comma-separated `key=value`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attn_conformance.cases.words import InputError, one_of

if TYPE_CHECKING:
    from attn_conformance.cases.case import Case

MAX_BATCH = 4096
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off", "none")


def _integer(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,30}", text):
        raise ValueError(text)
    return int(text)


def _lengths(text: str) -> tuple[int, ...]:
    return tuple(map(_integer, text.split("+")))


def _heads(text: str) -> tuple[int, int]:
    heads, slash, kv_heads = text.partition("/")
    return _integer(heads), _integer(kv_heads if slash else heads)


def _window(text: str) -> tuple[int | None, ...]:
    left, right = text.split(":")
    return tuple(_integer(side) if side else None for side in (left, right))


def _switch(text: str) -> bool:
    return one_of("switch", text, _ON + _OFF) in _ON


def _number(text: str) -> float:
    return float(text) + 0.0  # -0.0 and 0.0 are one case


_WHOLE, _NUMBER, _SWITCH, _NAME = (_integer, "a whole number"), (_number, "a number"), (_switch, "1 or 0"), (str, "")
_LENGTHS = (_lengths, "whole numbers joined by +")

# In the order that an id lists them: how to read each value, and what to ask for when that fails.
KEYS: dict[str, tuple[Callable[[str], Any], str]] = {
    "q": _LENGTHS,
    "kv": _LENGTHS,
    "h": (_heads, "H or Hq/Hkv"),
    "d": _WHOLE,
    "dtype": _NAME,
    "b": _WHOLE,
    "dv": _WHOLE,
    "causal": (lambda text: one_of("alignment", text, ("br", "tl")), "br or tl"),
    "align": _NAME,
    "window": (_window, "L:R, where an empty side is unbounded"),
    "scale": _NUMBER,
    "softcap": _NUMBER,
    "alibi": _SWITCH,
    "sinks": _SWITCH,
    "mask": _NAME,
    "bias": _NAME,
    "page": _WHOLE,
    "values": _NAME,
    "logits": _NUMBER,
    "views": (lambda text: tuple(text.split("+")), ""),
    "poison": _NAME,
    "splits": _WHOLE,
    "parts": _LENGTHS,
    "reuse": _NAME,
    "fp8": _SWITCH,
    "latent": _SWITCH,
    "seed": _WHOLE,
}


def read_value(key: str, text: str) -> Any:
    reader, wanted = KEYS[key]
    try:
        return reader(text)
    except ValueError:
        raise InputError(f"{key} takes {wanted}, not {text!r}") from None


def parse(text: str) -> dict[str, Any]:
    """The fields of `Case` that an id stands for. Spaces, letter case and key order do not matter."""
    fields: dict[str, Any] = {}
    for term in filter(None, re.sub(r"\s*([,=+/:])\s*", r"\1", text.strip(" \t\r\n\xa0\ufeff").lower()).split(",")):
        word, equals, value = term.partition("=")
        key = one_of("key", word, KEYS)
        if key in fields:
            raise InputError(f"{key} is given twice")
        fields[key] = read_value(key, value if equals or KEYS[key] is not _SWITCH else "1")
    if missing := [key for key in ("q", "kv", "h", "d", "dtype") if key not in fields]:
        raise InputError(f"missing {', '.join(missing)}; an id starts like q=8,kv=8,h=2,d=64,dtype=bf16")
    if "b" in fields:
        batch = fields.pop("b")
        if not 1 <= batch <= MAX_BATCH:
            raise InputError(f"b must be between 1 and the limit of {MAX_BATCH:,}, not {batch:,}")
        for key in ("q", "kv"):
            if len(fields[key]) == 1:
                fields[key] *= batch
            elif len(fields[key]) != batch:
                raise InputError(f"b={batch}, but {key} has {len(fields[key])} lengths")
    if "causal" in fields:
        if fields.setdefault("align", fields["causal"]) != fields["causal"]:
            raise InputError(f"causal={fields['causal']} contradicts align={fields['align']}")
        fields["causal"] = True
    fields["heads"], fields["kv_heads"] = fields.pop("h")
    fields.setdefault("dv", fields["d"])
    return fields


def spell_value(value: object) -> str:
    if isinstance(value, tuple):
        return "+".join(map(str, value))
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "1" if value is True else str(value)


def spell(case: Case) -> str:
    derived = {
        "q": case.q if case.ragged else case.q[0],
        "kv": case.kv if case.ragged else case.kv[0],
        "h": case.heads if case.heads == case.kv_heads else f"{case.heads}/{case.kv_heads}",
        "d": case.d,
        "dtype": case.dtype,
        "b": None if case.ragged or case.batch == 1 else case.batch,
        "dv": None if case.dv == case.d else case.dv,
        "causal": case.align if case.causal else None,
        "align": "tl" if case.align == "tl" and not case.causal else None,
        "window": case.window and ":".join("" if side is None else str(side) for side in case.window),
    }

    def unless_default(key: str) -> object:
        return None if getattr(case, key) == getattr(type(case), key) else getattr(case, key)

    values = {key: derived[key] if key in derived else unless_default(key) for key in KEYS}
    return ",".join(f"{key}={spell_value(value)}" for key, value in values.items() if value is not None)
