"""Joins the shards of one run, so that a missing shard cannot pass for a whole run."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from attn_conformance.cases.user_input import InputError
from attn_conformance.reports.records import Closing, Compiled, Header
from attn_conformance.reports.results import Run


def combine(runs: Sequence[Run]) -> list[Run]:
    """Each run's shards become one run, in the place of the first. Other runs come back as they are."""
    groups: dict[Hashable, list[Run]] = {}
    for position, run in enumerate(runs):
        groups.setdefault(_identity(run.header) if run.header.shard else position, []).append(run)
    return [_join(group) if group[0].header.shard else group[0] for group in groups.values()]


def _identity(header: Header) -> Hashable:
    assert header.shard
    filters = frozenset((key, frozenset(values)) for key, values in header.filters.items() if values)
    backends = frozenset((b.name, b.version, b.commit, b.device) for b in header.backends if b.absent is None)
    return header.command, header.revision, header.profile, header.model, filters, header.shard[1], backends


def _join(runs: list[Run]) -> Run:
    by_index: dict[int, Run] = {}
    for run in runs:
        assert run.header.shard
        index, count = run.header.shard
        if index in by_index:
            paths = " and ".join(str(twin.path) for twin in (by_index[index], run) if twin.path)
            raise InputError(f"shard {index}/{count} is given twice" + (f": {paths}" if paths else ""))
        by_index[index] = run
    shards = [by_index[index] for index in sorted(by_index)]
    header = replace(
        shards[0].header,
        shard=None,
        cases=sum(shard.header.cases for shard in shards),
        started=min(shard.header.started for shard in shards),
    )
    missing = [f"{index}/{count}" for index in range(1, count + 1) if index not in by_index]
    verdicts = [verdict for shard in shards for verdict in shard.verdicts]
    return Run(header, verdicts, _closing(shards, missing), shards[0].path)


def _closing(shards: list[Run], missing: list[str]) -> Closing | None:
    closings = [shard.closing for shard in shards if shard.closing]
    if len(closings) < len(shards):
        return None
    reasons: dict[str, list[str]] = {}
    if missing:
        listed = ", ".join(missing[:8])
        if len(missing) > 8:
            listed += f" and {len(missing) - 8} more"
        gap = f"shards {listed} are missing" if len(missing) > 1 else f"shard {listed} is missing"
        reasons = {backend.name: [gap] for backend in shards[0].header.backends if backend.absent is None}
    for closing in closings:
        for name, reason in closing.abandoned.items():
            reasons.setdefault(name, []).append(reason)
    return Closing(
        finished=max(closing.finished for closing in closings),
        cases=sum(closing.cases for closing in closings),
        abandoned={name: "; ".join(dict.fromkeys(why)) for name, why in reasons.items()},
        stopped_at=next((closing.stopped_at for closing in closings if closing.stopped_at), None),
        compiled=sum((closing.compiled for closing in closings), Compiled()).rounded(),
    )
