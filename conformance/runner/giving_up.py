"""When to give up on a backend, so that a hopeless run ends in bounded time."""

from collections import Counter

from attn_conformance.cases import Case
from attn_conformance.reports.records import BackendInfo, Outcome, Reason, Verdict

MAX_IN_A_ROW = {Outcome.CRASH: 100, Outcome.TIMEOUT: 3, Outcome.ERROR: 100}
MAX_TIMEOUTS = 20


class GiveUpRule:
    def __init__(self, backend: BackendInfo) -> None:
        self._wired = backend.built_in  # known to answer in the right form
        self._streaks: Counter[Outcome] = Counter()
        self._timeouts = 0

    def count(self, case: Case, unexpected: list[Verdict]) -> str | None:
        """Counts a case that the backend ran. Returns the reason to give up, once there is one."""
        red = {}
        for verdict in unexpected:
            # Running out of memory costs a process, as a crash does.
            outcome = Outcome.CRASH if verdict.reason is Reason.OUT_OF_MEMORY else verdict.outcome
            red[outcome] = verdict
        if Outcome.ERROR in red and not self._wired:
            return f"given up after the error on {case}"
        # With one query, or as many as heads, an answer with its axes mixed up can have the right shape.
        if sum(case.q) not in (0, 1, case.heads):
            self._wired = True
        if Outcome.TIMEOUT in red:
            self._timeouts += 1
        if self._timeouts >= MAX_TIMEOUTS:
            return f"given up after {MAX_TIMEOUTS} timeouts"
        for outcome, limit in MAX_IN_A_ROW.items():
            self._streaks[outcome] = self._streaks[outcome] + 1 if outcome in red else 0
            if self._streaks[outcome] >= limit:
                return f"given up after {limit} cases in a row gave `{red[outcome].outcome}`"
        return None
