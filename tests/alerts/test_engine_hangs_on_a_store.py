"""The SQL for data-parallel engines and for pauses, on embedded ClickHouse."""

import pytest

from laggard.records.rows import Process, RankStep, Request, Step
from laggard.records.summary import TimeRange
from laggard.store.queries.alerts import quiet_replicas
from laggard.store.write import revise
from tests.alerts.test_alerts_on_a_store import Store
from tests.support.rows import decoding, request


@pytest.fixture
def store(database):
    store = Store(database)
    yield store
    store.asker.close()


def steps(store, replica, group, from_s, until_s, waiting=0, then_idle=False):
    """An engine of two ranks steps each second, from and until so many seconds ago."""
    own, rows = {"replica": replica, "scheduler": f"s{group}"}, []
    for at in range(from_s, until_s - 1, -1):
        times = store.ago(at + 0.02), store.ago(at)
        rows.append(Step(999 - at, *times, running=1, waiting=waiting, **decoding(f"e{group}"), **own))
    ranks = [RankStep(row.step, 2 * group + n, row.start_ns, row.end_ns, **own) for row in rows for n in (0, 1)]
    if then_idle:
        rows.append(Step(1000, store.ago(until_s - 0.1), store.ago(until_s - 0.2), running=0, waiting=0, **own))
    return {"steps": rows, "ranks": ranks}


def running(store, replica, sequence, begun=True):
    marks = {"submitted_ns": store.ago(40), "first_scheduled_ns": store.ago(40) if begun else None}
    own = {"replica": replica, "engine_ids": [sequence], **marks}
    return [Request(sequence, store.ago(40), store.ago(at), "running", **own) for at in range(40)]


def described(store, replica, pid, ages=(30, 20, 10, 0), started=500, **fields):
    return [Process(store.ago(at), "engine", replica, "h", pid, store.ago(started), **fields) for at in ages]


def write(store, *parts):
    tables = {}
    for part in parts:
        for name, rows in part.items():
            tables.setdefault(name, []).extend(rows)
    store.write(**tables)


def test_one_hung_engine_is_told_from_an_idle_or_a_replaced_one(store, tmp_path):
    def replica(name, sequence, quiet_from=30, idle=False, queue=0, others_until=0, started=500):
        open_now = running(store, name, sequence, begun=sequence != "new")
        processes = [row for pid in (1, 2) for row in described(store, name, pid, started=started)]
        yield {"running": open_now, "processes": processes}
        yield steps(store, name, 0, 40, others_until, queue)
        yield steps(store, name, 1, quiet_from + 5, quiet_from, then_idle=idle)

    write(
        store,
        *replica("mid-batch", "e1"),
        *replica("handed", "new", quiet_from=300, idle=True),
        *replica("lockstep", "e1", others_until=30),
        *replica("idle", "e0", idle=True),
        *replica("done with it", "e1", idle=True),
        *replica("queued on the other", "new", idle=True, queue=1),
        *replica("restarted", "e1", started=25),
        *replica("unseen engine", "new", idle=True),
        {"requests": [request("far", store.ago(20), replica="unseen engine", first_scheduled_ns=None)[0]]},
    )
    alerts = store.alerts(tmp_path, "EngineHung")
    engines = {name: alert.labels.get("engine") for name, alert in alerts.items()}
    assert engines == {"mid-batch": "ranks 2-3", "handed": "ranks 2-3", "lockstep": None}
    assert "id=e1" in alerts["mid-batch"].request_url


def test_an_idle_engine_beside_a_long_generation_gets_no_closer_look(store, database):
    for name, sequence in (("generates", "e0"), ("left out", "e1")):
        write(store, {"running": running(store, name, sequence)}, steps(store, name, 0, 40, 0))
        write(store, steps(store, name, 1, 35, 30))
    quiet = quiet_replicas(database, TimeRange(store.ago(45), store.ago(-1)), 13 * 10**9)
    assert {"generates", "left out"}.intersection(quiet) == {"left out"}


def test_a_request_that_the_join_withdrew_is_no_sign_of_progress(store, database):
    write(store, {"running": running(store, "hung", "e0")})
    revise(database, "requests", [Request("given up", store.ago(2), store.ago(2), replica="hung")], deleted=[True])
    assert "hung" in quiet_replicas(database, TimeRange(store.ago(45), store.ago(-1)), 13 * 10**9)


def test_a_paused_engine_is_not_hung_until_it_has_resumed_for_long(store, tmp_path):
    def paused(name, ages=(38, 30)):
        return described(store, name, 1, ages, paused=True)

    def resumed(name, at):
        return paused(name) + described(store, name, 1, [at])

    cases = {
        "paused": paused("paused", ages=(38, 28, 18, 8)),
        "just resumed": resumed("just resumed", 10),
        "long resumed": resumed("long resumed", 20),
        "died paused": paused("died paused") + described(store, "died paused", 1, [20], paused=True, ended="crashed"),
        "silent since its pause": paused("silent since its pause", ages=(300,)),
    }
    for name, processes in cases.items():
        write(store, steps(store, name, 0, 45, 39), {"running": running(store, name, "e0"), "processes": processes})
    alerts = store.alerts(tmp_path, "EngineHung")
    assert set(alerts) & set(cases) == {"long resumed", "died paused", "silent since its pause"}
    assert alerts["long resumed"].seen_from_ns == store.ago(20)


def test_a_breach_is_put_down_to_a_pause_only_if_its_requests_met_it(store, tmp_path):
    def paused(name, from_s, until_s=None):
        ages = range(from_s, until_s or 0, -10)
        return described(store, name, 1, ages, paused=True) + described(store, name, 1, [until_s] if until_s else [])

    store.write(
        requests=[
            *(row for name in ("asleep", "woken before", "awake") for row in store.slow(name, model="m")),
            *store.slow("refusing", model="m", outcome="failed"),
        ],
        processes=[*paused("asleep", 35), *paused("refusing", 35), *paused("woken before", 55, 30)],
    )
    alerts = store.alerts(tmp_path, "ObjectiveBreached", "e2e p99 < 500ms by replica for 10s where model=m")
    causes = {name: alert.cause for name, alert in alerts.items()}
    assert causes == {
        **dict.fromkeys(("asleep", "refusing"), "engine_paused"),
        **dict.fromkeys(("woken before", "awake"), "unexplained"),
    }
    assert "Replica asleep is paused" in alerts["asleep"].description
