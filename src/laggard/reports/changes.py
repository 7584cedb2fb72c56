"""What changed about the engines: restarts, and their versions, flags and labels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from laggard.records.answers.engines import Change, ChangeKind, Difference, LastChange, difference_text
from laggard.records.engines import flags_of_any_engine
from laggard.records.groups import grouped
from laggard.records.lives import Life, Setup
from laggard.records.rows import PROXY, Process
from laggard.records.selection import LABEL_PREFIX, Selection, stored_as
from laggard.records.summary import TimeRange
from laggard.records.times import DAY, MINUTE, PROCESS_SILENT, SECOND

SAME_START_NS = 5 * SECOND  # An agent's clock is corrected now and then, and the start of a process with it.
TOGETHER_NS = 2 * MINUTE  # Replicas that start within this of each other are one deployment.
ROLLOUT_PAUSE_NS = 15 * MINUTE  # Between two replicas of one rollout, or one's end and its successor's start.
SAME_CACHE = 0.05  # An engine sizes its cache by the free memory, which differs a little at each start.
MAX_CHANGES = 200
MAX_COMPARED = 100  # Earlier replicas, for a new one.
MAX_TOLD = 3  # Differences in a sentence.
# These say only where a replica runs, so any two differ in them.
_PLACES = {LABEL_PREFIX + name for name in ("pod", "node", "host", "hostname", "instance", "zone")}
_VERBS: dict[ChangeKind, str] = {
    "restarted": "restarted",
    "replaced": "started in place of another",
    "added": "started",
    "changed": "changed",
}


@dataclass
class _Engine:
    """One replica from a start to the next: for each of its processes, what that said over time."""

    processes: list[list[Life]]

    @property
    def replica(self) -> str:
        return self.processes[0][0].process.replica

    @property
    def first_ns(self) -> int:
        return self.processes[0][0].process.t_ns

    @property
    def last_ns(self) -> int:
        return max(map(_last_ns, self.processes))

    def setup(self, at_start: bool = False) -> Setup:
        """A process tells some settings only once it has loaded its model, so those count from its start."""
        lives = sorted((life for own in self.processes for life in own), key=lambda life: life.process.t_ns)
        return {name: value for life in lives[:: -1 if at_start else 1] for name, value in life.setup.items()}


class _Event(NamedTuple):
    t_ns: int
    kind: ChangeKind
    engine: _Engine
    differences: list[Difference]


def changes_in(lives: Sequence[Life], time: TimeRange, selection: Selection) -> list[Change]:
    """`lives` should begin before the range, to show what was there."""
    # By name, so that engines which start at the same instant are taken in one order, whatever that of their rows.
    by_replica = [_engines(own) for _, own in sorted(grouped(lives, lambda life: life.process.replica).items())]
    every = sorted((engine for own in by_replica for engine in own), key=lambda engine: engine.first_ns)
    events = [event for engine in every for event in _while_running(engine)]
    for own in by_replica:
        events += [
            _Event(new.first_ns, "restarted", new, differences(old.setup(), new.setup(at_start=True)))
            for old, new in pairwise(own)
        ]
    gone = [own[-1] for own in by_replica]
    firsts = sorted((own[0] for own in by_replica if time.holds(own[0].first_ns)), key=lambda each: each.first_ns)
    events += filter(None, (_arrival(engine, every, gone) for engine in firsts))
    chosen = [each for each in events if time.holds(each.t_ns) and _is_chosen(each.engine, selection)]
    chosen.sort(key=lambda each: (each.t_ns, each.engine.replica))
    return list(map(_described, _rollouts(chosen)[-MAX_CHANGES:]))


def setup_of(lives: Sequence[Life], selection: Selection) -> Setup:
    """Of the chosen engines together. Where they differ, each value is listed."""
    by_replica = grouped(lives, lambda life: life.process.replica).values()
    values: dict[str, dict[str, None]] = {}
    for engine in (engine for own in by_replica for engine in _engines(own) if _is_chosen(engine, selection)):
        for name, value in (*engine.setup(at_start=True).items(), *engine.setup().items()):
            values.setdefault(name, {})[value] = None
    return {name: _listed(sorted(own), "or") for name, own in values.items()}


def differences(before: Setup, after: Setup) -> list[Difference]:
    """The engine, its version and its model come first, and labels last."""
    names = sorted(before | after, key=lambda name: (name.startswith(LABEL_PREFIX), name.startswith("-"), name))
    return [
        {"name": name, "before": before.get(name), "after": after.get(name)}
        for name in names
        if not _is_same(name, before.get(name), after.get(name))
    ]


def around_last(changes: Sequence[Change], selection: Selection) -> LastChange:
    """`before` reaches back a day, or to the previous change. One replica's change is compared on that replica."""
    # A replica that is only added changes nothing that a comparison could be about.
    changes = [each for each in changes if each["kind"] != "added" or each["differences"]]
    if not changes:
        return {"change": None, "before": {}, "after": {}}
    *earlier, last = changes
    pairs = selection.pairs()
    if len(last["replicas"]) == 1 and last["kind"] in ("restarted", "changed"):
        pairs["replica"] = last["replicas"][0]
        earlier = [each for each in earlier if pairs["replica"] in each["replicas"]]
    ends_ns = [each["until_ns"] for each in earlier if each["until_ns"] < last["t_ns"]]
    before = {"start_ns": str(max(0, last["t_ns"] - DAY, *ends_ns)), "end_ns": str(last["t_ns"])}
    return {"change": last, "before": pairs | before, "after": pairs | {"start_ns": str(last["until_ns"])}}


