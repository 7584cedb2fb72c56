"""The rules' SQL, on embedded ClickHouse."""

import queue
import threading
import time
from itertools import count

import pytest

from laggard.alerts.alerter import Alerter, Asker
from laggard.alerts.incidents import Incidents, StateFile
from laggard.alerts.rules import gpu_fault, rules_for
from laggard.alerts.watch import Watch
from laggard.alerts.why import AlertMaker
from laggard.records.engines import ENGINES, Engine
from laggard.records.rows import (
    AgentStatus,
    Gauge,
    GpuEvent,
    GpuSample,
    HostSample,
    Process,
    Records,
    Request,
    Step,
    Verdict,
)
from laggard.records.summary import TimeRange
from laggard.records.verdicts import set_charges
from laggard.runtime.codec import Batch
from laggard.runtime.config.objectives import parse_objective
from laggard.store.database import StoreError
from laggard.store.queries import alerts as requests
from laggard.store.queries import alerts as sources
from laggard.store.write import write_batch
from tests.support.rows import decoding, request

SECOND = 10**9
_batches = count()


class Store:
    def __init__(self, database):
        self.database, self.now_ns = database, time.time_ns()
        self.asker = Asker(database, 60)
        self.ask = self.asker.ask

    def ago(self, seconds):
        return self.now_ns - round(seconds * SECOND)

    def write(self, imported=False, **tables):
        write_batch(self.database, Batch("test", next(_batches), Records(**tables), imported))

    def alerts(self, folder, name, *objectives):
        """By the replica or the GPU that they name."""
        sent, rules = [], [rule for rule in rules_for(list(map(parse_objective, objectives))) if rule.name == name]
        maker = AlertMaker(self.ask, self.ask, "http://dash")
        Watch(rules, self.ask, Incidents(StateFile(folder), sent.append), maker).tick(self.now_ns, last=True)
        return {alert.labels.get("replica") or alert.labels["gpu"]: alert for alert in sent}

    def slow(self, replica, **fields):
        return [request(f"{replica}{n}", self.ago(n / 4 + 1), 900, replica=replica, **fields)[0] for n in range(80)]


@pytest.fixture
def store(database):
    store = Store(database)
    yield store
    store.asker.close()


def test_only_live_requests_breach(store, tmp_path):
    store.write(
        requests=[*store.slow("live"), *store.slow("file", sources=["client"]), *store.slow("demo")],
        processes=[Process(store.now_ns, "api", "demo", recording="a demo")],
    )
    alerts = store.alerts(tmp_path, "ObjectiveBreached", "e2e p99 < 500ms by replica for 10s")
    assert list(alerts) == ["live"]
    assert alerts["live"].cause == "unexplained"
    assert "id=live" in alerts["live"].request_url


def test_the_alerter_sends_from_its_own_thread_and_lists_what_fires(store, tmp_path):
    store.write(requests=store.slow("threaded", model="threaded"))
    objective, sent = parse_objective("e2e p99 < 500ms for 10s where model=threaded"), queue.Queue()
    with Alerter(store.database, [objective], tmp_path, "http://dash", sent.put) as alerter:
        alert = sent.get(timeout=60)
    assert alert.labels == {"objective": objective.text, "model": "threaded"}
    assert alert in alerter.snapshot()["firing"]


def test_hangs_are_told_from_what_only_looks_like_one(store, tmp_path):
    def running(replica, calls=1, offset=0, **fields):
        fields = fields or {"submitted_ns": store.ago(30), "engine_ids": ["e"]}
        return [
            Request(f"{replica}{n}", store.ago(30), store.ago(at + offset), "running", replica=replica, **fields)
            for at in range(30)
            for n in range(calls)
        ]

    def step(replica, at, members=("e",)):
        return Step(99, store.ago(at + 0.02), store.ago(at), replica, **decoding(*members))

    stepped = ("hung", "spinning", "off", "unread", "played")
    store.write(
        running=[
            *(row for name in ("hung", "spinning", "stepping", "played") for row in running(name)),
            *running("off", offset=0.5),
            *running("unread", engine_ids=["e"], submitted_ns=1, last_token_ns=store.ago(29)),
            *running("proxy", 3, sources=["proxy"]),
        ],
        steps=[*(step(name, 29) for name in stepped), step("spinning", 1, ()), step("stepping", 1)],
        agents=[AgentStatus(store.ago(at + 0.5), "off", recording_on=False) for at in range(30)],
        processes=[Process(store.now_ns, "api", "played", recording="a demo")],
        requests=[request("earlier", store.ago(40), replica="proxy")[0]],
        host=[
            HostSample(store.ago(at), "api", name, 1, "T" if at in stopped else "S")
            for name, stopped in {"stopped": range(20), "continued": range(2, 25)}.items()
            for at in range(30)
        ],
        gauges=[
            Gauge(store.ago(at), name, 2, 0, max(at, frozen_from) / 100)
            for name, frozen_from in {"frozen": 25, "moving": 0}.items()
            for at in range(30)
        ],
    )
    alerts = store.alerts(tmp_path, "EngineHung")
    assert set(alerts) == {"hung", "spinning", "proxy", "stopped", "frozen"}
    assert alerts["stopped"].culprit == "api"


