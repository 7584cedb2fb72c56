"""Which replicas got rows of evidence, and for what times."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from laggard.records.evidence import AFTER_NS, LATER_NS, SLOT_NS, UNLISTED_NS, slot_of
from laggard.records.groups import grouped
from laggard.records.hosts import MAX_SKEW_NS
from laggard.records.rows import PROXY
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR
from laggard.store.database import VISIBLE_WITHIN_S, Database
from laggard.store.notes import Change, stored_in
from laggard.store.queries import hosts
from laggard.store.read import Rows
from laggard.store.schema.tables import SCHEMA

OF_REQUESTS = ("requests", "legs", "leg_verdicts", "running", "steps", "ranks", "pauses", "waits")
EVIDENCE = (*OF_REQUESTS, "host", "gauges", "gpus", "processes")  # The last four come from an idle engine too.
_SHARED = ("requests", "legs", "gauges")


class Arrival(NamedTuple):
    """Rows of one table that came for one replica, within one hour of its time."""

    table: str
    replica: str  # For readings of GPUs, their host.
    first_ns: int
    last_ns: int
    seen_from_ns: int  # From when on they are evidence. A request is so before it ends.
    stored_s: int  # The earliest.
    version: int  # How many they are, or for verdicts on legs their last revision. It changes when more come.


class Changed(NamedTuple):
    """All the rows that came for one replica, within one hour of its time."""

    replica: str
    time: TimeRange  # Of the slots that the rows lie in.
    stored_s: int  # The earliest.
    shared_rows: int = 0  # At most so many of them are evidence for other replicas too.


class Arrivals:
    """Tells whose rows have come.

    A second in which rows are still being stored is listed again with all its rows. Those that were told before must
    not count again, or their slots would be judged twice.
    """

    def __init__(self, database: Database) -> None:
        self._database, self._handled, self._told = database, set[Arrival](), set[Arrival]()
        self._heard_s = 0  # When running requests were last stored.
        latest = (
            f"SELECT '{name}', max({SCHEMA[name].time}) FROM {SCHEMA[name].storage} HAVING count() > 0"
            for name in EVIDENCE
        )
        self._latest_ns: dict[str, int] = dict(database.rows(" UNION ALL ".join(latest)))

    def has_rows(self, table: str, from_ns: int = 0) -> bool:
        """As far as it has told. A query for none costs as much as one for thousands."""
        return self._latest_ns.get(table, -1) >= from_ns

    def new(self, changes: Sequence[Change]) -> list[Arrival]:
        if not changes:
            return []
        recent_s = self._database.now_s() - 2 * VISIBLE_WITHIN_S
        tables = [(table, condition) for table in EVIDENCE if (condition := stored_in(changes, table))]
        first_s, last_s = changes[0].stored_s, changes[-1].stored_s
        # After a silence, the heartbeats that listed a request are the last before it.
        heard = f"stored BETWEEN {min(first_s, self._heard_s or first_s) - 10:d} AND {last_s:d}"
        sql = " UNION ALL ".join(_arrivals(*each, first_s, heard, recent_s) for each in tables)
        self._handled = {each for each in self._handled if each.stored_s >= recent_s}
        self._told = set(map(Arrival._make, self._database.rows(sql)))
        for each in self._told:
            self._latest_ns[each.table] = max(each.last_ns, self._latest_ns.get(each.table, 0))
        return sorted(self._told - self._handled)

    def tell_again(self) -> None:
        self._handled = set()

    def handled(self) -> None:
        self._handled |= self._told
        self._heard_s = max([self._heard_s, *(each.stored_s for each in self._told if each.table == "running")])
        self._told = set()


def _arrivals(table: str, condition: str, first_s: int, heard: str, recent_s: int) -> str:
    """Recent ones are told by their second and their slot."""
    time = seen_from = SCHEMA[table].time
    source, replica, version = f"{SCHEMA[table].storage} WHERE {condition}", "replica", "count()"
    if table in ("requests", "legs"):
        # It was in the engine with those that ended earlier. If no heartbeat listed it, they have not seen it yet.
        listed = f"SELECT id FROM running_rows WHERE {heard}"
        unseen_ns = f"least(greatest(end_ns - start_ns - {UNLISTED_NS}, 0), {LATER_NS})"
        seen_from = f"if(id IN ({listed}), end_ns, end_ns - {unseen_ns})"
    elif table == "leg_verdicts":  # It is a part of its call's verdict, which is another replica's.
        calls = f"end_ns >= (SELECT minOrNull(end_ns) FROM {source}) - {MAX_SKEW_NS}"
        calls += f" AND prefill_row_ns IN (SELECT end_ns FROM {source})"
        version = f"toUInt64(ifNull((SELECT max(revision) FROM {source}), 0))"
        source = f"(SELECT replica, end_ns, toDateTime({first_s:d}) AS stored FROM requests_rows WHERE {calls})"
    elif table == "gpus":
        replica = "host"
    part = f"if(stored >= {recent_s:d}, (toInt64(stored), intDiv({time} - {AFTER_NS}, {SLOT_NS})), (0, 0))"
    return (
        f"SELECT '{table}', toString({replica}) AS name, min({time}), max({time}), min({seen_from}), "
        f"toInt64(min(stored)), {version} FROM {source} GROUP BY name, intDiv({time}, {HOUR}), {part}"
    )


def changed(database: Database, arrivals: Sequence[Arrival]) -> list[Changed]:
    if not arrivals:
        return []
    first_s = min(each.stored_s for each in arrivals)
    described = Rows("processes_rows", f"stored >= {first_s - 3600:d}")
    places = described.query(database, f"replica, host, maxIf(toInt64(stored), process != '{PROXY}')", "GROUP BY 1, 2")
    on_host = grouped(places, lambda place: place[1])
    hosts_of = Counter(replica for replica, _, stored_s in places if stored_s >= first_s - 60)
    owned = []
    for each in arrivals:  # A GPU's readings are evidence for every replica on its host.
        sharing_it = on_host.get(each.replica, []) if each.table == "gpus" else []
        owned += [each._replace(replica=replica) for replica, _, _ in sharing_it] or [each]
    found = []
    for (replica, _), own in grouped(owned, lambda each: (each.replica, each.first_ns // HOUR)).items():
        first_ns, last_ns = min(each.seen_from_ns for each in own), max(each.last_ns for each in own)
        # A rank on another host, whose clock is ahead, tells of earlier slots than its times say.
        around = TimeRange(first_ns, last_ns).widened(MAX_SKEW_NS, MAX_SKEW_NS)
        skews = hosts.skews(database, [replica], around) if hosts_of[replica] > 1 else []
        ahead_ns = max([0, *(each.most_ns for each in skews)])
        time = TimeRange(slot_of(max(0, first_ns - ahead_ns - AFTER_NS)), last_ns)
        found.append(
            Changed(replica, time, min(it.stored_s for it in own), sum(it.version for it in own if it.table in _SHARED))
        )
    return found
