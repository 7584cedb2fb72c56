"""An incident as it is told to people, which ones fire, and whether their receivers take them."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Literal, TypedDict

from laggard.records import Json
from laggard.records.objectives import Severity

NO_EVALUATOR = "No collector has evaluated for a minute, so alerts and joins wait. Start one with `--evaluate`."

Ending = Literal["recovered", "no_data", "removed", "replaced"]
ENDINGS: dict[Ending, str] = {
    "recovered": "Recovered",
    "no_data": "Not known to have recovered",
    "removed": "Its objective was removed",
    "replaced": "Replaced by another alert",
}


@dataclass(frozen=True)
class Alert:
    """It is sent twice: as it fires, and again with `ends_ns` as it resolves."""

    name: str  # Such as `ObjectiveBreached`.
    starts_ns: int
    summary: str  # What broke, in one sentence.
    severity: Severity = "page"
    labels: dict[str, str] = field(default_factory=dict)  # With the name, what makes it this incident and no other.
    ends_ns: int | None = None
    description: str = ""  # Why, in words.
    cause: str = ""
    culprit: str = ""
    advice: str = ""
    range_url: str = ""
    request_url: str = ""
    seen_from_ns: int | None = None  # This and the next are the time of the evidence on which it fired.
    seen_until_ns: int | None = None
    change: str = ""  # What changed about the engines shortly before.
    ending: Ending | Literal[""] = ""  # Empty while it fires, and in what an earlier release stored.

    def __post_init__(self) -> None:
        # It may come from a damaged file, and a time that cannot be written would stop every delivery.
        if max(abs(self.starts_ns), abs(self.ends_ns or 0)) >= 2**63:
            raise ValueError("an alert's time is beyond 64 bits")

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.name, sorted(self.labels.items())]).encode()).hexdigest()[:16]


def subject_of(name: str, labels: Mapping[str, str]) -> str:
    """What tells an incident from any other, in words."""
    named = ", ".join(value if key == "objective" else f"{key} {value}" for key, value in labels.items())
    return f"{name} ({named})" if named else name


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
