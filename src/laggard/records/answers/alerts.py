"""Which alerts fire, and whether their receivers take them."""

from dataclasses import fields
from typing import TypedDict

from laggard.records import Json
from laggard.records.alerts import Alert


class Delivery(TypedDict):
    receiver: str
    waiting: int
    last_error: str | None


class AlertLists(TypedDict):
    """The latest alerts come first."""

    objectives: list[str]
    firing: list[Alert]
    recent: list[Alert]


class Alerts(AlertLists):
    deliveries: list[Delivery]
    evaluator: str | None  # The collector that runs the rules. None if none has for a minute.


def alerts_from_json(answer: Json) -> Alerts:
    """A field of an alert that only a newer collector knows is left out."""
    known = {field.name for field in fields(Alert)}
    firing, recent = (
        [Alert(**{name: each[name] for name in known & each.keys()}) for each in answer[key]]
        for key in ("firing", "recent")
    )
    return {
        "objectives": answer["objectives"],
        "firing": firing,
        "recent": recent,
        "deliveries": answer["deliveries"],
        "evaluator": answer["evaluator"],
    }
