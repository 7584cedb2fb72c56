"""How hard the engines worked, and what changed about them."""

from typing import Literal, TypedDict


class Load(TypedDict):
    """The rates are of the chosen requests. The rest is of all work on the replicas that served them."""

    requests_per_s: float | None
    prompt_tokens_per_s: float | None
    output_tokens_per_s: float | None
    busy: float | None  # The share of an engine's time in which it had work.
    running: float | None  # This and `kv_usage` are means for one engine while it was busy.
    running_peak: int | None
    slots: int | None  # The limit on `running`, if all engines had the same.
    waiting_peak: int | None
    kv_usage: float | None
    kv_usage_peak: float | None
    sampled: bool  # Only some stretches of the range were read, so the true peaks may be higher.
    sentence: str


class LoadPoint(Load):
    t_ns: int


class Difference(TypedDict):
    """None is a value that the engine did not report."""

    name: str  # `engine`, `version`, `model`, a flag, or `label.NAME`.
    before: str | None
    after: str | None


def difference_text(difference: Difference) -> str:
    before, after = ("(none)" if value is None else value for value in (difference["before"], difference["after"]))
    return f"{difference['name']} {before} → {after}"


# `replaced`: a new replica took the place of one that ended. `changed`: no restart was seen.
ChangeKind = Literal["restarted", "replaced", "added", "changed"]


class Change(TypedDict):
    """A rollout, in which one replica after another changes in the same way, is one change."""

    t_ns: int
    until_ns: int  # When its last replica changed.
    kind: ChangeKind
    replicas: list[str]
    model: str | None
    differences: list[Difference]
    what: str  # Such as `Replica a restarted`.
    sentence: str  # That, and the first differences.


class Changes(TypedDict):
    changes: list[Change]  # The latest comes last.


class LastChange(TypedDict):
    """Each side is a range and filters, as a query gives them. The rollout itself is in neither."""

    change: Change | None
    before: dict[str, str]
    after: dict[str, str]
