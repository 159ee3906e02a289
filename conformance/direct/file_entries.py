"""Which entry of a file is which tensor or keyword, under the names that people give them."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from attn_conformance.cases.user_input import InputError, one_of, unknown
from attn_conformance.direct.keywords import IDLE_OPTIONS, KEYWORDS
from attn_conformance.direct.library_names import TOPICS, is_idle
from attn_conformance.direct.translation import topic_of

_TENSORS = {
    "q": "q query queries query_states query_layer q_states xq",
    "k": "k key keys key_states key_layer k_states xk k_cache key_cache",
    "v": "v value values value_states value_layer v_states xv v_cache value_cache",
    "out": "out output o y attn_out attn_output attention_output context_layer result",
    "lse": "lse softmax_lse logsumexp log_sum_exp stats softmax_stats",
}
_LEARNED = {"bias": "bias attn_bias", "sinks": "sinks sink s_aux"}
_GRADIENT_FORMS = ("d{}", "d_{}", "g{}", "g_{}", "grad{}", "grad_{}", "grads_{}", "{}_grad", "{}_grads", "{}_gradient")
_MOST_LISTED = 12


def _argument_names() -> dict[str, str]:
    """For each way to name an entry, the argument that it is."""
    names = {name: name for name in (*KEYWORDS, *TOPICS, "dtype")}
    for argument, spellings in _TENSORS.items():
        names |= dict.fromkeys(spellings.split(), argument)
    for argument, spellings in (_TENSORS | _LEARNED).items():
        for spelling in spellings.split():
            names |= {form.format(spelling): f"d{argument}" for form in _GRADIENT_FORMS}
    for index, gradient in enumerate(("dq", "dk", "dv")):
        names |= {f"grads_{index}": gradient, f"gradients_{index}": gradient}
    return names


_ARGUMENTS = _argument_names()


class SortedEntries(NamedTuple):
    arguments: dict[str, Any]  # under our names or a library's
    unused: list[str]  # these cannot change the answer, or the user said so
    not_understood: list[str]


def sort_entries(
    entries: Mapping[str, Any], *, picks: Mapping[str, str], ignored: Sequence[str], settled: Collection[str]
) -> SortedEntries:
    """`picks` gives some arguments their entry, or "" for none. `ignored` holds globs, and `settled` keywords."""
    picks = {one_of("name", name, dict.fromkeys(_ARGUMENTS.values())): entry for name, entry in picks.items()}
    for entry in picks.values():
        if entry and entry not in entries:
            raise unknown("entry", entry, entries)
    unused = _matching(ignored, entries)
    picked_topics = {*map(_topic, picks)}

    candidates: dict[str, list[str]] = {}
    others = []
    for entry, value in entries.items():
        if value is None or entry in unused or entry in picks.values():
            continue
        argument = _ARGUMENTS.get(_spelling(entry))
        if argument is None:
            others.append(entry)
        elif _topic(argument) in settled:  # a flag overrides it, and its name still tells whose conventions hold
            candidates[argument] = [entry]
        elif _topic(argument) not in picked_topics:
            candidates.setdefault(argument, []).append(entry)
    chosen = {argument: _only_entry(argument, names) for argument, names in candidates.items()}
    for argument, entry in picks.items():
        if entry:
            chosen[_as_picked(argument, entry)] = entry
    arguments = {argument: entries[entry] for argument, entry in chosen.items()}

    for name in "qk" if arguments.get("latent") else "qkv":
        if name not in arguments:
            raise InputError(f"no entry is named like {name} among {listed(entries)}; choose with --name {name}=ENTRY")
    not_understood = []
    for entry in others:
        name = _last_word(entry)
        if name in IDLE_OPTIONS or is_idle(name, entries[entry], arguments):
            unused.append(entry)
        else:
            not_understood.append(entry)
    return SortedEntries(arguments, unused, not_understood)


def _topic(argument: str) -> str:
    return topic_of(argument) or argument


def _matching(globs: Sequence[str], entries: Collection[str]) -> list[str]:
    matched = []
    for glob in globs:
        own = [entry for entry in entries if entry == glob or fnmatchcase(entry, glob)]
        if not own:
            raise unknown("entry", glob, entries)
        matched += own
    return matched


def _only_entry(argument: str, names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    advice = f"choose with --name {argument}=ENTRY"
    if any("." in name for name in names):
        advice += ", or take one call of several with --under PREFIX"
    raise InputError(f"{argument} is ambiguous: it could be {listed(names)}; {advice}")


def _as_picked(argument: str, entry: str) -> str:
    """`--name window=window_left` chooses among entries, and that entry is still read as its name says."""
    own = _spelling(entry)
    return own if argument in KEYWORDS and TOPICS.get(own) == argument else argument


def _words(entry: str) -> list[str]:
    plain = re.sub(r"[\s-]+", "_", entry.strip().lower())
    return re.split("[./]", plain)


def _spelling(entry: str) -> str:
    """The end of a dotted name that says what it is: `q_grad` of `layer.q.grad`, and `q` of `layer.q`."""
    words = _words(entry)
    last_two = "_".join(words[-2:])
    return last_two if last_two in _ARGUMENTS else words[-1]


def _last_word(entry: str) -> str:
    """An item of a list goes by the list's name."""
    return next((word for word in reversed(_words(entry)) if not word.isdigit()), entry)


def under(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries whose dotted names start so, without that start, over those that have no dot."""
    start = re.compile(re.escape(prefix.rstrip("./")) + "[./]")
    own = {start.sub("", entry, count=1): value for entry, value in entries.items() if start.match(entry)}
    if not own:
        raise InputError(f"no entry lies under {prefix!r}; there are {listed(entries)}")
    shared = {entry: value for entry, value in entries.items() if not re.search("[./]", entry)}
    return shared | own


def listed(entries: Iterable[str]) -> str:
    names = [*entries]
    words = ", ".join(f"{name!r:.80}" for name in names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        words += f" and {len(names) - _MOST_LISTED:,} more"
    return words or "no entries"
