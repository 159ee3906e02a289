"""Standalone scripts that show one fault with nothing but the library and torch."""

import textwrap
from collections.abc import Mapping

from attn_conformance.backends.base import Backend
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Case, tensors
from attn_conformance.cases.user_input import InputError
from attn_conformance.clauses import STEP_NAMED
from attn_conformance.measure.findings import Lead
from attn_conformance.reports.issue import NOT_STANDALONE, WRITTEN_WITH
from attn_conformance.reports.text import one_line
from attn_conformance.repro import program, user_code
from attn_conformance.repro.other_results import CacheWriter, KeptSetWriter, LearnedWriter
from attn_conformance.repro.spot_checks import GraphWriter, GuardedWriter, SameBitsWriter, StreamWriter
from attn_conformance.repro.versions import versions_in
from attn_conformance.repro.writer import Writer

_DOCSTRING = '"""Calls an attention kernel on one case, and fails if the kernel gets it wrong."""'
# By the field of `Replay` that asks for each.
_WRITERS = {
    "sanitizer": GuardedWriter,
    "busy_stream": StreamWriter,
    "graph": GraphWriter,
    "same_bits": SameBitsWriter,
    "learned": LearnedWriter,
    "cache": CacheWriter,
    "kept_set": KeptSetWriter,
}


def script(
    backend: Backend,
    source: str,
    case: Case,
    lead: Lead,
    title: str = "",
    tolerances: Mapping[str, float] = {},
    saved: str = "",
    standalone: bool = False,
    hang_seconds: float = 0.0,
) -> str:
    """The script looks where `lead` points. Failing that, it holds whole results to `tolerances`, if any are given.

    `saved` names a safetensors file beside the script, whose tensors take the place of the case's.
    A `standalone` script holds a copy of a user's kernel; another loads their file, and so sees a fix to it.
    """
    if not isinstance(backend, Kernel):
        raise InputError(f"{backend.name} subclasses Backend; a repro script needs a @kernel function")
    replay = STEP_NAMED[lead.step].replay(case, tensors.outline(case), lead.which)
    kind = next((kind for field, kind in _WRITERS.items() if getattr(replay, field)), Writer)
    writer = kind(backend, source, case, lead, replay, {lead.result: lead.tolerance} if lead.result else tolerances)
    writer.saved = saved
    writer.hang_seconds = hang_seconds
    if standalone and not backend.about.library:
        writer.user_code = user_code.copy_of(backend, source)
    code = writer.write()
    # As comments, and below the two lines on which a comment could declare an encoding.
    lines = [one_line(backend.name), saved or case.id, *textwrap.wrap(one_line(title), program.WIDTH - 2)]
    notes = (f"# {line}" for line in lines)
    versions = ", ".join(f"{name} {number}" for name, number in versions_in(code).items())
    needs = (NOT_STANDALONE + one_line(need) for need in (writer.user_code.needs if writer.user_code else ()))
    return "\n".join([_DOCSTRING, "", *notes, WRITTEN_WITH + one_line(versions), *needs, "", code])
