"""The fixed corpus, its profiles, and files of saved cases."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from attn_conformance.cases import families
from attn_conformance.cases.case import Case
from attn_conformance.cases.files import read_text
from attn_conformance.cases.revisions import REVISION as REVISION
from attn_conformance.cases.user_input import InputError, one_of

PROFILES = ("smoke", "standard", "deep")  # each holds the one before
GATE = "gate"  # asks the aims of `standard`, through cases that are chosen for each kernel
PROFILE_NAMES = (*PROFILES, GATE)
FAMILIES = (*families.STANDARD, "generated", *families.DEEP)
GENERATED = Path(__file__).with_name("generated.txt")

# Each case with the family that it is reported under: the first that has it.
Selection = dict[Case, str]


@cache
def family(name: str) -> tuple[Case, ...]:
    if name == "generated":
        return tuple(read_cases(GENERATED))
    return tuple(dict.fromkeys(map(Case.parse, (families.STANDARD | families.DEEP)[name]())))


@cache
def _smoke() -> frozenset[Case]:
    return frozenset(map(Case.parse, families.SMOKE))


@cache
def _everything() -> Selection:
    return {case: name for name in reversed(FAMILIES) for case in family(name)}


def select(profile: str = "standard", only: Collection[str] = ()) -> Selection:
    """The cases of a profile. A deep family that is asked for by name is included in any profile."""
    profile = one_of("profile", profile, PROFILE_NAMES)
    only = [one_of("family", name, FAMILIES) for name in only]
    selection: Selection = {}
    for name in FAMILIES:
        is_deep = name in families.DEEP
        chosen = name in only if only else profile == "deep" or not is_deep
        if not chosen:
            continue
        for case in family(name):
            if profile != "smoke" or is_deep or case in _smoke():
                selection.setdefault(case, name)
    return selection


def tiers_holding(selection: Selection) -> list[Selection]:
    """What each profile adds to the one before, up to the smallest that holds the selection."""
    tiers: list[Selection] = []
    held: Selection = {}
    for profile in PROFILES:
        tiers.append({case: name for case, name in select(profile).items() if case not in held})
        held |= tiers[-1]
        if held.keys() >= selection.keys():
            break
    return tiers


@cache
def for_models() -> Selection:
    """The cases that a model's edges are fitted from."""
    return select("smoke") | select("deep", ["reuse"])


def named(text: str) -> Case:
    """A case from its id, or from the name of a report."""
    word = text.strip().lower()
    if "=" in word:
        return Case.parse(text)
    return Case.parse(families.REPORTS[one_of("case", word, families.REPORTS)])


def family_of(case: Case) -> str:
    """For a case that is asked for by its id. A CPU runs that too, so it is never under a family for GPUs."""
    name = _everything().get(case, "custom")
    return "custom" if name in families.FOR_GPUS else name


def shard(selection: Selection, index: int, count: int) -> Selection:
    """Shard `index` of `count`, from 1. Cases that would compile the same variants stay together where they can."""
    groups: dict[object, list[Case]] = defaultdict(list)
    for case in selection:
        options = case.features & {"window", "scale", "softcap", "alibi", "sinks", "mask", "bias", "gqa"}
        groups[case.dtype, case.d, case.dv, options].append(case)
    most = max(1, len(selection) // count // 2)
    runs = [group[start : start + most] for group in groups.values() for start in range(0, len(group), most)]
    shards: list[set[Case]] = [set() for _ in range(count)]
    for run in sorted(runs, key=len, reverse=True):
        min(shards, key=len).update(run)
    return {case: name for case, name in selection.items() if case in shards[index - 1]}


def read_cases(path: Path) -> list[Case]:
    """One id a line; `#` starts a comment."""
    cases = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if text := line.partition("#")[0].strip().strip("\"'"):
            try:
                cases.append(named(text))
            except InputError as error:
                raise InputError(f"{path}:{number}: {error}") from None
    return cases


def cases_text(cases: Iterable[tuple[Case, str]]) -> str:
    """The lines of a case file, each case with a comment."""
    return "".join(f"{case}  # {' '.join(comment.split())}\n" if comment else f"{case}\n" for case, comment in cases)
