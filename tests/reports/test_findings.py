"""What the page leads with: distinct faults, their order and triggers, and changes by cause."""

from attn_conformance.reports.across_backends import distinct
from attn_conformance.reports.changes import upgrade_of, upgrades_among
from attn_conformance.reports.findings import findings_of
from attn_conformance.reports.records import Kind, Known
from attn_conformance.reports.rows import rows_of

from .samples import NO_KEYS, PLAIN, WINDOW, backend, run, verdict


def cases(count, more=""):
    return [f"q={q},kv=50,h=1,d=16,dtype=fp32{more}" for q in range(2, count + 2)]


def test_a_known_fault_joins_backends_and_an_unknown_one_only_versions():
    def failing(name, version):
        known = verdict(WINDOW, "mask", "fail", backend=name, known=Known(Kind.BUG, "Dropped."))
        unknown = verdict(PLAIN, "output", "fail", "nan", backend=name)
        return run(known, unknown, backends=(backend(name, version=version),))

    runs = [failing("a-one", "1"), failing("a-one", "2"), failing("a-two", "1")]
    found = findings_of(rows_of(runs))
    seen = [[f"{row.info.name} {row.info.version}" for row, _ in finding.sightings] for finding in found]
    assert seen == [["a-one 1", "a-one 2"], ["a-two 1"], ["a-one 1", "a-one 2", "a-two 1"]]
    assert {finding.id for finding in findings_of(rows_of(runs[:1]))} == {found[0].id, found[2].id}


def test_the_page_and_the_terminal_see_the_same_faults():
    names = ("a-one", "a-two", "b-one")
    checks = [(WINDOW, "window-ignored"), (f"{PLAIN},window=:20", "unexplained")]
    verdicts = [verdict(case, "mask", "fail", look, backend=name) for name in names for case, look in checks]
    backends = tuple(backend(name, entry_point=name) for name in names)
    cards = [
        [cause for _, cause in each.sightings] for each in findings_of(rows_of([run(*verdicts, backends=backends)]))
    ]
    assert cards == [[each.cause, *each.elsewhere] for each in distinct(verdicts, backends)]
    assert [[len(cause.perhaps) for cause in card] for card in cards] == [[1, 1], [1]]


def test_silent_wrong_answers_on_everyday_inputs_come_first():
    def known(case, clause, outcome, kind, reason):
        return verdict(case, clause, outcome, known=Known(Kind(kind), reason))

    faults = run(
        verdict(PLAIN, "mask", "error", message="adapter"),
        known(PLAIN, "lse-grad", "fail", "convention", "habit"),
        known(f"{PLAIN},scale=-1", "output", "fail", "bug", "odd"),
        known(NO_KEYS, "empty-output", "fail", "undocumented", "no keys"),
        known(WINDOW, "completes", "crash", "bug", "crash"),
        known(PLAIN, "output", "fail", "undocumented", "silent"),
    )
    order = [(finding.tier, finding.title) for finding in findings_of(rows_of([faults]))]
    assert order == [(0, "silent"), (1, "crash"), (2, "odd"), (2, "no keys"), (3, "habit"), (4, "adapter")]


def test_a_trigger_names_what_sets_the_failures_apart_and_nothing_by_chance():
    def trigger(failed, passed):
        verdicts = [verdict(c, "output", "fail", "nan") for c in failed] + [verdict(c, "output") for c in passed]
        return findings_of(rows_of([run(*verdicts)]))[0].trigger

    both = cases(6, ",window=3:,softcap=5")
    others = cases(20, ",window=3:") + cases(20, ",softcap=5")
    assert trigger(both[:5], others + both[5:]) == "Seen only with a window and a softcap: on 5 of 6 such cases."
    assert trigger(both[:1], others) == "Seen on 1 of 41 cases judged. No option or shape sets those apart."
    assert trigger(cases(1), []) == "Seen on all that was judged: 1 case."


def test_a_trigger_names_what_the_description_speaks_of_only_if_every_failure_has_it():
    failed, *others = cases(10, ",window=3:") + cases(10, ",softcap=5")
    known = Known(Kind.BUG, "The window is dropped, with or without a softcap.")
    verdicts = [verdict(failed, "output", "fail", known=known), *(verdict(case, "output") for case in others)]
    assert findings_of(rows_of([run(*verdicts)]))[0].trigger == "Seen only with a window: on 1 of 10 such cases."


