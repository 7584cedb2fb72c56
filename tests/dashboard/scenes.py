"""What the shared store holds. Each scene has an hour of its own."""

from laggard.alerts.incidents import VERSION, Incident, State, StateFile
from laggard.diagnosis import diagnose
from laggard.records.alerts import Alert
from laggard.records.rows import Flow, Records
from tests.support.engine_model import Engine, Job, ns
from tests.support.rows import MS, request

HOG = "<b>hog</b> #? ![x](http://img.invalid/a.png) <a href='http://img.invalid'>&amp;"
REPLICA = "<i>pod</i>"
HOUR_MS = 3_600_000
RESTART_MS = 20_000
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
OBJECTIVES = ["ttft p99 < 200ms where replica=tuned", "e2e p99 < 9s for 3h where tenant=quiet"]
SLOW_RANKS = {0: (1000, 3000), 1: (6000, 8000)}  # From when to when, in ms.


def during(scene):
    """For a link."""
    start_ms = ns(ALL.index(scene) * HOUR_MS) // MS
    return {"from": start_ms, "to": start_ms + HOUR_MS // 2}


def _played(engine, scene, replica, later_ms=0):
    records = engine.run()
    for _, rows in records.tables():
        for row in rows:
            row.replica = replica
            for name in row.__slots__:
                if name.endswith("_ns") and (getattr(row, name) or 0) >= ns(0):
                    setattr(row, name, getattr(row, name) + (ALL.index(scene) * HOUR_MS + later_ms) * MS)
    records.verdicts = list(diagnose(records))
    return records


def long_prompt():
    """It stalls the streams, and later a rank lags."""
    jobs = [Job("victim", 900, 50, 60), Job(HOG, 1100, 16_000, 2, "<u>dune</u>")]
    engine = Engine(seconds=4, rate=8, budget=20_000, ranks=2, jobs=jobs, slow=[(3000, 9000, 1.4, 1)])
    return _played(engine, long_prompt, REPLICA)


def two_slow_ranks():
    """One after the other. The tenant `spared` comes between them."""
    slow = [(*when, 2, rank) for rank, when in SLOW_RANKS.items()]
    engine = Engine(seconds=9, rate=30, ranks=2, jobs=[Job("between", 4600, 50, 5, "spared")], slow=slow)
    return _played(engine, two_slow_ranks, "pair")


def a_restart():
    """With too few slots for its traffic."""
    records = Records()
    for pid, (later_ms, slots, version) in enumerate(((0, 32, "0.31.0"), (RESTART_MS, 4, "0.32.0")), start=1):
        life = _played(Engine(seconds=6, rate=16, slots=slots), a_restart, "tuned", later_ms)
        [process] = life.processes
        process.pid, process.started_ns, process.engine, process.version = pid, process.t_ns, "vllm", version
        for name, rows in life.tables():
            getattr(records, name).extend(rows)
    return records


def named_requests():
    start_ns = ns(ALL.index(named_requests) * HOUR_MS)
    traces = {"cmpl-order-7731": "", "cmpl-order-7732": TRACE_ID}
    return Records([request(name, start_ns, trace_id=trace)[0] for name, trace in traces.items()])


def one_large_shape():
    """Too few for their P99, with a median above every other shape's P99."""
    start_ns = ns(ALL.index(one_large_shape) * HOUR_MS)
    sizes = [(9000, 2000) if n % 20 == 0 else (300, 200) if n % 2 else (50, 20) for n in range(3000)]
    made = (
        request(f"s{n}", start_ns + n * 100 * MS, prefill=ms + n % 9, prompt_tokens=tokens)
        for n, (tokens, ms) in enumerate(sizes)
    )
    return Records([row for row, _ in made])


def two_routes():
    """`/bulk` is the worse."""
    start_ns = ns(ALL.index(two_routes) * HOUR_MS)
    return Records(
        flows=[
            Flow(route, start_ns, start_ns + ms * MS, route=route, phases=["context"], phase_ms=[ms], budget_ms=[50])
            for route, ms in (("/bulk", 900), ("/search", 70))
        ]
    )


def leave_alerts(data):
    """As a last run left them. The objective of the one that is open has been removed since."""

    def incident(second, **fields):
        return Incident(f"rule {second}", Alert("ObjectiveBreached", ns(second * 1000), "It was missed.", **fields))

    ended = [incident(n, ends_ns=ns(9000), ending=ending) for n, ending in enumerate(("recovered", "no_data"))]
    (data / "alerts").mkdir(parents=True, mode=0o700)
    StateFile(data / "alerts").save(State(VERSION, [incident(2)], ended))


ALL = [long_prompt, two_slow_ranks, a_restart, named_requests, one_large_shape, two_routes]
