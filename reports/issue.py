"""One cause as Markdown that can be filed with the kernel's maintainers, who need not know this suite."""

import re
import shlex
from collections.abc import Iterable

from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.case_words import in_words, options_in_words, passing_changes
from attn_conformance.reports.causes import Cause, title_of
from attn_conformance.reports.clauses import Group
from attn_conformance.reports.error_sizes import error_words
from attn_conformance.reports.known_words import confirming_command, releases_words, sent_words
from attn_conformance.reports.records import BackendInfo, Header, Outcome, Verdict
from attn_conformance.reports.text import log_text, markdown_text, one_line, web_link
from attn_conformance.reports.triggers import EMPTY_ROW, Trigger, trigger_of

# These start the comments in which a script names its libraries, and whatever of the user's it does not hold.
WRITTEN_WITH = "# Written with: "
NOT_STANDALONE = "# Not standalone: "
UNTRIED = "The script repeats the call that failed, and has not been tried in a fresh process."

_ENDINGS = {
    Outcome.CRASH: "the call crashes",
    Outcome.TIMEOUT: "the call does not return",
    Outcome.RAISED: "the call raises",
    Outcome.UNSTABLE: "the call goes wrong now and then",
}
_MASK_LEGEND = "# attended as asked   + attended, not asked   - asked, not attended   ? not finite"
_TERMS = {
    r"\bS[qk]\b": "Sq and Sk are the numbers of queries and keys.",
    r"(?i)\blse\b": "The LSE is the log-sum-exp of a query's logits.",
    r"(?i)\bd[qkv]\b": "dQ, dK and dV are the gradients of Q, K and V.",
    r"\bbudget\b": "The budget is the error that rounding in this dtype can explain.",
    r"\bempty rows?\b": "An empty row is a query that sees no key.",
    r"\bone-hot\b": "With Q = 0 and V one-hot, the output shows which keys a query attended to.",
    r"\b(unowned|poison)": "Unowned storage is the unused memory around the inputs, and poison is NaN or inf there.",
}


def issue_text(cause: Cause, backend: BackendInfo, header: Header, others: Iterable[Verdict] = ()) -> str:
    """Its first line is the title. `others` are further verdicts of the backend, whose passes narrow the trigger."""
    verdict = cause.example
    check = verdict.backend, verdict.clause, Outcome.PASS
    passing = {other.case for other in others if (other.backend, other.clause, other.outcome) == check}
    guess = trigger_of(cause.cases, passing - cause.cases, title_of(verdict), cause.first_clauses)
    blocks = [
        f"# {markdown_text(_title(verdict, backend, guess))}",
        "## Expected",
        verdict.clause.declared.promise,
        "## Actual",
        *_actual(verdict),
        "## Trigger",
        *_trigger(verdict, guess, passing),
    ]
    blocks += [*_terms(blocks), "## Versions", *_versions(verdict, backend, header)]
    blocks += ["## Script", *_script(verdict, backend)]
    return "\n\n".join(blocks) + "\n"


