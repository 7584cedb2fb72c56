"""What several dashboards show in the same way."""

from laggard.diagnosis.causes import LOOKS
from laggard.grafana import promql
from laggard.grafana.links import page_link
from laggard.grafana.panel import OPACITY, Panel, coloured
from laggard.records.colours import GREY
from laggard.records.verdicts import NO_VERDICT
from laggard.store.queries.panels import requests as sql

TO_SLOW = (page_link("Slow requests of this range", "slow"),)
# Grafana has no patterns, so the causes of one family differ in how solid they are.
CAUSES = {cause: coloured(look.colour) | {OPACITY: 100 - 18 * look.pattern} for cause, look in LOOKS.items()}
CAUSES[NO_VERDICT] = coloured(GREY) | {OPACITY: 15}


def causes_over_time(title: str, about: str, only_tail: bool) -> Panel:
    queries = sql.causes_over_time(only_tail), promql.causes_over_time(only_tail)
    return Panel(
        "stack", title, "suffix:s/s", *queries, f"Seconds of their time, each second. {about}", CAUSES, TO_SLOW
    )
