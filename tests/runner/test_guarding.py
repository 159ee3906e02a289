"""When `bounds` is given up, with a watcher that has too little memory at times."""

from attn_conformance.cases import Case
from attn_conformance.judge import with_sighting
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.sightings import AtGuards
from attn_conformance.reports.records import Outcome, Reason
from attn_conformance.runner import messages
from attn_conformance.runner.guarding import Guarding
from attn_conformance.runner.supervisor import WorkerFailed

CASE = Case.parse("q=3,kv=8,h=2,d=16,dtype=fp32")


class Watcher:
    def __init__(self, short_for):
        self.short_for, self.requests = short_for, []

    def ask(self, request, hear):
        self.requests.append(request)
        if len(self.requests) <= self.short_for:
            raise WorkerFailed(Outcome.CRASH, "cuMemCreate gave CUDA error 2 (out of memory)")
        return messages.Guarded(AtGuards(), 0)

    def stop(self, wait=True):
        pass


def finding(guarding, watcher):
    answer = Answer(sighting=guarding.check(watcher, CASE, backward=False))
    return with_sighting({}, answer)["bounds"]


def outcomes(guarding, watcher, cases):
    return [finding(guarding, watcher).outcome for _ in range(cases)]


def test_a_shortage_that_ends_costs_only_its_own_cases():
    guarding = Guarding("mine")
    for short in (1, 15, 15):
        watcher = Watcher(short_for=2 * short)
        assert outcomes(guarding, watcher, short + 2) == [Outcome.UNSUPPORTED] * short + [Outcome.PASS] * 2
        assert all(request.tight for request in watcher.requests)


def test_a_shortage_that_lasts_ends_the_tries():
    guarding, watcher = Guarding("mine"), Watcher(short_for=1000)
    assert set(outcomes(guarding, watcher, 50)) == {Outcome.UNSUPPORTED} and len(watcher.requests) == 40
    assert finding(guarding, watcher).reason is Reason.OUT_OF_MEMORY
