"""Made-up results that are small enough to count by eye."""

from dataclasses import replace
from typing import Any

from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import (
    BackendInfo,
    Closing,
    Element,
    Header,
    Kind,
    Known,
    Outcome,
    Picture,
    Verdict,
)
from attn_conformance.reports.results import Run

NO_KEYS = "q=2,kv=0,h=1,d=16,dtype=bf16"
MASKED = "q=5,kv=1,h=1,d=16,dtype=bf16,causal=br"
WINDOW = "q=4,kv=6,h=1,d=16,dtype=fp16,window=1:0"
LONG_WINDOW = "q=64,kv=128,h=4,d=64,dtype=bf16,window=8:0"
PLAIN = "q=8,kv=8,h=2,d=16,dtype=fp32"
FAMILIES = {NO_KEYS: "empty", MASKED: "empty", WINDOW: "window", LONG_WINDOW: "window", PLAIN: "basic"}

SCRIPT = "import torch\n\nprint('window', torch.__version__)\n"
LINK = "https://example.org/issues/1"
HOSTILE = "=1+1</script><img src=x onerror=\"document.title='hit'\">|[a](javascript:1)`*\x1b[2J\n# '\"&amp;{{7*7}}"


def backend(name: str = "alpha-flash", **fields: Any) -> BackendInfo:
    defaults = {"library": name.split("-")[0], "version": "1.9", "device": "H200", "arch": "sm90", "lse_base": "e"}
    return BackendInfo(name, **defaults | fields)


def verdict(case: str, clause: str, outcome: str = "pass", diagnosis: str | None = None, **fields: Any) -> Verdict:
    fields = {"backend": "alpha-flash", "family": FAMILIES.get(case, "")} | fields
    return Verdict(case=case, clause=Clause(clause), outcome=Outcome(outcome), diagnosis=diagnosis, **fields)


def run(*verdicts: Verdict, backends: tuple[BackendInfo, ...] = (backend(),), **fields: Any) -> Run:
    cases = len({v.case for v in verdicts})
    header = Header("0.1.0", 1, "2026-01-02T03:04:05Z", backends, profile="standard", cases=cases)
    return Run(replace(header, **fields), list(verdicts), Closing("2026-01-02T03:14:05Z", cases))


def mixed() -> Run:
    """Has every status, and uses every field of a verdict."""
    habit = Known(Kind.CONVENTION, "+inf marks an empty row.")
    plus_inf = {"known": habit, "element": Element("lse[0, 0, 0]", "-inf", "inf"), "explanation": "The LSE is +inf."}
    window = {"known": Known(Kind.BUG, "The window is dropped.", LINK), "explanation": "The window is ignored."}
    picture = Picture("mask", "Queries down, keys across", (4, 6), ("+##...", "++##..", "+++##.", "++++#-"))
    element = Element("out[0, 1, 0, 2]", "0.25", "0.75")
    silent = Known(Kind.UNDOCUMENTED, "Sk = 0 is not documented.")
    return run(
        verdict(NO_KEYS, "empty-output"),
        verdict(MASKED, "empty-output"),
        verdict(NO_KEYS, "empty-lse", "fail", "lse-plus-inf", **plus_inf),
        verdict(MASKED, "empty-lse", "fail", "lse-plus-inf", **plus_inf),
        verdict(MASKED, "merge", "fail", "nan", known=habit, fixup="+inf to -inf", follows=Clause.EMPTY_LSE),
        verdict(PLAIN, "output", ratio=0.5),
        verdict(MASKED, "output", ratio=0.2),
        verdict(LONG_WINDOW, "mask", "fail", "window-ignored", message="900 keys too many", ratio=40.0, **window),
        verdict(WINDOW, "mask", "fail", "window-ignored", element=element, picture=picture, script=SCRIPT, **window),
        verdict(MASKED, "mask", "fail", "unexplained", message="1 key too few"),
        verdict(PLAIN, "mask"),
        verdict(PLAIN, "grad", "unsupported", message="no backward"),
        verdict(NO_KEYS, "completes", "crash", backend="beta-op", message="SIGFPE", known=silent),
        verdict(PLAIN, "completes", backend="beta-op"),
        verdict(WINDOW, "output", "error", backend="beta-op", message="the adapter fell back"),
        backends=(
            backend(lse_layout="[B, H, Sq]", lse_dtype="fp32", entry_point="alpha.flash"),
            backend("beta-op", private=True, lse_base=None, underneath="alpha's flash kernel"),
            backend("gamma-a", absent="gamma is not installed"),
            backend("gamma-b", absent="gamma is not installed"),
        ),
    )


def upgraded() -> Run:
    """A later alpha-flash than `mixed` has: its window is fixed, and one output broke."""
    return run(
        verdict(WINDOW, "mask"),
        verdict(LONG_WINDOW, "mask"),
        verdict(PLAIN, "output", "fail", "nan"),
        backends=(backend(version="1.10"),),
    )


PAGED, BOTH, ALIBI = f"{PLAIN},page=16", f"{WINDOW},page=16", f"{PLAIN},alibi=1"
LLAMA = "q=1,kv=9,h=4/2,d=128,dtype=bf16,causal=br"


def kernels():
    """Only a-paged is judged on pages and a window at once. Its window fails on a case whose id names no page."""

    def bug(case, clause, reason):
        return verdict(case, clause, "fail", backend="a-paged", known=Known(Kind.BUG, reason))

    return run(
        *(verdict(case, "output", backend="a-paged") for case in (BOTH, PAGED, PLAIN, LLAMA)),
        bug(WINDOW, "output", "Loses keys."),
        bug(ALIBI, "output", "Wrong slopes."),
        bug(PLAIN, "grad", "Wrong dQ."),
        *(verdict(case, "output", backend="b-apart") for case in (PAGED, WINDOW)),
        verdict(LLAMA, "completes", "unsupported", backend="b-apart", message="takes no GQA"),
        *(verdict(case, "output", backend="c-dense") for case in (WINDOW, PLAIN)),
        *(
            verdict(case, "completes", "unsupported", backend="c-dense", message="takes no pages")
            for case in (PAGED, BOTH)
        ),
        verdict(BOTH, "completes", "crash", backend="d-dies"),
        backends=tuple(map(backend, ("a-paged", "b-apart", "c-dense", "d-dies"))),
    )


def hostile() -> list[Run]:
    """`HOSTILE` in every field that holds free text."""
    text = HOSTILE
    names = ("library", "device", "arch", "entry_point", "underneath", "lse_layout", "lse_dtype", "path", "commit")
    info = backend(text, **dict.fromkeys(names, text), version=text, warnings=(text,))
    shared = dict.fromkeys(("backend", "family", "message", "explanation", "script", "fixup"), text)
    shared |= {"element": Element(text, text, text), "picture": Picture(text, text, (1, 1), (text,))}
    known = Known(Kind.BUG, text, "javascript:document.title='hit'")
    first = run(
        *(verdict(PLAIN, clause, "fail", text, known=known, **shared) for clause in ("merge", "empty-lse")),
        verdict(MASKED, "merge", "refused", **shared),
        backends=(info, backend(f"{text}2", absent=text)),
        suite=text,
        started=text,
        profile=text,
        filters={text: [text]},
        machine={text: text},
    )
    first.closing = Closing(text, 2, {text: text})
    return [first, run(verdict(PLAIN, "merge", backend=text), backends=(replace(info, version="2"),))]
