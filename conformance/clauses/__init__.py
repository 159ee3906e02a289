"""The contract: one module for each clause. docs/contract.md says the same in words."""

from collections.abc import Collection, Iterator
from importlib import import_module

from attn_conformance.backends.caller import Caller
from attn_conformance.clauses.rule import Rule, Stage, Step
from attn_conformance.reports.clauses import Clause

RULES: dict[Clause, Rule] = {clause: import_module(f"{__name__}.{clause.name.lower()}").RULE for clause in Clause}
_OWNERS = {step: clause for clause, rule in RULES.items() for step in rule.steps}
# In the order that they run, each with the clause that is to blame if it does not return.
STEPS = {step: _OWNERS[step] for step in sorted(_OWNERS, key=lambda step: step.stage)}
STEP_NAMED = {step.name: step for step in STEPS}
# By the tool of a watcher: the clause that its sightings bear on.
WATCHED = {tool: clause for clause, rule in RULES.items() for tool in rule.watchers}


def steps_for(caller: Caller, clauses: Collection[Clause]) -> Iterator[Step]:
    """The steps that `clauses` need. Later steps depend on what earlier ones gave, so run each as it comes."""
    for step, clause in STEPS.items():
        if step.stage > Stage.RIGHT_AFTER:
            caller.release()  # the problem's own call, whose memory the later ones need
        wanted = clause in clauses or step.stage is Stage.OWN_CALL or step.always
        if wanted and step.merges == caller.merges and step.when(caller):
            yield step
