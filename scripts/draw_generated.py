"""Draws the corpus's `generated` family. Ids already in the file stay, because they are public.

Usage: python scripts/draw_generated.py COUNT SEED
"""

import sys
from dataclasses import replace

from hypothesis import HealthCheck, Phase, given, seed, settings

from attn_conformance.cases import Case, corpus, strategies

count, first_seed = map(int, sys.argv[1:])
drawn = dict.fromkeys(corpus.read_cases(corpus.GENERATED))
features = strategies.EVERYTHING.features - {"splits"}
# One case from each short run: within a run, Hypothesis draws many near copies.
for attempt in range(first_seed, first_seed + 10 * count):
    if len(drawn) >= count:
        break
    run: list[Case] = []

    @seed(attempt)
    @settings(max_examples=4, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(strategies.cases(replace(strategies.EVERYTHING, features=features), few_variants=True, limit=0))
    def collect(case: Case) -> None:
        run.append(case)  # noqa: B023

    collect()
    if run[-1].scores <= 200_000:
        drawn[run[-1]] = None
corpus.GENERATED.write_text("# Drawn by `make generated`.\n" + corpus.cases_text((case, "") for case in drawn))
