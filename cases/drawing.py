"""`Draw`: one case being drawn at random. The simplest outcome of each choice comes first, so cases shrink well."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

_EDGES = [tile + offset for tile in (16, 32, 64, 128, 256) for offset in (-1, 0, 1)]


@dataclass
class Draw:
    integer: Callable[[int, int], int]  # between two bounds, inclusive
    supported: Collection[str]
    conflicts: Collection[tuple[str, str]]
    page_sizes: tuple[int, ...] | None
    few_variants: bool  # for kernels that compile for each head dim and option
    extensions: tuple[str, ...] = ()  # the names of the kernel's
    kv_formats: tuple[str | None, ...] = (None,)
    fields: dict[str, Any] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)

    def allows(self, feature: str) -> bool:
        clashes = any(feature in pair and {*pair} - {feature} <= self.taken for pair in self.conflicts)
        return feature in self.supported and not clashes

    def take(self, feature: str) -> bool:
        """Uses the feature if the backend takes it beside those in use."""
        if allowed := self.allows(feature):
            self.taken.add(feature)
        return allowed

    def chance(self, percent: int) -> bool:
        return self.integer(0, 99) >= 100 - percent

    def sometimes(self, feature: str, percent: int) -> bool:
        return self.chance(percent) and self.take(feature)

    def now_and_then(self, feature: str, percent: int) -> bool:
        """Draws nothing for a backend that lacks the feature, so that its seeds keep their cases."""
        return self.allows(feature) and self.sometimes(feature, percent)

    def pick(self, *values: Any) -> Any:
        return values[self.integer(0, len(values) - 1)]

    def length(self, longest: int) -> int:
        # The number is drawn on one scale and then folded, so that the shrinker can lower it without changing branch.
        style = self.integer(0, 15)
        number = self.integer(1, 300)
        if style < 5:
            return number
        if style < 11:
            return (number - 1) % 8 + 1
        if style < 14:
            return _EDGES[(number - 1) % len(_EDGES)]
        return number * longest // 300 if style == 14 else 0

    def rarely(self, feature: str, *values: Any, compiled: bool = False) -> Any:
        """One of `values`, or more often None. With `compiled`, each value would be a variant of its own."""
        if self.sometimes(feature, 5 if self.few_variants else 15):
            return values[0] if compiled and self.few_variants else self.pick(*values)
        return None