def test_only_a_check_that_did_not_fail_before_is_a_regression():
    held, declined, altered, mended, unmended, dropped = cases(6)
    stale = {"known": Known(Kind.BUG, "Stale.")}
    old = run(
        verdict(held, "output"),
        verdict(held, "mask"),
        verdict(declined, "output", "unsupported"),
        verdict(altered, "output", "fail", "zeros"),
        *(verdict(case, "lse", "fail", **stale) for case in (mended, unmended, dropped)),
    )
    new = run(
        *(verdict(case, "output", "fail", "window-ignored") for case in (held, declined, altered)),
        verdict(held, "mask", "fail", "window-ignored"),
        verdict(mended, "lse"),
        verdict(unmended, "lse", "fail", **stale),
        verdict(dropped, "lse", "refused", message="no"),
        backends=(backend(version="2"),),
    )
    upgrade = upgrade_of(*rows_of([old, new]))
    assert [(shift.sort.heading, shift.verdicts[0].case, shift.cases, shift.note) for shift in upgrade.shifts] == [
        ("Regression", held, 1, ""),
        ("Declined before, fails now", declined, 1, ""),
        ("Failed before, in another way", altered, 1, ""),
        ("No longer judged", dropped, 1, "Declined: no"),
        ("Mended on some checks", mended, 1, "Still failing: 1 case. No longer judged: 1 case."),
    ]
    assert upgrade.summary.startswith("1 regression, 0 fixes, ")


def test_a_case_that_another_profile_leaves_out_is_no_loss_of_the_release():
    old = run(verdict(PLAIN, "output", "fail"), verdict(WINDOW, "output"), profile="standard")
    for profile, summary in (("gate", "1 fix"), ("standard", "1 fix, 1 loss of coverage")):
        new = run(verdict(PLAIN, "output"), backends=(backend(version="2"),), profile=profile)
        upgrade = upgrade_of(*rows_of([old, new]))
        assert upgrade.summary == f"0 regressions, {summary}"
        assert any("standard to gate" in note for note in upgrade.notes) == (profile == "gate")


def test_a_kernels_runs_go_by_time_whatever_their_digests_look_like():
    def at(hour, digest, outcome):
        mine = backend("mine", library=f"{digest[0]}.py", version=digest)
        return run(verdict(PLAIN, "output", outcome, backend="mine"), backends=(mine,), started=f"2026-01-02T0{hour}")

    for digests in (("90000000", "10000000"), ("1234a567", "abcdef01"), ("5e5e5e5e", "5e5e5e5e")):
        runs = [at(1, digests[0], "pass"), at(2, digests[1], "fail")]
        for given in (runs, runs[::-1]):
            (upgrade,) = upgrades_among(rows_of(given))
            assert upgrade.summary == "1 regression, 0 fixes"
    assert upgrades_among(rows_of([at(1, "5e5e5e5e", "pass"), at(2, "5e5e5e5e", "pass")])) == []


def test_a_new_release_of_what_lies_underneath_is_a_change():
    runs = [run(backends=(backend(underneath_release=f"cuDNN {release}"),)) for release in ("9.26.0", "9.3.0")]
    (upgrade,) = upgrades_among(rows_of(runs))
    assert upgrade.span == "1.9 on cuDNN 9.3.0 → 1.9 on cuDNN 9.26.0"


def test_a_fault_whose_cases_another_profile_leaves_out_is_named_as_not_compared():
    known = Known(Kind.BUG, "Keys go missing.", title="It drops keys", fixed="2")
    old = run(verdict(WINDOW, "output", "fail", known=known), verdict(PLAIN, "lse", "fail", "lse-base-2"))
    new = run(verdict(PLAIN, "lse"), backends=(backend(version="2"),), profile="gate")
    assert upgrade_of(*rows_of([old, new])).notes[1:] == [
        "Not compared, since the later run has none of its cases: It drops keys. It is on record as fixed in alpha 2."
    ]
