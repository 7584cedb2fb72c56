"""The table of alert rules. Each is a function of the time, the store and its own past incidents."""

from collections.abc import Sequence

from laggard.alerts.judgements import Rule
from laggard.alerts.rules import gpu_fault, hang, silence, slow_rank, spread
from laggard.alerts.rules.objectives import breach_rule, burn_rule
from laggard.records.objectives import Objective


def rules_for(objectives: Sequence[Objective]) -> list[Rule]:
    return [
        *(breach_rule(each, each.for_ns) if each.for_ns else burn_rule(each) for each in objectives),
        hang.RULE,
        slow_rank.RULE,
        gpu_fault.RULE,
        silence.RULE,
        silence.SPANS_RULE,
        silence.BEHIND_RULE,
        spread.rule(objectives),
    ]
