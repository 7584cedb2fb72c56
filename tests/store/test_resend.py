"""A batch whose answer was lost counts once, however it comes again."""

import shutil
from dataclasses import replace

import pytest

from laggard.codec import Batch
from laggard.collector.inbox import Inbox
from laggard.flow_rules import FlowRules
from laggard.records.rows import PROXY, Pause, Process, Records
from laggard.settings import Settings
from laggard.store import resend
from laggard.store.opening import opened
from laggard.store.write import arrow_table
from tests.support.rows import NOW, request

ROWS = [request(f"r{number}", NOW + number, sources=["recorder"])[0] for number in range(3)]
BATCH = Batch("agent", 1, Records(ROWS, pauses=[Pause("api", "gc", NOW, NOW + 1)]))


def counts(database):
    rollups = (f"SELECT sum(samples) FROM rollup_{each} WHERE metric = 'e2e'" for each in ("minute", "hour"))
    return [
        database.rows(sql)[0][0] for sql in ("SELECT count() FROM pauses", "SELECT count() FROM requests", *rollups)
    ]


def test_after_its_token_is_forgotten(database, monkeypatch):
    inbox = Inbox(database, FlowRules(), joins=False)
    inbox.take_batch(BATCH)
    monkeypatch.setattr(resend, "MAX_BUSY_S", 0)
    assert inbox.take_batch(replace(BATCH, sender="a token never seen"), again=True) == {"requests": 3, "pauses": 1}
    assert counts(database) == [1, 3, 3, 3]


def test_first_by_way_of_the_inbox_and_then_to_a_collector_that_knows_of_no_other_source(database, monkeypatch):
    first = Inbox(database, FlowRules(), joins=False)
    first.take_batch(Batch("other", 1, Records(processes=[Process(NOW, PROXY)])))
    first.take_batch(BATCH)
    second = Inbox(database, FlowRules(), joins=False)
    monkeypatch.setattr(second._heard, "lately", dict)
    second.take_batch(BATCH, again=True)
    assert counts(database) == [1, 0, 0, 0]
    with Inbox(database, FlowRules()):
        pass
    assert counts(database) == [1, 3, 3, 3]


@pytest.mark.parametrize("uncommitted", [["requests", "rollup_hour"], ["rollup_minute"]])
def test_after_a_crash_between_a_token_and_its_rows(tmp_path, uncommitted):
    settings = Settings(data=str(tmp_path))
    with opened(settings) as database:
        Inbox(database, FlowRules(), joins=False).take_batch(BATCH)
        parts = database.rows(
            "SELECT path FROM system.parts WHERE has({names:Array(String)}, table)", names=uncommitted
        )
    for (path,) in parts:
        shutil.rmtree(path)
    with opened(settings) as database:
        assert counts(database).count(0) == len(uncommitted)
        Inbox(database, FlowRules(), joins=False).take_batch(BATCH, again=True)
        assert counts(database) == [1, 3, 3, 3]


def test_after_a_move_to_a_server_that_never_saw_its_token(database):
    database.insert("requests", arrow_table("requests", ROWS).append_column("moved_from", [["there"] * 3]), "moved")
    Inbox(database, FlowRules(), joins=False).take_batch(BATCH, again=True)
    assert counts(database)[1] == 3