def _is_same(name: str, before: str | None, after: str | None) -> bool:
    if before and after and name in flags_of_any_engine("kv_blocks") and (before + after).isdecimal():
        return abs(float(after) - float(before)) <= SAME_CACHE * float(before)
    return before == after


def _last_ns(process: list[Life]) -> int:
    return max(life.last_ns for life in process)


def _engines(lives: list[Life]) -> list[_Engine]:
    """Of one replica, the earliest first. A proxy stands for an engine only where that is not recorded."""
    lives = [life for life in lives if life.process.process != PROXY] or lives
    processes: list[list[Life]] = []
    latest: dict[object, list[Life]] = {}
    for life in sorted(lives, key=lambda life: (life.process.t_ns, life.process.process, life.process.pid or 0)):
        row = life.process
        # In a container each start has the same pid.
        own = latest.get(key := (row.host, row.process, row.pid))
        if own is None or _began_since(row, own[-1]):
            processes.append(own := [])
            latest[key] = own
        own.append(life)
    engines: list[_Engine] = []
    for process in processes:
        if not engines or any(_takes_over(process, old) for old in engines[-1].processes):
            engines.append(_Engine([]))
        engines[-1].processes.append(process)
    return engines


def _began_since(row: Process, earlier: Life) -> bool:
    """A start that only moved with the clock still lies before the time at which the process was last seen."""
    return (row.started_ns or 0) > max(
        earlier.last_ns - SAME_START_NS, (earlier.process.started_ns or 0) + SAME_START_NS
    )


def _takes_over(new: list[Life], old: list[Life]) -> bool:
    """The schedulers of data-parallel engines share a name too, but live side by side."""
    row = new[0].process
    if row.process != old[0].process.process or (row.started_ns or row.t_ns) < old[0].process.t_ns - SAME_START_NS:
        return False
    return _last_ns(old) < max(row.t_ns, _last_ns(new) - PROCESS_SILENT)


def _while_running(engine: _Engine) -> Iterator[_Event]:
    """Changes without a restart of the engine, such as new labels from an agent that was restarted."""
    for own in engine.processes:
        for old, new in pairwise(own):
            found = differences(old.setup, new.setup)
            if found := [each for each in found if each["before"] is not None]:
                yield _Event(new.process.t_ns, "changed", engine, found)


