"""Prints which planted faults each profile and two common checks catch, and how well they are diagnosed.

A fault has the right diagnosis when its expected id is given on some failing verdict and none of its verdicts has a
wrong one. An id is wrong unless it is the expected id, `unexplained`, a symptom that is read straight off the
result (`nan`, `zeros`), or listed in the fault's `also` as true of it.
"""

import argparse
import sys

import torch
from planted.baselines import NAMES, Baselines
from planted.faults import FAMILIES, FAULTS
from planted.hunt import Record, hunt, ordered

from attn_conformance.cases import corpus, families

COLUMNS = (*NAMES, *corpus.PROFILES)


def diagnosis(record: Record) -> str:
    if record.wrong:
        return f"WRONG: {record.wrong[0].diagnosis} on {record.wrong[0].case}"
    if record.fault.diagnosis is None:
        return "-"
    return record.fault.diagnosis if record.named else f"MISSED: {record.fault.diagnosis}"


def line(name: str, cells: list[object], rest: str = "") -> None:
    print(f"{name:<34}{''.join(f'{cell:>9}' for cell in cells)}  {rest}".rstrip(), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", help="names of faults; the default is all")
    parser.add_argument("--enough", type=int, default=12, help="failing cases after which a fault is left alone")
    arguments = parser.parse_args()
    if unknown := set(arguments.faults) - FAULTS.keys():
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    records = hunt([FAULTS[name] for name in arguments.faults or FAULTS], ordered(corpus.PROFILES), arguments.enough)

    baselines = Baselines()
    caught = {}
    line("fault", [*COLUMNS], "diagnosis")
    for record in records:
        profiles = corpus.PROFILES[corpus.PROFILES.index(record.profile) :] if record.profile else ()
        by = caught[record.fault.name] = {*baselines.catch(record.fault), *profiles}
        line(record.fault.name, ["caught" if column in by else "." for column in COLUMNS], diagnosis(record))
    deep = {fault.name for family in families.DEEP for fault in FAMILIES.get(family, ())} & caught.keys()
    print()
    for title, names in (("outside the deep families", caught.keys() - deep), ("in the deep families", deep)):
        line(f"of {len(names)} {title}", [sum(column in caught[name] for name in names) for column in COLUMNS])

    with_id = [record for record in records if record.fault.diagnosis]
    named = sum(record.named for record in with_id)
    wrong = sum(len(record.wrong) for record in records)
    print(f"right diagnosis: {named} of the {len(with_id)} faults that have one")
    print(f"wrong diagnosis: {wrong} of {sum(len(record.verdicts) for record in records):,} failing verdicts")
    missed = [name for name, by in caught.items() if ("deep" if name in deep else "standard") not in by]
    return int(bool(missed or wrong or named < 0.9 * len(with_id)))


if __name__ == "__main__":
    sys.exit(main())
