"""The table of alert rules. Each is a function of the time, facts and its own past incidents."""

from collections.abc import Sequence

from laggard.alerts.judgements import Rule
from laggard.alerts.rules import behind, breach, burn, gpu_fault, hang, silence, slow_rank, spans, spread
from laggard.records.objectives import Objective


def rules_for(objectives: Sequence[Objective]) -> list[Rule]:
    return [
        *(breach.rule(each, each.for_ns) if each.for_ns else burn.rule(each) for each in objectives),
        hang.RULE,
        slow_rank.RULE,
        gpu_fault.RULE,
        silence.RULE,
        spans.RULE,
        behind.RULE,
        spread.rule(objectives),
    ]
