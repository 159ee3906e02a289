"""What is said of a known deviation. The terminal, the page, an issue's text and the manual all take it from here."""

import shlex

from attn_conformance.reports.records import Known
from attn_conformance.reports.releases import with_library
from attn_conformance.reports.text import web_link


def known_line(known: Known) -> str:
    fixed = f" (fixed in {known.fixed})" if known.fixed else ""
    return f"{known.kind}: {known.headline}{fixed} {web_link(known.link) or ''}".rstrip()


def sent_words(known: Known) -> str:
    """The answer to "do models or engines send it?", or empty if the entry has none."""
    answer = {True: "Yes.", False: "No.", None: ""}[known.sent]
    return f"{answer} {known.senders}".strip()


def releases_words(known: Known, library: str = "") -> str:
    releases = (("First seen in", known.seen), ("Fixed in", known.fixed))
    return " ".join(f"{words} {with_library(release, library)}." for words, release in releases if release)


def confirming_command(known: Known, backends: str) -> str:
    """Makes its direct call, in a checkout of the suite."""
    return shlex.join(["python", "scripts/confirm/run.py", f"{backends}={known.confirm}"])


def known_facts(known: Known, library: str = "") -> list[tuple[str, str]]:
    """All that the entry says beyond its headline, each with a name."""
    facts = {
        "What goes wrong": known.reason if known.title else "",
        "Trigger": known.trigger,
        "Cause": known.cause,
        "Sent by models": sent_words(known),
        "Releases": releases_words(known, library),
        "Confirmed by": known.confirm and f"The direct call {known.confirm}, in the suite's scripts/confirm.",
    }
    return [(name, said) for name, said in facts.items() if said]