def test_a_slow_rank_and_its_gpu_are_read_from_verdicts(store, tmp_path):
    culprits = [{"rank": 1, "gpu": "GPU-b", "ms": 300}]
    charge = {
        "cause": "rank_straggler",
        "ms": 300,
        "culprits": culprits,
        "behind": {"cause": "gpu_throttling", "ms": 1},
    }
    charges = [{"cause": "queueing", "ms": 1, "culprits": [{"request": "x", "ms": 1}]}, charge]
    parts = {"causes": ["queueing", "rank_straggler"], "cause_ms": [1, 300], "replica": "ranked"}
    verdicts = [Verdict(f"v{at}", store.ago(at), 1, 1000, 700, **parts) for at in range(20)]
    store.write(verdicts=[set_charges(verdict, charges) for verdict in verdicts])
    [alert] = store.alerts(tmp_path, "SlowRank").values()
    store.database.command("TRUNCATE TABLE verdicts_rows")
    assert (alert.cause, alert.culprit) == ("gpu_throttling", "rank 1 (GPU-b)")
    assert "20 requests 300 ms each" in alert.summary


def test_the_advice_for_a_slow_rank_has_the_flags_of_its_own_engine(store, tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, "toy", Engine("Toy", {"numa_binding": ("--pin",)}))
    charges = [{"cause": "rank_straggler", "ms": 300, "culprits": [{"rank": 1, "ms": 300}]}]
    parts = {"causes": ["rank_straggler"], "cause_ms": [300], "replica": "toy"}
    verdicts = [set_charges(Verdict(f"v{at}", store.ago(at), 1, 1000, 700, **parts), charges) for at in range(20)]
    store.write(verdicts=verdicts, processes=[Process(store.ago(5), "engine", "toy", engine="Toy")])
    advice = store.alerts(tmp_path, "SlowRank")["toy"].advice
    store.database.command("TRUNCATE TABLE verdicts_rows")
    assert "(--pin)" in advice
    assert "(expert load balancing)" in advice


def test_a_gpu_fault_counts_if_it_is_live_or_waited_in_a_spool(store, tmp_path):
    events = {"new": 1, "spooled": 300, "played": 1}
    store.write(
        gpu_events=[GpuEvent(store.ago(at), name, "xid", name, 79) for name, at in events.items()],
        gpus=[GpuSample(store.now_ns, "other", "spooled")],
        processes=[Process(store.now_ns, "worker0", gpu="played", recording="a demo")],
    )
    store.write(imported=True, gpu_events=[GpuEvent(store.ago(1), "imported", "xid", "imported", 79)])
    assert set(store.alerts(tmp_path, "GpuFault")) == {"new", "spooled"}
    assert store.ask(requests.gpus_read, TimeRange(store.ago(60))) == {"other"}


def test_a_breach_whose_rows_are_stored_late_fires_and_an_import_does_not(store, tmp_path):
    def breach(replica):
        return [request(f"{replica}{n}", store.ago(600 - n / 4), 900, replica=replica)[0] for n in range(240)]

    store.write(requests=breach("spooled"))
    store.write(imported=True, requests=breach("imported"))
    alerts = store.alerts(tmp_path, "ObjectiveBreached", "e2e p99 < 500ms by replica for 10s")
    assert "imported" not in alerts
    assert "learned of it 10 min late" in alerts["spooled"].summary


