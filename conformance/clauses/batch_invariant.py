"""`batch-invariant`: a request's output and LSE have the same bits in any batch, and at any place in it."""

from attn_conformance.backends.base import Unsupported
from attn_conformance.backends.caller import Caller
from attn_conformance.cases import Case, regrouping
from attn_conformance.cases.problem import Problem, Results
from attn_conformance.clauses.rule import Replay, Rule, Stage, Step
from attn_conformance.measure import bitwise
from attn_conformance.measure.diagnosis import Symptoms
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.misses import Miss

_COPIES = 48
_MOST_ELEMENTS = 2**22
_WHEN = ("when its request is alone", "when the batch is in reverse order", "in a batch of copies of its request")


def _batches(case: Case) -> dict[int, tuple[int, ...]]:
    """The other batches to try, as the requests in each, by their place in `_WHEN`."""
    if case.batch == 1:
        # Enough to fill a GPU, which is when kernels stop splitting the keys.
        size = (sum(case.q) * case.heads + sum(case.kv) * case.kv_heads) * case.d + case.scores
        copies = max(2, min(_COPIES, _MOST_ELEMENTS // max(size, 1)))
        return {2: (0,) * copies}
    # The shortest is where padding to its neighbours' lengths would show.
    live = [n for n in range(case.batch) if case.q[n] and case.kv[n] > 1] or [case.batch - 1]
    shortest = min(reversed(live), key=lambda n: case.q[n])
    return {0: (shortest,), 1: tuple(reversed(range(case.batch)))}


def _call(caller: Caller) -> Results:
    problem = caller.problem
    batches = _batches(caller.case)
    found: Results = {}
    reasons = []
    for number, requests in batches.items():
        case = regrouping.batch_case(caller.case, requests)
        if reason := caller.why_not_compare(case, caller.backend.batch_invariant):
            reasons.append(reason)
            continue
        again = caller.kept(caller.attend(problem.changed(regrouping.batch(problem, requests)), case).results())
        tokens = regrouping.tokens_of_requests(problem.q_lens, requests=requests)
        found |= bitwise.differences(caller.main, again, call=number, tokens=tokens)
    if len(reasons) == len(batches):
        raise Unsupported(reasons[0])
    return found


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if miss.only_bits:
        return Diagnosis("batch-dependent", "a request's bits depend on the batch that it is in")
    return Diagnosis("batch-wrong", "a request goes wrong in another batch")


def _replay(case: Case, problem: Problem, which: tuple[int, ...]) -> Replay:
    requests = _batches(case)[which[0]]
    changes = [regrouping.first_tokens(requests), *regrouping.batch(problem, requests)]
    return Replay(changes, regrouping.batch_case(case, requests), same_bits="changes")


def _can_regroup(caller: Caller) -> bool:
    """Dropout and functions go by the place in the batch, and copies would pass a learned option's limit."""
    return not (caller.case.random or caller.case.has_functions or caller.case.learned)


_STEP = Step("regrouped", _call, stage=Stage.SPOT_CHECK, when=_can_regroup, during="in another batch", replay=_replay)

RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=lambda comparison: bitwise.measure(comparison, _STEP.name, _WHEN),
    diagnose=_diagnose,
    steps=(_STEP,),
    observed=lambda answer: _STEP.name in answer.further,
)
