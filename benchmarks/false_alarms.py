"""Runs the correct styles on generated cases and on the `standard` profile. Any failure is a false alarm."""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from planted.harness import failures, run_all, why_not
from planted.styles import FEATURE_STYLES, FOR_FEATURES, STYLES

from attn_conformance.backends.base import Backend
from attn_conformance.cases import Case, corpus, families, strategies
from attn_conformance.reports.clauses import PROPERTIES, Clause
from attn_conformance.reports.records import Verdict

Work = Iterable[tuple[Case, list[Backend]]]
_FEATURE_LIMIT = 2**18  # of the stretched cases, which take most of the time
_SPOT_LIMIT = 2**16  # logits, of the cases that also get the further calls of the properties


def draw(
    kernel: Backend,
    count: int,
    first_seed: int,
    taken: set[Case],
    wanted: Callable[[Case], object] = lambda case: True,
    limit: int = strategies.CPU_LIMIT,
) -> list[Case]:
    """`count` cases that `kernel` can run, that are `wanted` and that are not yet `taken`."""
    drawn: list[Case] = []

    @settings(max_examples=250, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(strategies.cases(kernel.capabilities, limit=limit))
    def collect(case: Case) -> None:
        if len(drawn) < count and wanted(case) and case not in taken and not why_not(kernel, case):
            taken.add(case)
            drawn.append(case)

    fruitless = 0  # such a round must not be drawn again
    while (before := len(drawn)) < count:
        seed(f"{first_seed} {len(taken)}{'+' * fruitless}")(collect)()
        fruitless = fruitless + 1 if len(drawn) == before else 0
    return drawn


def generated(count: int, first_seed: int) -> Iterator[tuple[Case, list[Backend]]]:
    taken: set[Case] = set()
    for number, kernel in enumerate(STYLES.values()):
        share = len(range(number, count, len(STYLES)))
        yield from ((case, [kernel]) for case in draw(kernel, share, first_seed, taken))


def with_feature(feature: str, count: int, first_seed: int) -> Iterator[tuple[Case, list[Backend]]]:
    taken: set[Case] = set()
    kernels = FEATURE_STYLES[feature]
    wanted = FOR_FEATURES[feature][0]
    for number, kernel in enumerate(kernels):
        share = len(range(number, count, len(kernels)))
        yield from ((case, [kernel]) for case in draw(kernel, share, first_seed, taken, wanted, _FEATURE_LIMIT))


def standard() -> Iterator[tuple[Case, list[Backend]]]:
    for case in corpus.select("standard", (families.STANDARD.keys() | {"generated"}) - families.FOR_GPUS.keys()):
        own = (each for feature, each in FEATURE_STYLES.items() if FOR_FEATURES[feature][0](case))
        if kernels := [kernel for kernel in chain(STYLES.values(), *own) if not why_not(kernel, case)]:
            yield case, kernels


def measure(title: str, work: Work) -> int:
    counts: Counter[str] = Counter()
    worst: dict[Clause, Verdict] = {}
    for case, kernels in work:
        counts.update(cases=1, runs=len(kernels))
        spot_checks = PROPERTIES if case.scores <= _SPOT_LIMIT and "far" not in case.views else ()
        for kernel, verdicts in zip(kernels, run_all(kernels, case, spot_checks), strict=True):
            for verdict in failures(verdicts):
                counts["alarms"] += 1
                print(f"FALSE ALARM {kernel.name} {case} {verdict.clause}: {verdict.message}", flush=True)
            for clause, verdict in verdicts.items():
                counts[clause] += verdict.outcome == "pass"
                counts[f"{clause} unjudged"] += verdict.outcome == "unjudged"
                if verdict.ratio is not None:
                    worst[clause] = max(worst.get(clause, verdict), verdict, key=lambda v: v.ratio)
    print(f"{title}: {counts['cases']:,} cases, {counts['runs']:,} runs, {counts['alarms']} false alarms")
    print(f"  {'clause':<17}{'passes':>7}{'unjudged':>9}  worst error / budget (the limit is 2)")
    for clause in Clause:
        v = worst.get(clause)
        used = f"  {v.ratio:.2f}  {v.backend}  {v.case}" if v else ""
        print(f"  {clause:<17}{counts[clause]:>7,}{counts[f'{clause} unjudged']:>9,}{used}")
    sys.stdout.flush()
    return counts["alarms"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000, help="distinct generated cases, over all styles")
    parser.add_argument("--feature", choices=FOR_FEATURES, help="draw only cases that have it, and skip standard")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-standard", action="store_true", help="skip the standard profile")
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="run part I of N, counted from 1")
    arguments = parser.parse_args()
    index, count = map(int, arguments.shard.split("/"))
    if not 1 <= index <= count:
        parser.error("--shard takes I/N, with I from 1 to N")

    def part(work: Work) -> Work:
        return islice(work, index - 1, None, count)

    torch.set_num_threads(1)
    if arguments.feature:
        return int(
            measure(arguments.feature, part(with_feature(arguments.feature, arguments.cases, arguments.seed))) > 0
        )
    alarms = measure("generated", part(generated(arguments.cases, arguments.seed))) if arguments.cases else 0
    alarms += 0 if arguments.no_standard else measure("standard", part(standard()))
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
