"""`batch-invariant`: a request's output and LSE have the same bits in any batch, and at any place in it."""

from attn_conformance.backends.base import Unsupported
from attn_conformance.backends.caller import Caller
from attn_conformance.cases import Case, regrouping
from attn_conformance.cases.problem import Problem, Results
from attn_conformance.clauses.rule import Replay, Rule, Step, Turn
from attn_conformance.measure import bitwise
from attn_conformance.measure.compare import Comparison, Measure
from attn_conformance.measure.findings import Diagnosis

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
    reasons = []
    for number, requests in _batches(caller.case).items():
        case = regrouping.batch_case(caller.case, requests)
        if reason := caller.why_not_compare(case, caller.backend.batch_invariant):
            reasons.append(reason)
            continue
        again = caller.kept(caller.attend(problem.changed(regrouping.batch(problem, requests)), case).results())
        if found := bitwise.differences(caller.main, again, regrouping.tokens_of(problem.q_lens, requests=requests)):
            return {f"{name} {number}": x for name, x in found.items()}
    if len(reasons) == len(_batches(caller.case)):
        raise Unsupported(reasons[0])
    return {}


def _measure(comparison: Comparison) -> Measure:
    for label, numbers in comparison.answer.further[_STEP.name].items():
        name, number = label.split()
        miss = bitwise.miss(comparison, _STEP.name, name, numbers, _WHEN[int(number)])
        return Measure(miss.leading(which=(int(number),)))
    return Measure()


def _replay(case: Case, problem: Problem, which: tuple[int, ...]) -> Replay:
    requests = _batches(case)[which[0]]
    changes = [regrouping.first_tokens(requests), *regrouping.batch(problem, requests)]
    return Replay(changes, regrouping.batch_case(case, requests), same_bits="changes")


def _can_regroup(caller: Caller) -> bool:
    """Dropout draws by the place in the batch, and a learned option's cases have a limit that copies would pass."""
    return not caller.case.random and not caller.case.learned


_STEP = Step("regrouped", _call, turn=Turn.SPOT_CHECK, when=_can_regroup, during="in another batch", replay=_replay)

RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=_measure,
    diagnose=lambda symptoms, miss: Diagnosis("batch-dependent", "a request's bits depend on the batch that it is in"),
    steps=(_STEP,),
    observed=lambda answer: _STEP.name in answer.further,
)
