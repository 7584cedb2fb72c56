"""Writes a sample of each format whose current version has none: `python -m tests.formats.write_samples`."""

import json
import shutil
import socket
import subprocess
import tarfile
import tempfile
import urllib.request
from contextlib import closing
from pathlib import Path

import msgspec

from lab.process import LAGGARD, clean_environment, eventually, free_port
from laggard.agent.spool import Spool
from laggard.alerts.incidents import Incident, State, StateFile
from laggard.alerts.webhooks.outbox import Queue
from laggard.alerts.webhooks.post import Attempt
from laggard.files.recording.write import write_recording
from laggard.records import wire
from laggard.records.rows import TABLES, Records
from laggard.records.summary import TimeRange
from laggard.runtime import codec
from laggard.runtime.client import Client, opener_for
from laggard.runtime.config.receivers import parse_receiver
from laggard.runtime.config.settings import FIELDS
from laggard.sdk import Recorder
from laggard.store.database import Database
from laggard.store.schema.tables import BY_STORAGE
from tests.formats.samples import CONTENT, SAMPLES, VERSIONS
from tests.formats.scene import FIRING, GPU, RECEIVER, RESOLVED, T0, scene
from tests.support import spans
from tests.support.wire_reader import read_wire

SETTINGS = {  # The others get a value by their type.
    **dict.fromkeys(("clickhouse", "collector", "upstream", "dashboard_url"), "http://127.0.0.1:9/x"),
    "scrape": ["http://127.0.0.1:9/metrics"],
    "labels": {"zone": "b"},
    "slo": ["ttft p99 < 500ms for 5m by tenant", 'e2e p99.9 < 2s over 30d where route="/a b"', "e2e p99/p50 < 5"],
    "webhook": [RECEIVER, f"slack+{RECEIVER}", "alertmanager+http://127.0.0.1:9"],
    "webhook_secret": "whsec_" + "A" * 32,
    "retention": {"requests": 30},
    "flow": {"spans": {"search *": "context"}, "budgets": {"total": "2s"}, "routes": {"/ask": {"context": "200ms"}}},
}


def rows_of(records):
    return [(name, row) for name, rows in records.tables() for row in rows]


def write_batch(folder):
    (folder / "batch").write_bytes(codec.pack(codec.Batch("agent-1", 7, scene())))
    return rows_of(scene())


def write_spool(folder):
    spool, tables = Spool(folder / "spool", 10**6), list(scene().tables())
    for part in (Records(**dict(tables[:4])), Records(**dict(tables[4:]))):
        spool.add(part, {"recorder-1": 4}, T0)
    (folder / "spool/reserve").unlink(missing_ok=True)  # Only room that is kept free.
    return rows_of(scene())


def write_recording_(folder):
    records = scene()

    def rows(table, time):
        return [row for row in getattr(records, table) if time.holds(getattr(row, TABLES[table].time))]

    write_recording(folder / "recording", rows, TimeRange())
    return rows_of(records)


def write_wire(folder):
    with tempfile.TemporaryDirectory() as scratch:
        path = f"{scratch}/agent.sock"
        with socket.create_server(path, family=socket.AF_UNIX) as server:
            _serve_two_requests(Recorder(engine="mine", version="1.0", model="m", socket=path))
            with server.accept()[0] as connection, connection.makefile("rb") as stream:
                data = stream.read()
    # What only the vLLM plugin, a full queue, the demo and the command line send.
    sample = wire.Sampled("gpus", {"t_ns": T0, "uuid": GPU, "power_w": 70.5})
    data += wire.line([wire.Queued("e9", 1), wire.Paused("gc", 1, 2, 2, 9), wire.Dropped(3), sample, wire.Switch(None)])
    (folder / "lines").write_bytes(data)
    return rows_of(read_wire(data))


def _serve_two_requests(recorder):
    rank = recorder.rank(0, times_collectives=True)
    with recorder.request("r0", route="/v1/completions", tenant="Zoë 中", prompt_tokens=12) as request:
        request.link("e0")
        request.max_tokens, request.cached_tokens, request.request_bytes, request.http_status = 9, 2, 100, 200
        request.finish_reason, request.traceparent = "stop", f"00-{spans.TRACE}-{spans.CALLER}-01"
        for number, tokens in enumerate((12, 1, 1)):
            with recorder.step({"e0": tokens}, prefill=["e0"] * (tokens > 1)) as step:
                with rank.step(step.number), rank.collective():
                    step.running, step.waiting, step.kv_usage, step.finished = 1, 0, 0.25, ["e0"] * (number == 2)
                request.chunk()
    long = recorder.request("r1")
    for _ in range(70):
        long.chunk()
    long.end("cancelled")
    recorder.close()