def fenced(text: str, language: str = "text") -> str:
    """A code block that nothing in the text can end."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def holds_kernel_file(script: str) -> bool:
    return "\nKERNEL_FILE = " in script


def needs_of(script: str) -> list[str]:
    """A sentence for each thing that keeps it from standing alone."""
    if holds_kernel_file(script) or not re.search(r"(?m)^\s*(from|import) attn_conformance\b", script):
        return re.findall(f"(?m)^{NOT_STANDALONE}(.*)", script)
    return ["it imports attn-conformance, and loads the kernel from its file."]


def mask_drawing(verdict: Verdict) -> list[str]:
    """The keys that each query attended to, if a picture shows that they were the wrong ones."""
    picture = verdict.picture
    if not (picture and picture.kind == "mask" and picture.shows_a_fault):
        return []
    is_shrunk = (len(picture.rows), len(picture.rows[0])) != tuple(picture.shape)
    caption = f"{picture.caption}, shrunk to fit" if is_shrunk else picture.caption
    return [*map(one_line, (caption, *picture.rows)), _MASK_LEGEND]


def _diagnosis(verdict: Verdict) -> str:
    return "" if verdict.diagnosis == "unexplained" else verdict.explanation


def _title(verdict: Verdict, backend: BackendInfo, guess: Trigger) -> str:
    who = backend.entry_point or backend.name
    if verdict.known and verdict.known.title:
        return f"{who}: {verdict.known.title}"
    fault = _symptom(verdict)
    case = case_of(verdict.case)
    # One case singles out no trait, so its own options stand in.
    words = guess.words or options_in_words(case)[:2]
    unsaid = [each for each in words if each.removeprefix("a ").partition(" of ")[0] not in fault]
    if "empty row" in fault or "sees no key" in fault:
        unsaid = [each for each in unsaid if each != EMPTY_ROW]
    return f"{who}: {fault}, with {' and '.join(unsaid)}" if unsaid else f"{who}: {fault}"


def _symptom(verdict: Verdict) -> str:
    said = _diagnosis(verdict) or _ENDINGS.get(verdict.outcome) or verdict.clause.declared.failure
    return one_line(said).rstrip(".")


def _actual(verdict: Verdict) -> list[str]:
    known = verdict.known
    said = known.reason.rstrip(".") if known and known.title else _symptom(verdict)
    if said[:2].islower():  # a first word such as dQ keeps its case
        said = said[0].upper() + said[1:]
    blocks = [markdown_text(f"{said}."), fenced(log_text(one_line(verdict.message)))]
    if verdict.error and verdict.clause.declared.group != Group.EMPTY_ROWS:  # where the right value is 0
        blocks.append(markdown_text(f"The worst row is {error_words(verdict.error)}."))
    if drawing := mask_drawing(verdict):
        blocks.append(fenced(log_text("\n".join(drawing))))
    if known and not known.title:
        blocks.append(f"This was on record: {markdown_text(known.reason)}")
    if known and known.cause:
        blocks.append(markdown_text(known.cause))
    link = web_link(known.link) if known else None
    if link and not re.search("[<>]", link):
        blocks.append(f"See also <{link}>.")
    return blocks


def _trigger(verdict: Verdict, guess: Trigger, passing: set[str]) -> list[str]:
    known = verdict.known
    case = case_of(verdict.case)
    blocks = []
    if known and known.trigger:
        blocks.append(markdown_text(known.trigger))
    elif guess.failed > 1:
        blocks.append(markdown_text(str(guess)))
    if known and (sent := sent_words(known)):
        blocks.append(markdown_text(f"Do models or engines make such a call? {sent}"))
    example = markdown_text(f"The example has {in_words(case)}.")
    blocks.append(f"{example} In attn-conformance, which found the fault, that case is `{case.id}`.")
    if changes := passing_changes(case.id, passing):
        blocks.append(markdown_text(f"The same check passes after any one of these changes: {'; '.join(changes)}."))
    return blocks


def _versions(verdict: Verdict, backend: BackendInfo, header: Header) -> list[str]:
    version = f"{backend.version}" if backend.built_in else f"digest {backend.version}"
    versions = {backend.library: version + (f", commit {backend.commit}" if backend.commit else "")}
    listed = re.search(f"(?m)^{WRITTEN_WITH}(.*)", verdict.script or "")
    libraries = header.machine | dict(re.findall(r"(\w+) ([^,]+)", listed[1] if listed else ""))
    for name, version in libraries.items():
        is_its_module = version == backend.version and backend.library.startswith(name.replace("_", "-"))
        if name != backend.library and not is_its_module:
            versions[name] = version
    more = {"kernel underneath": backend.what_is_underneath, "device": backend.device, "attn-conformance": header.suite}
    if backend.arch != backend.device:
        more["device"] += f" ({backend.arch})"
    versions |= {name: version for name, version in more.items() if version}

    blocks = ["\n".join(f"- {markdown_text(f'{name}: {version}')}" for name, version in versions.items())]
    blocks += [markdown_text(f"About this build: {warning.rstrip('.')}.") for warning in backend.warnings]
    if backend.private:
        blocks.append("The entry point is not public API.")
    if verdict.known and (releases := releases_words(verdict.known, backend.library)):
        blocks.append(markdown_text(releases))
    return blocks


def _script(verdict: Verdict, backend: BackendInfo) -> list[str]:
    if not verdict.script:
        return _in_place_of_a_script(verdict, backend)
    return [
        "Save it as a file and run it with Python. It is written to exit non-zero while the fault is there.",
        *(f"**The script is not standalone:** {markdown_text(need)}" for need in needs_of(verdict.script)),
        *_trial(verdict.trial or UNTRIED),
        fenced(verdict.script, "python"),
    ]


def _trial(words: str) -> list[str]:
    """A sentence, and after its colon what the script printed."""
    sentence, _, printed = words.partition(": ")
    if not printed:
        return [markdown_text(sentence)]
    return [markdown_text(f"{sentence}:"), fenced(log_text(printed))]


def _in_place_of_a_script(verdict: Verdict, backend: BackendInfo) -> list[str]:
    if verdict.trial:
        blocks = _trial(verdict.trial)
    else:
        check = ["--backend", backend.source, "--case", verdict.case, "--clause", verdict.clause]
        command = shlex.join(["attn-conformance", "repro", *check])
        blocks = ["These results hold no script. This command writes one, and tries it:", fenced(one_line(command))]
    if verdict.known and verdict.known.confirm and backend.built_in:
        blocks.append("In a checkout of attn-conformance, this calls the library directly, and prints what it finds:")
        blocks.append(fenced(one_line(confirming_command(verdict.known, backend.name))))
    return blocks


def _terms(blocks: list[str]) -> list[str]:
    """Explains those that the text uses."""
    text = re.sub("`q=.*?`", "", "\n".join(blocks))  # the words for a case's id stand before it
    meanings = [meaning for pattern, meaning in _TERMS.items() if re.search(pattern, text)]
    return [" ".join(meanings)] if meanings else []
