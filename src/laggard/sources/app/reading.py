"""Reads an application's spans: its calls to models, and the flow around them."""

from laggard.records.rows import Records
from laggard.runtime.config.flow_rules import PHASE_ATTRIBUTE, FlowRules
from laggard.sources.app import conventions as says
from laggard.sources.app.calls import find_calls, request_of
from laggard.sources.app.flow import find_flows
from laggard.sources.app.tree import Tree
from laggard.sources.spans import Span

ATTRIBUTES: frozenset[str] = says.ATTRIBUTES | {PHASE_ATTRIBUTE}


def read_app(spans: list[Span], served: Records, rules: FlowRules, closed: bool) -> Records:
    """`spans` are one trace's, less the engines' own, whose requests are in `served`.

    Until the trace is `closed` it gives no flow, and no failed call, since a retry may follow.
    """
    tree = Tree(spans)
    calls = [(call, request_of(call, tree)) for call in find_calls(tree, served.requests)]
    routes = {span.span_id: says.route_of(root) for root in tree.roots for span in tree.below(root)[1:]}
    for call, row in calls:
        last = call[-1].span
        row.route = routes.get(last.span_id) or says.text("route", last)
    return Records(
        requests=[row for _, row in calls if closed or row.outcome == "completed"],
        flows=find_flows(tree, calls, served.requests, rules) if closed and tree.roots else [],
    )
