"""Standalone scripts that show one fault with nothing but the library and torch."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial

from attn_conformance.backends import extending
from attn_conformance.backends.base import Backend
from attn_conformance.cases import Case, tensors
from attn_conformance.clauses import STEP_NAMED
from attn_conformance.clauses.completes import FORWARD_STEP
from attn_conformance.clauses.rule import Replay
from attn_conformance.measure.findings import Lead
from attn_conformance.reports.issue import NOT_STANDALONE, WRITTEN_WITH
from attn_conformance.reports.text import one_line
from attn_conformance.repro import program, versions
from attn_conformance.repro.kernel_file import read_kernel_file
from attn_conformance.repro.other_results import CacheWriter, KeptSetWriter, LearnedWriter
from attn_conformance.repro.spot_checks import GraphWriter, GuardedWriter, SameBitsWriter, StreamWriter
from attn_conformance.repro.writer import EarlierWriter, Writer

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
    *,
    tolerances: Mapping[str, float] = {},
    saved: str = "",
    standalone: bool = False,
    hang_seconds: float = 0.0,
    earlier: Sequence[Case] = (),
) -> str:
    """The script looks where `lead` points. Failing that, it holds whole results to `tolerances`, if any are given.

    `saved` names a safetensors file beside the script, whose tensors take the place of the case's.
    A `standalone` script holds a copy of a user's kernel file; another loads their file, and so sees a fix to it.
    The script first calls the kernel on each case of `earlier`.
    """
    outline = extending.extended(tensors.outline(case), backend, case)
    replay = STEP_NAMED[lead.step].replay(case, outline, lead.which)
    kernel_file = read_kernel_file(source) if standalone and not backend.about.library else None
    writer = _writer_for(replay)(
        backend=backend,
        source=source,
        case=case,
        lead=lead,
        replay=replay,
        tolerances={lead.result: lead.tolerance} if lead.result else tolerances,
        saved=saved,
        hang_seconds=hang_seconds,
        kernel_file=kernel_file,
    )
    plain = partial(
        EarlierWriter,
        backend=backend,
        source=source,
        tolerances={},
        saved="",
        hang_seconds=0.0,
        kernel_file=kernel_file,
    )
    before = [*earlier, *replay.earlier(backend, case)]
    _start_with(writer, [plain(case=each, lead=Lead(FORWARD_STEP.name), replay=Replay(loss="out")) for each in before])
    code = writer.write()

    # Users' text goes into comments, below the two lines on which a comment could declare an encoding.
    notes = [backend.name, saved or case.id, *textwrap.wrap(one_line(title), program.WIDTH - 2)]
    header = [f"# {one_line(note)}" for note in notes]
    header.append(WRITTEN_WITH + one_line(versions.used_by(code)))
    if kernel_file:
        header += [NOT_STANDALONE + one_line(need) for need in kernel_file.needs]
    return "\n".join([_DOCSTRING, "", *header, "", code])


def _writer_for(replay: Replay) -> type[Writer]:
    for field, writer in _WRITERS.items():
        if getattr(replay, field):
            return writer
    return Writer


def _start_with(writer: Writer, earlier: list[Writer]) -> None:
    """Makes their calls first, in its script. Each rebinds the variables that it uses."""
    for other in earlier:
        writer.begin()
        writer.add(f"\n# The fault needs this earlier call in the same process: {other.case.id:.200}")
        _hand_over(writer, other)
        other.call_and_take_results()
        _hand_over(other, writer)
    if earlier:
        writer.add("\n# Now the call that goes wrong.")


def _hand_over(giver: Writer, taker: Writer) -> None:
    for name in ("imports", "definitions", "statements", "kernel_is_loaded", "has_begun"):
        setattr(taker, name, getattr(giver, name))
