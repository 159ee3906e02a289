"""Prints the smallest relative error that each clause catches, by shape, values and dtype, as a Markdown table.

The answer is the oracle's, rounded to the dtype, with one result times 1 + error. For the LSE, the error is that of the
sum whose log it is. For a split, it is that of the weight of the sixth of 16, as the output alone shows it. The errors
tried are 1, 2, 3 and 5 times a power of ten.
"""

import math
import sys
from dataclasses import replace

import torch

from attn_conformance.cases import Case, tensors, variations
from attn_conformance.clauses import RULES
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.sections import Section
from attn_conformance.reports.clauses import Clause

ERRORS = [digit * 10.0**power for power in range(-6, 0) for digit in (1, 2, 3, 5)] + [1.0]
COLUMNS = {
    "output": (Clause.OUTPUT, "out"),
    "one split": (Clause.OUTPUT, "split"),
    "lse": (Clause.LSE, "lse"),
    "dQ": (Clause.GRAD, "dq"),
    "dK": (Clause.GRAD, "dk"),
    "dV": (Clause.GRAD, "dv"),
    "lse-grad": (Clause.LSE_GRAD, "dq_lse"),
    "merge": (Clause.MERGE, "out"),
    "isolation": (Clause.ISOLATION, "out"),
}
SHAPES = [f"q=1,kv={keys}" for keys in (2, 64, 4096, 32768, 131072)] + ["q=8,kv=4096", "q=512,kv=512"]
SHAPES += [f"q=1,kv={keys},values=segments" for keys in (4096, 131072)]
SHAPES += [f"q=1,kv=4096,values={values}" for values in ("offset", "peaked", "rising")]
SHAPES += [f"q=1,kv=4096,{more}" for more in ("logits=100", "logits=10000", "softcap=50,values=rising", "bias=low")]


def answer_with(clause, name, error, expected, right, halves, around_split):
    def spoilt(x):
        return x + math.log1p(error) if name == "lse" else x * (1 + error)

    def rounded(results):
        return {key: x.to(torch.float32 if key == "lse" else expected.problem.q.dtype) for key, x in results.items()}

    if clause == Clause.MERGE:
        return Answer(rounded(right), {"states": rounded(halves | {name: spoilt(halves[name])})})
    if name == "split":
        more = error * (around_split["lse"][1] - right["lse"]).exp()
        return Answer(rounded(right | {"out": (right["out"] + more * around_split["out"][1]) / (1 + more)}))
    wrong = rounded({name: spoilt(right[name])})
    if clause == Clause.ISOLATION:
        return Answer(rounded(right), {"changed": {}, "gaps": wrong})
    return Answer(rounded(right) | wrong)


def states_of(expected, problem):
    parts = (expected.of(part).forward() for part in variations.parts(problem))
    return dict(zip(("out", "lse"), map(torch.stack, zip(*parts, strict=True)), strict=True))


def smallest_errors(case):
    """By column; None where even an error of 100% passes."""
    keys = case.kv[0]
    problem = replace(tensors.build(case), parts=(keys // 2, keys - keys // 2))
    before = 5 * keys // 16
    split = max(1, keys // 16)
    expected = Expected(Section.whole(problem))
    right = expected.reference("fp32", 2).right
    cuts = (problem, replace(problem, parts=(before, split, keys - before - split)))
    states = [states_of(expected, cut) for cut in cuts]
    found = {}
    for column, (clause, name) in COLUMNS.items():
        own = {key: x for key, x in right.items() if key[0] != "d" or (name[0] == "d")}
        low = -1
        high = len(ERRORS)
        while high - low > 1:
            middle = (low + high) // 2
            comparison = Comparison(expected, answer_with(clause, name, ERRORS[middle], expected, own, *states))
            measure = comparison.live(name) if name[0] == "d" else RULES[clause].measure(comparison)
            low, high = (low, middle) if measure.miss else (middle, high)
        found[column] = ERRORS[high] if high < len(ERRORS) else None
    return found


if __name__ == "__main__":
    print(f"| Case | dtype | {' | '.join(COLUMNS)} |\n{'|---' * (2 + len(COLUMNS))}|")
    for shape in sys.argv[1:] or SHAPES:
        for dtype in ("bf16", "fp16", "fp32"):
            found = smallest_errors(Case.parse(f"{shape},h=1,d=128,dtype={dtype}")).values()
            print(
                f"| `{shape}` | {dtype} | {' | '.join(f'{x * 100:g}%' if x else 'none' for x in found)} |", flush=True
            )
