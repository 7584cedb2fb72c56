"""What an earlier Laggard wrote opens whole."""

import json
import shutil
import tarfile

import pytest

from laggard.agent.spool import Spool
from laggard.alerts.incidents import StateFile
from laggard.alerts.webhooks.outbox import Queue
from laggard.alerts.webhooks.post import Attempt
from laggard.cli.baselines import read_baseline
from laggard.collector.upgrade import take_unfinished
from laggard.files.recording.read import read_recordings
from laggard.records.alerts import Alert
from laggard.records.rows import TABLES, Verdict
from laggard.records.summary import TimeRange
from laggard.records.verdicts import charges_of, set_charges
from laggard.runtime import codec
from laggard.runtime.config.loading import load_settings
from laggard.runtime.config.receivers import parse_receiver
from laggard.runtime.config.settings import Settings
from laggard.store import read
from laggard.store.opening import opened
from laggard.store.queries import slow
from laggard.store.schema.from_version_7 import RETIRED
from tests.formats.samples import SAMPLES, VERSIONS, content, plain, samples
from tests.formats.scene import RECEIVER, T0
from tests.support.collecting import join_all
from tests.support.spools import oldest_alone
from tests.support.wire_reader import read_wire


def each(name):
    return pytest.mark.parametrize("sample", samples(name), ids=lambda sample: sample.name)


def assert_whole(tables, expected):
    """Fields that came after the sample have their defaults."""
    found = {name: list(map(comparable, rows)) for name, rows in tables if rows}
    assert found == {name: [comparable(as_today(name, row)) for row in rows] for name, rows in expected.items()}


def comparable(row):
    """A verdict's lists may or may not end early, so its charges stand for them."""
    if not isinstance(row, Verdict):
        return plain(row)
    lists = ("cause_subject", "cause_only_ttft", "behind", "behind_ms", "behind_basis")
    return plain(row) | dict.fromkeys(lists, charges_of(row))


def as_today(table, fields):
    fields = {name: value for name, value in fields.items() if name not in (*RETIRED.get(table, ()), "culprits")}
    charges = json.loads(fields.pop("detail", "null"))
    row = TABLES[table].row(**fields)
    return set_charges(row, charges) if charges else row


@pytest.mark.parametrize("name", VERSIONS)
def test_the_current_version_has_a_sample_and_the_docs_name_it(name):
    assert samples(name)[-1].name == f"{name}-{VERSIONS[name]}", "run: python -m tests.formats.write_samples"
    page = SAMPLES.parents[2] / "docs/reference/README.md"
    assert f"| {name.capitalize()} | {VERSIONS[name]} |" in page.read_text()


@each("database")
def test_a_store_migrates_with_all_its_rows(sample, tmp_path):
    expected = content(sample)
    [counts] = expected.pop("counts")
    with tarfile.open(sample / "store.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    with opened(Settings(data=str(tmp_path))) as database:
        assert_whole([(name, read.page(database, name, TimeRange())[0]) for name in TABLES], expected)
        for table, columns in RETIRED.items() if sample.name == "database-7" else ():
            values = database.rows(f"SELECT {', '.join(columns)} FROM {table}_rows ORDER BY {TABLES[table].time}")
            assert plain(values) == [[row[column] for column in columns] for row in expected[table]]
        kept = counts.keys() - {
            "inbox",
            "notes",
            "seen",
        }  # What waited is looked for below, and `seen` may repeat a row.
        assert {table: database.rows(f"SELECT count() FROM {table}")[0][0] for table in kept} == {
            table: counts[table] for table in kept
        }
        assert database.rows("SELECT max(number) FROM migrations")[0][0] == VERSIONS["database"]
        take_unfinished(database, tmp_path)
        join_all(database)
        assert slow.find(database, "waits", 0).prompt_tokens == 30
        assert not database.rows(
            "SELECT name FROM system.tables WHERE database = currentDatabase() AND name LIKE '%v7'"
        )


@each("wire")
def test_an_agent_makes_the_same_rows_of_a_recorders_lines(sample):
    records = read_wire((sample / "lines").read_bytes())
    expected = content(sample)
    expected["drops"] = [{"requests": 0} | drop for drop in expected["drops"]]
    if sample.name == "wire-1":  # Today's agent also says what the chunks held.
        sizes = {"first_chunk_tokens": 1, "max_gap_tokens": 1}
        expected["requests"][0] |= sizes | {"first_chunk_steps": 0, "max_gap_steps": 1}
        expected["requests"][1] |= sizes
    assert_whole(records.tables(), expected)


@each("batch")
def test_a_batch_unpacks(sample):
    batch = codec.unpack((sample / "batch").read_bytes())
    assert batch.sender == "agent-1"
    assert batch.number == 7
    assert batch.imported is False
    assert batch.rejected == []
    assert_whole(batch.records.tables(), content(sample))


@each("spool")
def test_a_spool_gives_its_batches_in_order(sample, tmp_path):
    spool, batches = Spool(shutil.copytree(sample / "spool", tmp_path / "spool"), 10**6), []
    while oldest := oldest_alone(spool):
        batches.append(codec.unpack(oldest[1]))
        spool.shipped(oldest[0])
    assert [batch.number for batch in batches] == [1, 2]
    assert_whole([table for batch in batches for table in batch.records.tables()], content(sample))


@each("groups")
def test_the_batches_of_an_unfinished_group_are_stored(sample, tmp_path):
    shutil.copytree(sample, tmp_path / "groups")
    with opened(Settings(data=str(tmp_path))) as database:
        take_unfinished(database, tmp_path)
        assert_whole([(name, read.page(database, name, TimeRange())[0]) for name in TABLES], content(sample))
    assert not (tmp_path / "groups").exists()


@each("recording")
def test_a_recording_is_read(sample):
    assert_whole(read_recordings([sample / "recording"]).tables(), content(sample))


@each("config")
def test_a_config_file_sets_what_it_did(sample):
    [values] = content(sample)["settings"]
    assert load_settings({}, str(sample / "laggard.toml")) == Settings(**values)


@each("incidents")
def test_incidents_stay_open(sample, tmp_path):
    state = StateFile(shutil.copytree(sample, tmp_path / "alerts")).load()
    assert {name: plain(getattr(state, name)) for name in ("open", "resolved", "unsent")} == content(sample)


@each("outbox")
def test_waiting_alerts_are_sent_once(sample, tmp_path):
    sent, folder = [], shutil.copytree(sample, tmp_path / "alerts")
    queue = Queue(parse_receiver(RECEIVER), folder, lambda alert, _: sent.append(alert) or Attempt())
    while queue.deliver_next(T0):
        queue.add(sent[-1], T0)
    assert sorted(sent, key=str) == sorted((Alert(**fields) for fields in content(sample)["waiting"]), key=str)


@each("baseline")
def test_a_baseline_holds_its_requests(sample):
    timings, requests = read_baseline(sample / "pinned.baseline"), content(sample)["requests"]
    completed = [(row["end_ns"] - row["start_ns"]) / 1e6 for row in requests if row["outcome"] == "completed"]
    assert timings.outcomes == {"completed": 2, "failed": 1, "cancelled": 1}
    assert timings.column("e2e").tolist()[:2] == completed
