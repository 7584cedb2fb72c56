"""How far the requests of each source are stored and joined."""

import json
from typing import Literal, NamedTuple

from laggard.records.rows import PROXY
from laggard.records.times import DAY, HOUR, MINUTE, PROCESS_SILENT, SECOND
from laggard.store import notes
from laggard.store.database import Database

FORGOTTEN_AFTER_NS = DAY  # An agent that is silent for so long is taken to be gone, though it said no goodbye.
SPANS_HEARD_S = 900
SPANS_DELAY_NS = 6 * SECOND  # OpenTelemetry's exporters send every 5 s, and have no heartbeat.
_NOTE = "joined_through"


class Progress(NamedTuple):
    """Every request that this source saw end before `until_ns` is in the store's answers, or is counted as dropped."""

    kind: Literal["agent", "spans", "join", "proxy"]
    until_ns: int
    name: str = ""
    host: str = ""
    silent_s: int = 0  # Since anything of it was stored.
    gone_by_ns: int | None = None  # Another agent had its name by then, so it has nothing to tell of later times.


class Joined(NamedTuple):
    read_until_s: int  # All that was stored before this second has been looked at.
    first_waiting_ns: int | None  # The earliest end among the calls that wait for their other views.


class Agent(NamedTuple):
    """By its latest heartbeat."""

    name: str
    host: str
    t_ns: int
    until_ns: int
    stopping: bool
    running: int
    known_s: int  # This and the next are by the store's clock: since its first heartbeat was stored, and its last.
    silent_s: int


def is_heard(source: Agent | Progress) -> bool:
    return source.silent_s * SECOND < PROCESS_SILENT


def note_joined(database: Database, joined: Joined) -> None:
    notes.put(database, _NOTE, json.dumps(joined))


def of_sources(
    database: Database, now_ns: int, replica: str = "", heard_within_ns: int = FORGOTTEN_AFTER_NS
) -> list[Progress]:
    """Those that may have more to tell, of that replica if one is named."""
    now_s, known = database.now_s(), agents(database, heard_within_ns)
    live = [agent for agent in known if not agent.stopping]
    if replica and live:
        sql = (
            f"SELECT DISTINCT host FROM processes_rows WHERE stored > {now_s - heard_within_ns // SECOND} "
            f"AND (replica = {{replica:String}} OR process = '{PROXY}')"
        )
        hosts = {host for (host,) in database.rows(sql, replica=replica)}
        live = [agent for agent in live if agent.name == replica or agent.host in hosts]
    found = [
        Progress("agent", each.until_ns, each.name, each.host, each.silent_s, _gone_by_ns(each, known, now_ns))
        for each in live
    ]
    if database.rows(f"SELECT 1 FROM spans_rows WHERE stored > {now_s - SPANS_HEARD_S} LIMIT 1"):
        found.append(Progress("spans", now_ns - SPANS_DELAY_NS))
    # Asked last, so that it covers all that the others were found to have sent.
    if (unjoined_ns := _first_unjoined_ns(database)) is not None:
        found.append(Progress("join", unjoined_ns))
    return found


def _gone_by_ns(agent: Agent, known: list[Agent], now_ns: int) -> int | None:
    namesakes = [each for each in known if (each.name, each.host) == (agent.name, agent.host)]
    return min((now_ns - each.known_s * SECOND for each in namesakes if each.known_s < agent.silent_s), default=None)


def agents(database: Database, heard_within_ns: int = FORGOTTEN_AFTER_NS) -> list[Agent]:
    """Without those that another has replaced, as when a pod is made anew under the same name on another host."""
    sql = (
        "SELECT spool, agent, host, max(t_ns), argMax(ifNull(sent_until_ns, t_ns), t_ns), argMax(stopping, t_ns), "
        "argMax(running, t_ns), toInt64(now() - min(stored)), toInt64(now() - max(stored)) FROM agents_rows "
        f"WHERE stored > now() - {heard_within_ns // SECOND} AND NOT imported GROUP BY ALL ORDER BY agent, host, spool"
    )
    found = [(spool, Agent(*row)) for spool, *row in database.rows(sql)]
    oldest_first = sorted(found, key=lambda pair: -pair[1].known_s)
    by_name = {agent.name: (spool, agent) for spool, agent in oldest_first}
    by_spool = {(agent.host, spool): agent for spool, agent in sorted(found, key=lambda pair: pair[1].t_ns)}

    def is_replaced(spool: str, agent: Agent) -> bool:
        if spool and by_spool[agent.host, spool] is not agent:
            return True
        # A spool that is left beside its namesake's on one host may still be sent.
        other_spool, other = by_name[agent.name]
        return other.known_s < agent.silent_s and not (other.host == agent.host and spool and other_spool)

    return [agent for spool, agent in found if not is_replaced(spool, agent)]


def first_open_at_a_proxy_ns(database: Database, now_ns: int) -> int | None:
    """When the oldest call began that a proxy still forwards. The engine may have finished it already."""
    heartbeats = f"SELECT max(t_ns) FROM agents_rows WHERE t_ns > {now_ns - HOUR:d} GROUP BY agent, host, spool"
    sql = f"SELECT minOrNull(proxy_open_ns) FROM agents_rows WHERE t_ns IN ({heartbeats}) AND NOT stopping"
    first_ns: int | None = database.rows(sql)[0][0]
    return first_ns


def held_at_proxies(database: Database, now_ns: int, replica: str = "") -> list[Progress]:
    """An engine's request is not final until a proxy in front of it has forwarded the answer, and that is joined."""
    forwarded_ns = first_open_at_a_proxy_ns(database, now_ns)
    unread = f"stored >= {_joined(database).read_until_s:d} AND revision = 0"
    [(unjoined_ns,)] = database.rows(f"SELECT minOrNull(start_ns) FROM inbox_rows WHERE {unread}")
    if (open_ns := min(filter(None, (forwarded_ns, unjoined_ns)), default=None)) is None:
        return []
    fronted = (
        f"SELECT replica FROM processes_rows WHERE process = '{PROXY}' AND t_ns > {now_ns - PROCESS_SILENT:d} "
        f"UNION ALL SELECT replica FROM requests_rows WHERE end_ns > {open_ns - MINUTE:d} AND has(sources, 'proxy')"
    )
    sql = (
        f"SELECT minOrNull(end_ns) FROM requests WHERE end_ns >= {open_ns:d} AND start_ns >= {open_ns:d} "
        f"AND observer = 'server' AND replica IN ({fronted}) AND {{replica:String}} IN ('', replica)"
    )
    [(first_ns,)] = database.rows(sql, replica=replica)
    return [] if first_ns is None else [Progress("proxy", first_ns)]


def _joined(database: Database) -> Joined:
    note = notes.latest(database, _NOTE)
    return Joined(*json.loads(note[0])) if note else Joined(notes.second(database, notes.JOINED), None)


def _first_unjoined_ns(database: Database) -> int | None:
    joined = _joined(database)
    new = f"stored >= {joined.read_until_s:d} AND stored <= now()"
    [firsts_ns] = database.rows(
        f"SELECT (SELECT minOrNull(end_ns) FROM spans_rows WHERE {new}), "
        f"(SELECT minOrNull(end_ns) FROM inbox_rows WHERE {new} AND revision = 0), "
        f"(SELECT minOrNull(end_ns) FROM requests_rows WHERE {new} AND revision = 0 "
        "AND (SELECT count() FROM inbox_rows) > 0)"
    )
    return min((t_ns for t_ns in (*firsts_ns, joined.first_waiting_ns) if t_ns is not None), default=None)