def test_a_hang_is_seen_through_an_agent_that_is_minutes_behind(store, tmp_path):
    waiting = {"replica": "lagging", "submitted_ns": store.ago(230), "engine_ids": ["e"]}
    store.write(
        running=[Request("r", store.ago(230), store.ago(at), "running", **waiting) for at in range(200, 230)],
        steps=[Step(99, store.ago(229.1), store.ago(229), "lagging", **decoding("e"))],
        agents=[AgentStatus(store.ago(200), "lagging")],
    )
    assert "lagging" in store.alerts(tmp_path, "EngineHung")
    store.database.command("TRUNCATE TABLE agents_rows")


def test_an_engines_ending_is_that_of_its_front_end_and_imports_are_not_sources(store, tmp_path):
    endings = {
        "terminated": {"api": "stopped", "engine": "crashed"},
        "killed": {"api": "crashed", "engine": ""},
        "script": {"worker0": "stopped", "worker1": "crashed"},
        "serving": {"api": "", "proxy": "crashed"},
    }
    rows = [
        Process(store.ago(at), process, replica, ended=ending if at == 1 else "")
        for replica, processes in endings.items()
        for process, ending in processes.items()
        for at in (1, 5)
    ]
    cut_off = request("cut", store.ago(2), replica="killed", outcome="failed", finish_reason="engine exited")[0]
    store.write(processes=rows, requests=[cut_off], agents=[AgentStatus(store.ago(at), "host") for at in (1, 5)])
    store.write(imported=True, processes=[Process(store.ago(1), "api", "imported", ended="crashed")])
    alerts = store.alerts(tmp_path, "SourceSilent")
    assert {replica: alert.severity for replica, alert in alerts.items()} == {"killed": "page", "script": "ticket"}
    assert {each.agent for each in store.ask(sources.engines, store.ago(60)) if each.replica in endings} == {"host"}


def test_a_scrapes_last_reading_and_its_pace_are_read(store):
    store.write(gauges=[Gauge(store.ago(at), "seldom", running=at) for at in (70, 40, 10)])
    [found] = [each for each in store.ask(sources.scrapes, TimeRange(store.ago(600))) if each.replica == "seldom"]
    assert found[1:] == (store.ago(10), 30 * SECOND, 10)


def test_tails_and_spans_are_counted_by_period(store):
    store.write(requests=store.slow("spanned", model="spanned", sources=["spans"]))
    lately = TimeRange(store.ago(2 * 3600), store.ago(-60))
    for bucket_s in (300, 3600):
        tails = [
            tail for tail in store.ask(requests.tails, lately, bucket_s * SECOND) if tail[1:3] == ("spanned", "e2e")
        ]
        assert sum(tail.requests for tail in tails) == 80
        assert tails[0].p99_ms == pytest.approx(944, rel=0.01)
    assert sum(minute.requests for minute in store.ask(sources.span_minutes, lately)) == 80


def test_a_store_that_never_answers_is_an_error_for_each_question_until_it_does(database):
    asker, answer = Asker(database, 0.01), threading.Event()
    for question in (lambda _: answer.wait(), lambda _: None):
        with pytest.raises(StoreError, match="gave no answer"):
            asker.ask(question)
    answer.set()
    asker.close()


def test_a_rule_asks_nothing_until_its_table_gets_a_row(store, tmp_path):
    asked, sent = [], []

    def ask(query, *arguments):
        asked.append(query.__name__)
        return [each for each in store.ask(query, *arguments) or () if each.uuid == "GPU-woken"]

    maker = AlertMaker(store.ask, store.ask, "http://dash")
    watch = Watch([gpu_fault.RULE], ask, Incidents(StateFile(tmp_path), sent.append), maker, store.database.write_mark)
    watch.tick(store.ago(10))
    store.write(agents=[AgentStatus(store.ago(5), "other", stopping=True)], imported=True)
    watch.tick(store.ago(5))
    assert asked.count("gpu_faults") == (1 if store.database.is_embedded else 2)
    store.write(gpu_events=[GpuEvent(store.now_ns, "GPU-woken", "lost")])
    watch.tick(store.now_ns)
    assert [alert.labels for alert in sent] == [{"gpu": "GPU-woken"}]