def write_config(folder):
    def example(name, field):
        if limits := field.metadata.get("limits"):
            return field.type(limits[1])
        return SETTINGS.get(name, not field.default if field.type is bool else f"my-{name}")

    def toml(value):
        if isinstance(value, dict):
            return f"{{ {', '.join(f'{json.dumps(key)} = {toml(each)}' for key, each in value.items())} }}"
        return json.dumps(value)

    values = {name: example(name, field) for name, field in FIELDS.items()}
    lines = [f"{name} = {toml(value)}\n" for name, value in {"version": VERSIONS["config"], **values}.items()]
    (folder / "laggard.toml").write_text("".join(lines))
    return [("settings", values)]


def write_incidents(folder):
    state = State(VERSIONS["incidents"], [Incident("a", FIRING)], [Incident("b", RESOLVED)], [RESOLVED])
    StateFile(folder).save(state)
    return [(name, each) for name in ("open", "resolved", "unsent") for each in getattr(state, name)]


def write_outbox(folder):
    queue = Queue(parse_receiver(RECEIVER), folder, lambda *_: Attempt("HTTP 503", again=True))
    for alert in (FIRING, RESOLVED):
        queue.add(alert, T0)
    queue.deliver_next(T0)
    return [("waiting", FIRING), ("waiting", RESOLVED)]


def write_baseline(folder):
    with tempfile.TemporaryDirectory() as scratch:
        write_recording_(Path(scratch))
        pin = [*LAGGARD, "compare", "--pin", folder / "pinned.baseline", f"{scratch}/recording"]
        subprocess.run(pin, check=True, env=clean_environment(), stdout=subprocess.DEVNULL)
    return [(name, row) for name, row in rows_of(scene()) if name == "requests"]


def write_database(folder):
    """As a killed collector leaves it, with the rows of a batch in their tables and a span that awaits its root."""

    def stored(table):
        return client.get("records", table=table, start_ns=0)["rows"]

    with tempfile.TemporaryDirectory() as scratch:
        store, client = Path(scratch, "store"), Client(f"http://127.0.0.1:{(port := free_port())}")
        flags = ["--data", scratch, "--port", str(port), "--grpc-port", str(free_port())]
        collector = subprocess.Popen([*LAGGARD, "collector", *flags], env=clean_environment())
        try:
            eventually(client.is_up)
            client.send(codec.pack(codec.Batch("agent-1", 1, scene())))
            eventually(lambda: len(stored("verdicts")) >= len(scene().requests))
            rows = [(name, row) for name in TABLES for row in stored(name)]
            body, headers = spans.as_json(spans.export(spans.vllm_span("waits"))), {"Content-Type": "application/json"}
            opener_for(client.url).open(urllib.request.Request(f"{client.url}/v1/traces", body, headers)).close()
        finally:
            collector.kill()
            collector.wait()
        with closing(Database.embedded(store)) as database:
            counts = _never_expire(database)
        _pack(store, folder / "store.tar.xz")
    return [*rows, ("counts", counts)]


def _never_expire(database):
    """Rows expire days after they were stored, so they are dated 2099. Returns how many each table has."""
    dated = "SELECT table FROM system.columns WHERE database = currentDatabase() AND name = 'stored'"
    tables = f"SELECT name, total_rows FROM system.tables WHERE database = currentDatabase() AND name IN ({dated})"
    held = [name for name, _ in database.rows(f"{tables} AND engine LIKE '%MergeTree' AND total_rows > 0")]
    for table in held:
        # Parts that are attached reach no view, so no rollup counts them again.
        database.command(f"CREATE TABLE copy AS {table}")
        database.command(f"INSERT INTO copy SELECT * REPLACE (toDateTime('2099-01-01') AS stored) FROM {table}")
        database.command(f"TRUNCATE TABLE {table} SYNC")
        database.command(f"ALTER TABLE {table} ATTACH PARTITION ALL FROM copy")
        database.command("DROP TABLE copy SYNC")
    return {
        name: database.rows(f"SELECT count() FROM {name}")[0][0] for name in (BY_STORAGE[each].name for each in held)
    }


def _pack(store, path):
    with tarfile.open(path, "w:xz", format=tarfile.USTAR_FORMAT) as tar:
        tar.add(store, "store", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))


WRITERS = {
    "database": write_database,
    "wire": write_wire,
    "batch": write_batch,
    "spool": write_spool,
    "recording": write_recording_,
    "config": write_config,
    "incidents": write_incidents,
    "outbox": write_outbox,
    "baseline": write_baseline,
}


def main():
    for name, version in VERSIONS.items():
        if not (sample := SAMPLES / f"{name}-{version}").exists():
            with tempfile.TemporaryDirectory() as draft:
                lines = WRITERS[name](Path(draft))
                Path(draft, CONTENT).write_bytes(msgspec.json.Encoder().encode_lines(lines))
                shutil.copytree(draft, sample)
            print(f"wrote {sample}")


if __name__ == "__main__":
    main()