def _arrival(new: _Engine, every: list[_Engine], last_of_each: list[_Engine]) -> _Event | None:
    """A new pod has a new name. It is compared with the one it replaced, or else with the most alike.

    The replaced one is removed from `last_of_each`, so that it is replaced only once.
    """
    setup = new.setup(at_start=True)

    def against(old: _Engine) -> list[Difference]:
        return [each for each in differences(old.setup(), setup) if each["name"] not in _PLACES]

    def most_alike(engines: list[_Engine]) -> _Engine | None:
        return min(engines[-MAX_COMPARED:], key=lambda old: len(against(old)), default=None)

    def is_earlier(old: _Engine) -> bool:
        came_before = old.first_ns < new.first_ns - TOGETHER_NS or old.last_ns < new.first_ns
        return came_before and old.setup().get("model") == setup.get("model")

    ended_by_ns = min(new.last_ns - PROCESS_SILENT, new.first_ns + ROLLOUT_PAUSE_NS)
    ended = [
        old
        for old in last_of_each
        if new.first_ns - ROLLOUT_PAUSE_NS < old.last_ns < max(ended_by_ns, new.first_ns - PROCESS_SILENT)
    ]
    if old := most_alike(list(filter(is_earlier, ended))):
        last_of_each.remove(old)
        return _Event(new.first_ns, "replaced", new, against(old))
    if old := most_alike([old for old in every if old.first_ns < new.first_ns - TOGETHER_NS and is_earlier(old)]):
        return _Event(new.first_ns, "added", new, against(old))
    return None


def _is_chosen(engine: _Engine, selection: Selection) -> bool:
    """An engine that does not say which model it serves may serve the chosen one."""
    setup = engine.setup()
    wanted = {"model": selection.model if "model" in setup else ""}
    wanted |= {LABEL_PREFIX + name: value for name, value in selection.labels}
    return (not selection.replica or engine.replica in stored_as("replica", selection.replica)) and all(
        setup.get(name) in stored_as("labels", value) for name, value in wanted.items() if value
    )


def _rollouts(events: Iterable[_Event]) -> list[list[_Event]]:
    rollouts: list[list[_Event]] = []
    latest: dict[object, list[_Event]] = {}
    for event in events:
        own = latest.get(key := (event.kind, event.engine.setup().get("model"), str(event.differences)), [])
        earlier = [each for each in own if each.engine.replica == event.engine.replica]
        if earlier and event.kind == "changed" and event.t_ns - earlier[-1].t_ns < PROCESS_SILENT:
            continue  # Each of its processes tells of it.
        if not own or earlier or event.t_ns - own[-1].t_ns > ROLLOUT_PAUSE_NS:
            rollouts.append(own := [])
            latest[key] = own
        own.append(event)
    return rollouts


def _described(rollout: list[_Event]) -> Change:
    first, replicas = rollout[0], [each.engine.replica for each in rollout]
    who, verb = f"Replica {replicas[0]}" if replicas[0] else "The engine", _VERBS[first.kind]
    if len(replicas) > 1:
        who, verb = f"{len(replicas):,} replicas", verb.replace("another", "others")
    told = _listed(list(map(difference_text, first.differences)), "and")
    unlike = ", unlike the others" if first.kind == "added" else ""
    return {
        "t_ns": first.t_ns,
        "until_ns": rollout[-1].t_ns,
        "kind": first.kind,
        "replicas": replicas,
        "model": first.engine.setup().get("model"),
        "differences": first.differences,
        "what": f"{who} {verb}",
        "sentence": f"{who} {verb}{unlike}: {told}" if told else f"{who} {verb}",
    }


def _listed(texts: list[str], conjunction: str) -> str:
    if len(texts) > MAX_TOLD + 1:
        texts = [*texts[:MAX_TOLD], f"{len(texts) - MAX_TOLD:,} more"]
    return f"{', '.join(texts[:-1])} {conjunction} {texts[-1]}" if len(texts) > 1 else "".join(texts)
