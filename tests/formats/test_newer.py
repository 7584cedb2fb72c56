"""What a later Laggard wrote is refused in one line, and left as it is. Its shape is unknown, but for its version."""

import gzip

import pytest

from laggard.agent.spool import Spool
from laggard.alerts.incidents import FILE_NAME, StateFile
from laggard.alerts.webhooks.outbox import Queue
from laggard.cli.baselines import read_baseline
from laggard.errors import LaggardError
from laggard.files.recording.read import read_recordings
from laggard.records import wire
from laggard.records.rows import Gauge, Records
from laggard.runtime.config.loading import load_settings
from laggard.runtime.config.receivers import parse_receiver
from laggard.store.schema.migrate import migrate
from tests.formats.samples import VERSIONS, samples
from tests.formats.scene import RECEIVER, T0
from tests.support.wire_reader import read_wire

NEXT = {name: version + 1 for name, version in VERSIONS.items()}
HOOK = parse_receiver(RECEIVER)
FILES = {  # Each one's name, its content, and what reads it.
    "recording": ("meta.json", b'{"format": %d}' % NEXT["recording"], lambda path: read_recordings([path.parent])),
    "config": (
        "a.toml",
        b"version = %d\nport = [1]\nnew = 1" % NEXT["config"],
        lambda path: load_settings({}, str(path)),
    ),
    "outbox": (
        f"outbox-{HOOK.key}.json",
        b'{"messages": {}, "version": %d}' % NEXT["outbox"],
        lambda path: Queue(HOOK, path.parent, None),
    ),
    "baseline": ("a", gzip.compress(b'{"format": "laggard-timings", "version": %d}' % NEXT["baseline"]), read_baseline),
}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_refused(name, tmp_path):
    file, data, read = FILES[name]
    (tmp_path / file).write_bytes(data)
    with pytest.raises(LaggardError, match=r"; (upgrade|use that version)"):
        read(tmp_path / file)
    assert files_in(tmp_path) == {file: data}


def test_a_store_is_refused_before_any_migration_runs(database):
    def schema():
        return database.rows(
            "SELECT create_table_query FROM system.tables WHERE database = currentDatabase() ORDER BY 1"
        )

    database.command("TRUNCATE TABLE migrations")
    database.command(f"INSERT INTO migrations (number) VALUES ({NEXT['database']})")
    database.command("DROP TABLE gauges_rows")  # A migration would bring it back.
    before = schema()
    with pytest.raises(LaggardError, match=f"has schema {NEXT['database']}.*; upgrade Laggard"):
        migrate(database)
    assert schema() == before


def test_spooled_batches_are_neither_sent_nor_given_up(tmp_path):
    newer = {f"000000000001.v{NEXT['spool']}": bytes(10_000)}
    for name, data in newer.items():
        (tmp_path / name).write_bytes(data)
    spool = Spool(tmp_path, 8192)
    assert spool.oldest() is None
    assert "Upgrade" in spool.not_visible()[0]
    for _ in range(5):
        spool.add(Records(gauges=[Gauge(T0)]), {}, T0)
    while oldest := spool.oldest():
        spool.shipped(oldest[0])
    assert files_in(tmp_path).items() >= newer.items()


def test_of_a_recorder_the_known_events_are_kept_and_the_others_counted():
    older = (samples("wire")[0] / "lines").read_bytes()
    newer = older + wire.line([wire.Hello(NEXT["wire"], {"new": 1})]) + b'[["new",[1]],["new",[2]]]\n'
    records = read_wire(newer)
    assert records.requests == read_wire(older).requests
    assert [drop.count for drop in records.drops if drop.stage == "unreadable"] == [2]
    assert "Upgrade the agent" in records.processes[0].not_visible[0]


def test_incidents_are_set_aside_so_that_alerts_go_on(tmp_path, caplog):
    (tmp_path / FILE_NAME).write_bytes(data := b'{"version": %d}' % NEXT["incidents"])
    assert StateFile(tmp_path).load().open == []
    assert files_in(tmp_path) == {"incidents.unread": data}
    assert f"version {NEXT['incidents']}" in caplog.text
