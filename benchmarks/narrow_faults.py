"""Plants each fault in narrow domains that are drawn at random, and prints how many `standard` catches.

A fault that `standard` misses counts if a search of the same domain shows it, so that it can show there. Each kernel's
sound twin gets every case, and must pass.
"""

import argparse
import os
import random
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
from planted.faults import FAULTS
from planted.narrow import Trial, by_design, draw_domain


def trials_of(arguments: argparse.Namespace) -> Iterator[Trial]:
    for design, names in by_design(arguments.faults or list(FAULTS)).items():
        if arguments.gate:
            yield Trial(names, {}, profile="gate", with_twin=not arguments.no_twins)
            continue
        rng = random.Random(f"{arguments.seed} {design}")
        for _ in range(arguments.domains):
            yield Trial(names, draw_domain(design, rng), arguments.search, with_twin=not arguments.no_twins)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", help="names of faults; the default is all")
    parser.add_argument("--domains", type=int, default=3, help="for each fault")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--search", type=int, default=150, help="random cases tried on a fault that was missed")
    parser.add_argument("--gate", action="store_true", help="measure `gate` against `standard`, with no narrowing")
    parser.add_argument("--no-twins", action="store_true", help="leave out the sound twins, to save time")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if unknown := set(arguments.faults) - FAULTS.keys():
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")

    trials = list(trials_of(arguments))
    caught = missed = hidden = alarms = runs = 0
    with ProcessPoolExecutor(arguments.jobs, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for trial, outcome in zip(trials, pool.map(Trial.run, trials), strict=True):
            print(f"{len(outcome.caught):3} caught on {outcome.cases:4} cases of {trial}", flush=True)
            for name, case in outcome.missed.items():
                print(f"    MISSED {name}, which shows on {case}", flush=True)
            for verdict in outcome.false_alarms:
                print(f"    FALSE ALARM `{verdict.clause}` on {verdict.case}: {verdict.message}", flush=True)
            caught += len(outcome.caught)
            missed += len(outcome.missed)
            hidden += len(trial.faults) - len(outcome.caught) - len(outcome.missed)
            alarms += len(outcome.false_alarms)
            runs += outcome.cases
    share = caught / max(1, caught + missed)
    print(f"caught {caught} of the {caught + missed} that can show in their domain ({share:.1%}); {hidden} cannot show")
    if not arguments.no_twins:
        print(f"{alarms} false alarms in {runs:,} runs of {len(trials)} sound twins")
    return int(share < (0.97 if arguments.gate else 0.95) or alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
