"""One cause as Markdown that can be filed with the kernel's maintainers, who need not know this suite."""

import re
from collections.abc import Iterable
from functools import lru_cache

from attn_conformance.cases import Case, features, ids
from attn_conformance.reports.case_ids import case_of, size_of
from attn_conformance.reports.causes import Cause, title_of
from attn_conformance.reports.error_sizes import error_words
from attn_conformance.reports.records import BackendInfo, Header, Outcome, Verdict
from attn_conformance.reports.text import log_text, markdown_text, one_line, plural, web_link
from attn_conformance.reports.triggers import trigger_of

# These start the comments in which a script names its libraries, and whatever of the user's it does not hold.
WRITTEN_WITH = "# Written with: "
NOT_STANDALONE = "# Not standalone: "

_ENDINGS = {
    Outcome.CRASH: "the call crashes",
    Outcome.TIMEOUT: "the call does not return",
    Outcome.RAISED: "the call raises",
    Outcome.UNSTABLE: "the call goes wrong now and then",
}
_MASK_LEGEND = "# attended as asked   + attended, not asked   - asked, not attended   ? not finite"
_FEATURE_KEYS = {feature.key for feature in features.ALL}


def issue_text(cause: Cause, backend: BackendInfo, header: Header, others: Iterable[Verdict] = ()) -> str:
    """Its first line is the title. `others` are further verdicts of the backend, whose passes narrow the trigger."""
    verdict = next((each for each in cause.verdicts if each.script), cause.smallest)
    blocks = [
        f"# {markdown_text(_title(verdict, backend))}",
        "## Expected",
        verdict.clause.declared.promise,
        "## Actual",
        *_actual(verdict),
        "## Trigger",
        *_trigger(verdict, cause, others),
        "## Versions",
        "\n".join(
            f"- {markdown_text(f'{name}: {version}')}" for name, version in _versions(verdict, backend, header).items()
        ),
        "## Script",
        *_script(verdict),
    ]
    return "\n\n".join(blocks) + "\n"


