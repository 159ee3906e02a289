"""Plants each fault in narrow domains that are drawn at random, and prints how many `standard` catches.

A fault that `standard` misses counts if a wider search of the same domain shows it. Each kernel's sound twin must pass
every case that catches a fault, and a sample of the others. docs/sensitivity.md has the method.
"""

import argparse
import os
import random
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch
from planted.faults import FAULTS
from planted.narrow import Outcome, Trial, by_design, draw_domain


def trials_of(arguments: argparse.Namespace) -> Iterator[Trial]:
    """Every fault gets its first domain before any gets its second, so a run that is cut short is still a sample."""
    designs = by_design(arguments.faults or list(FAULTS))
    if arguments.gate:
        for names in designs.values():
            yield Trial(names, {}, profile="gate", twin_cases=arguments.twin_cases)
        return
    for number in range(arguments.domains):
        for design, names in designs.items():
            domain = draw_domain(design, random.Random(f"{arguments.seed} {number} {design}"))
            yield Trial(names, domain, search=arguments.search, twin_cases=arguments.twin_cases)


def show(trial: Trial, outcome: Outcome) -> None:
    print(f"{len(outcome.caught):3} caught on {outcome.cases:4} cases in {outcome.seconds:3.0f} s: {trial}")
    if outcome.hidden:
        print(f"    not shown: {' '.join(outcome.hidden)}")
    for name, case in outcome.missed.items():
        print(f"    MISSED {name}, which shows on {case}")
    for verdict in outcome.false_alarms:
        print(f"    FALSE ALARM `{verdict.clause}` on {verdict.case}: {verdict.message}")


def share_caught(outcomes: Sequence[Outcome]) -> float:
    caught = sum(len(outcome.caught) for outcome in outcomes)
    missed = sum(len(outcome.missed) for outcome in outcomes)
    return caught / (caught + missed) if missed else 1


def summary(outcomes: Sequence[Outcome]) -> str:
    caught = sum(len(outcome.caught) for outcome in outcomes)
    missed = sum(len(outcome.missed) for outcome in outcomes)
    hidden = sum(len(outcome.hidden) for outcome in outcomes)
    alarms = sum(len(outcome.false_alarms) for outcome in outcomes)
    runs = sum(outcome.twin_runs for outcome in outcomes)
    minutes = sum(outcome.seconds for outcome in outcomes) / 60
    return (
        f"caught {caught} of the {caught + missed} that show ({share_caught(outcomes):.1%}); {hidden} do not show; "
        f"{alarms} false alarms in {runs:,} runs of sound twins; {minutes:.1f} minutes of processor time"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", help="names of faults; the default is all")
    parser.add_argument("--domains", type=int, default=3, help="for each fault")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--search", type=int, default=20, help="tries in each pass that looks for a fault")
    parser.add_argument("--gate", action="store_true", help="measure `gate` against `standard`, with no narrowing")
    parser.add_argument("--twin-cases", type=int, default=30, help="random cases for each sound twin")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if unknown := set(arguments.faults) - FAULTS.keys():
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")

    outcomes = []
    with ProcessPoolExecutor(arguments.jobs, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        trials = {pool.submit(trial.run): trial for trial in trials_of(arguments)}
        for future in as_completed(trials):
            if error := future.exception():
                print(f"ERROR in {trials[future]}: {error!r}{error.__cause__ or ''}", flush=True)
                continue
            outcomes.append(future.result())
            show(trials[future], outcomes[-1])
            if len(outcomes) % 10 == 0:
                print(f"so far, in {len(outcomes)} of {len(trials)} kernels: {summary(outcomes)}")
            sys.stdout.flush()
    print(f"in {len(outcomes)} of {len(trials)} kernels: {summary(outcomes)}")
    sound = len(outcomes) == len(trials) and not any(outcome.false_alarms for outcome in outcomes)
    return int(not sound or share_caught(outcomes) < (0.97 if arguments.gate else 0.95))


if __name__ == "__main__":
    sys.exit(main())
