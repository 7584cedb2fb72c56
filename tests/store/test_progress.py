import time

import pytest

from laggard.records.rows import PROXY, AgentStatus, Process, Request
from laggard.records.summary import TimeRange
from laggard.reports.health import behind
from laggard.store.queries.progress import held_at_proxies, of_sources
from tests.support.collecting import join_all, send

SECOND = 10**9


def awaited(database, *agents):
    """Each agent is a name, a host, a spool, and from and until how many seconds ago it was heard."""
    now_ns = time.time_ns()
    database.command("TRUNCATE TABLE agents_rows")
    values = [
        f"({now_ns - at * SECOND}, '{name}', '{host}', '{spool}', now() - {at})"
        for name, host, spool, *heard_s in agents
        for at in heard_s
    ]
    database.command(f"INSERT INTO agents_rows (t_ns, agent, host, spool, stored) VALUES {', '.join(values)}")
    return [(each.name, each.host, each.silent_s > 60) for each in of_sources(database, now_ns)]


@pytest.mark.parametrize(
    "successor",
    [("a", "new host", "s"), ("renamed", "h", "s")],
    ids=["a pod is made anew", "its spool is taken over"],
)
def test_an_agent_that_was_replaced_is_not_waited_for(database, successor):
    assert awaited(database, ("a", "h", "s", 900, 600), (*successor, 500, 0)) == [(*successor[:2], False)]


def test_a_killed_agent_holds_up_no_range_that_began_after_its_namesake_did(database):
    awaited(database, ("a", "h", "s", 900, 600), ("a", "h", "other spool", 500, 0))
    now_ns = time.time_ns()
    sources = of_sources(database, now_ns)
    assert behind(sources, TimeRange(now_ns - 400 * SECOND), now_ns, 60 * SECOND) == []
    [earlier] = behind(sources, TimeRange(now_ns - 550 * SECOND), now_ns, 60 * SECOND)
    assert earlier["replaced"]


def test_an_agent_that_was_upgraded_is_one_agent(database):
    assert awaited(database, ("a", "h", "", 900, 600), ("a", "h", "s", 500, 0)) == [("a", "h", False)]


def test_a_silent_agent_is_waited_for_while_its_spool_may_still_come(database):
    assert ("a", "h", True) in awaited(database, ("a", "h", "s", 900, 600), ("a", "h", "other spool", 500, 0))
    assert ("a", "h", True) in awaited(database, ("a", "h", "s", 900, 600), ("a", "second host", "s", 900, 0))
    assert awaited(database, ("a", "h", "s", 90_000, 87_000)) == []


def test_an_engines_request_is_not_final_until_the_proxy_in_front_has_told_of_it(database):
    now_ns = time.time_ns()
    began_ns = now_ns - 12 * SECOND
    served = [Request(f"cmpl-{name}", began_ns + 1, began_ns + SECOND, replica=name) for name in ("fronted", "direct")]
    proxy = Process(now_ns, PROXY, "fronted")
    send(database, *served, processes=[proxy], agents=[AgentStatus(now_ns - 1, "edge", proxy_open_ns=began_ns)])
    assert [each.until_ns for each in held_at_proxies(database, now_ns)] == [began_ns + SECOND]
    assert held_at_proxies(database, now_ns, "direct") == []

    forwarded = Request("cmpl-fronted", began_ns, now_ns, observer="client", sources=["proxy"])
    send(database, forwarded, agents=[AgentStatus(now_ns, "edge", proxy_open_ns=now_ns)])
    assert held_at_proxies(database, now_ns)
    join_all(database)
    assert held_at_proxies(database, now_ns) == []