def fenced(text: str, language: str = "text") -> str:
    """A code block that nothing in the text can end."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def mask_drawing(verdict: Verdict) -> list[str]:
    """The keys that each query attended to, if a picture shows that they were the wrong ones."""
    picture = verdict.picture
    if not (picture and picture.kind == "mask" and picture.shows_a_fault):
        return []
    return [*map(one_line, (picture.caption, *picture.rows)), _MASK_LEGEND]


def _diagnosis(verdict: Verdict) -> str:
    return "" if verdict.diagnosis == "unexplained" else verdict.explanation


def _title(verdict: Verdict, backend: BackendInfo) -> str:
    fault = _diagnosis(verdict) or _ENDINGS.get(verdict.outcome) or f"wrong result ({verdict.clause})"
    terms = (term for term in verdict.case.split(",") if term.partition("=")[0] not in ("h", "seed"))
    return f"{backend.entry_point or backend.name}: {fault} ({', '.join(terms):.100})"


def _actual(verdict: Verdict) -> list[str]:
    said = one_line(_diagnosis(verdict) or _ENDINGS.get(verdict.outcome, "the result is wrong"))
    blocks = [markdown_text(f"{said[:1].upper()}{said[1:].rstrip('.')}."), fenced(log_text(one_line(verdict.message)))]
    if verdict.error:
        blocks.append(markdown_text(f"The worst row is {error_words(verdict.error)}."))
    if verdict.ratio:
        blocks.append("The budget is the error that rounding in this dtype can explain.")
    if drawing := mask_drawing(verdict):
        blocks.append(fenced(log_text("\n".join(drawing))))
    if known := verdict.known:
        link = web_link(known.link)
        see = f" See <{link}>." if link and not re.search("[<>]", link) else ""
        blocks.append(f"attn-conformance knows this fault ({known.kind}): {markdown_text(known.reason)}{see}")
    return blocks


def _trigger(verdict: Verdict, cause: Cause, others: Iterable[Verdict]) -> list[str]:
    case = case_of(verdict.case)
    blocks = [f"The smallest failing case that was found has {_in_words(case)}. Its id is `{case.id}`."]
    check = verdict.backend, verdict.clause, Outcome.PASS
    passing = {other.case for other in others if (other.backend, other.clause, other.outcome) == check}
    if len(cause.cases) > 1:
        blocks.append(markdown_text(str(trigger_of(cause.cases, passing - cause.cases, title_of(verdict)))))
    if changes := _passing_changes(case.id, passing):
        blocks.append(f"The same check passes after any one of these changes: {'; '.join(changes)}.")
    return blocks


def _in_words(case: Case) -> str:
    queries = _lengths(case.q, "query", "queries")
    keys = _lengths(case.kv, "key", "keys")
    grouped = f" on {plural(case.kv_heads, 'KV head')}" if case.kv_heads != case.heads else ""
    of_v = f" ({case.dv} for V)" if case.dv != case.d else ""
    options = [_spelt(key, value) for key, value in _terms(case.id).items() if value and key in _FEATURE_KEYS]
    if case.causal:
        options[0] = f"a causal mask aligned {'bottom-right' if case.align == 'br' else 'top-left'}"
    sizes = f"{plural(case.heads, 'head')}{grouped}, head dim {case.d}{of_v}"
    return ", ".join([f"{plural(case.batch, 'sequence')} of {queries} and {keys}", sizes, case.dtype, *options])


def _lengths(lengths: tuple[int, ...], noun: str, nouns: str) -> str:
    longest = plural(max(lengths), noun, nouns)
    return f"{min(lengths):,} to {longest}" if min(lengths) < max(lengths) else longest


@lru_cache(maxsize=2**16)
def _terms(case_id: str) -> dict[str, str]:
    """Each key of an id with its value, which is empty where the id leaves it out."""
    return dict.fromkeys(ids.KEYS, "") | dict(term.split("=") for term in case_id.split(","))


def _spelt(key: str, value: str) -> str:
    return f"`{key}={value}`" if value else f"no `{key}`"


def _passing_changes(case_id: str, passing: set[str]) -> list[str]:
    """For each key, the value of the largest passing case that differs from the failing one in that key alone."""
    own = _terms(case_id)
    changes = {}
    for other in sorted(passing, key=size_of):
        differing = [(key, value) for key, value in _terms(other).items() if value != own[key]]
        # Another seed or one more option says nothing of what the fault needs.
        if len(differing) == 1:
            ((key, value),) = differing
            if own[key] and key != "seed":
                changes[key] = _spelt(key, value)
    return [changes[key] for key in own if key in changes]


def _versions(verdict: Verdict, backend: BackendInfo, header: Header) -> dict[str, str]:
    version = f"{backend.version}" if backend.built_in else f"sha256 {backend.version}"
    versions = {backend.library: version + (f", commit {backend.commit}" if backend.commit else "")}
    listed = re.search(f"(?m)^{WRITTEN_WITH}(.*)", verdict.script or "")
    libraries = header.machine | dict(re.findall(r"(\w+) ([^,]+)", listed[1] if listed else ""))
    versions |= {name: version for name, version in libraries.items() if name not in versions}
    more = {"kernel underneath": backend.underneath, "device": backend.device, "attn-conformance": header.suite}
    if backend.arch != backend.device:
        more["device"] += f" ({backend.arch})"
    return versions | {name: version for name, version in more.items() if version}


def _script(verdict: Verdict) -> list[str]:
    if not verdict.script:
        return ["These results hold no script. `attn-conformance repro --issue` writes one, given the kernel and case."]
    needs = re.findall(f"(?m)^{NOT_STANDALONE}(.*)", verdict.script)
    holds_kernel_file = "\nKERNEL_FILE = " in verdict.script  # whose own imports the script stands in for, or names
    if not holds_kernel_file and not needs and re.search(r"(?m)^\s*(from|import) attn_conformance\b", verdict.script):
        needs = ["it imports attn-conformance, and loads the kernel from its file."]
    return [
        "Save it as a file and run it with Python. It exits non-zero while the fault is there.",
        *(f"**The script is not standalone:** {markdown_text(need)}" for need in needs),
        fenced(verdict.script, "python"),
    ]
