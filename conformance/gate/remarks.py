"""`Remark`: something said of a whole run, rather than of one check."""

from enum import Enum, auto
from typing import NamedTuple


class Weight(Enum):
    NOTE = auto()  # changes no exit status
    RED = auto()
    NO_VERDICT = auto()


class Remark(NamedTuple):
    weight: Weight
    text: str


def note(text: str) -> Remark:
    return Remark(Weight.NOTE, text)


def red(text: str) -> Remark:
    return Remark(Weight.RED, text)


def no_verdict(text: str) -> Remark:
    return Remark(Weight.NO_VERDICT, text)
