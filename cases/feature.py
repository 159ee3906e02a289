"""`Feature`: one key of a case id, with all that it takes to ask a kernel for it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.recipes import Recipe
from attn_conformance.cases.syntax import Syntax


@dataclass(frozen=True)
class Feature:
    """A feature is on when its field differs from the default. `check` and the recipes are for then alone."""

    key: str
    syntax: Syntax
    check: Callable[[Fields], None] = lambda case: None  # raises an InputError
    not_with: tuple[str, ...] = ()  # the keys of features that must then be off
    only_with: str = ""  # the key of one that must be on
    draw: Callable[[Draw], Any] = lambda draw: None  # a value for the fuzzer; None leaves the feature off

    # What a backend must support: each name, with the words that complete "takes no ...".
    words: Mapping[str, str] = field(default_factory=dict)
    needs: Callable[[Fields], Iterable[str]] | None = None  # by default, all of `words` while the feature is on
    keywords: tuple[str, ...] = ()  # a kernel that names the first supports all of `words`
    unlocks: Mapping[str, str] = field(default_factory=dict)  # but for these words, each with a keyword of its own
    option: str = ""  # of `@kernel`, which says so where no keyword does
    optional: Callable[[Fields], bool] = lambda case: False  # a kernel may refuse it with a clean exception
    other_names: tuple[str, ...] = ()  # what other libraries call that keyword
    companions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # what must be named along with a keyword
    # For a keyword whose name also serves for other things: the numbers that turn it off as a parameter's default.
    # A kernel keeps such a default while the feature is off. Any other default but None shows a clash of names.
    off_defaults: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    arguments: Callable[[Fields], tuple[Any, ...]] | None = None  # of the keywords; by default the field while it is on

    tensors: Callable[[Fields], Recipe] = lambda case: ()  # reshapes q, k or v, or makes the keyword's tensor
    elements: Callable[[Fields], int] = lambda case: 0  # of that tensor, if it grows with the lengths
    # For each keyword that can be a tensor, a letter for each axis: b sequences, h query heads, g KV heads, q queries,
    # k keys, and a dot for any other. An axis of length 1 broadcasts.
    axes: Mapping[str, str] = field(default_factory=dict)
    storage: Callable[[Fields], Recipe] = lambda case: ()  # changes how q_in, k_in and v_in, as laid out, are stored
    neutral: Callable[..., Any] | None = None  # each keyword's value, changed to give every visible key a weight of 1
    forward_only: bool = False
    random: bool = False  # the result depends on torch's generator, and on the shape of the call
    positional: bool = False  # it depends on a query's position, and so on the alignment
    last_part_only: bool = False  # when KV is split in parts, it is off in all but the last
    diagnoses: tuple[str, ...] = ()  # the ids that results give to getting it wrong

    @cached_property
    def default(self) -> Any:
        return getattr(Fields, self.key)

    def is_on(self, case: Fields) -> bool:
        return getattr(case, self.key) != self.default

    def canonical(self, value: Any) -> Any:
        """A field's value as its id would give it, from that value, its spelling, or None for off."""
        if value is None:
            return self.default
        if isinstance(value, list):
            value = tuple(value)
        spelling = value if isinstance(value, str) else self.syntax.spell(value)
        return self.syntax.value(self.key, spelling)
