"""Whatever happens to the spool, each request is either sent or counted, once."""

import contextlib
import errno
import itertools
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard import codec
from laggard.records.rows import TABLES, Drop, Pause, Records, Request
from laggard.spool import Spool, files, queue

BLOCK = 4096
TIMES = itertools.count(0, 10**9)


def records(number, requests=3, detail=60):
    noise = random.Random(number)
    return Records(
        [Request(f"{number}-{each}", 1, 2) for each in range(requests)],
        pauses=[Pause(noise.randbytes(100).hex(), "gc", 1, 2) for _ in range(detail)],
    )


def drain(spool):
    batches = []
    while oldest := spool.oldest():
        batches.append(codec.unpack(oldest[1]).records)
        spool.shipped(oldest[0])
    return batches


def counted(batches):
    drops = [drop for batch in batches for drop in batch.drops]
    assert len(set(map(TABLES["drops"].identity, drops))) == len(drops)
    return sum(drop.count for drop in drops), sum(drop.requests for drop in drops)


def test_batches_survive_a_restart_in_order(tmp_path):
    spool = Spool(tmp_path, 10**6)
    for number in (1, 2):
        spool.add(records(number), {"a": number}, next(TIMES))
    (tmp_path / f".{files.name_of(3)}.77").write_bytes(b"half a bat")
    spool = Spool(tmp_path, 10**6)
    assert spool.tallies == {"a": 2}
    spool.add(records(3), {"a": 3}, 0)
    assert (drain(spool), spool.bytes) == ([records(1), records(2), records(3)], 0)
    assert Spool(tmp_path, 10**6).tallies == {"a": 3}
    assert {path.name for path in tmp_path.iterdir()} == {"last", "reserve"}


def test_all_detail_goes_before_any_request_and_the_batch_in_flight_stays_whole(tmp_path):
    spool = Spool(tmp_path, 12 * BLOCK)
    for number in range(8):
        spool.add(records(number), {}, next(TIMES))
    assert spool.bytes <= 12 * BLOCK
    batches = drain(spool)
    assert [len(batch.requests) for batch in batches] == [3] * 8
    detail = [len(batch.pauses) for batch in batches]
    assert (detail[0], detail[1], detail[-1]) == (60, 0, 60)
    assert counted(batches) == (8 * 60 - sum(detail), 0)

    for number in range(30):
        spool.add(records(number), {}, next(TIMES))
    batches = drain(spool)
    kept = [batch.requests[0].id for batch in batches]
    assert (kept[0], kept[-1], any(batch.pauses for batch in batches[1:])) == ("0-0", "29-0", False)
    assert counted(batches) == (30 * 63 - 60 - 3 * len(kept), 3 * (30 - len(kept)))


def test_a_refused_or_damaged_batch_is_counted_by_the_next(tmp_path):
    spool = Spool(tmp_path, 10**6)
    spool.add(records(1), {}, 0)
    path = tmp_path / files.name_of(1)
    path.write_bytes(path.read_bytes()[:-50])
    spool.refused(spool.oldest()[0])
    spool.add(records(2), {}, 0)
    [batch] = drain(Spool(tmp_path, 10**6))
    assert [(drop.stage, drop.count, drop.requests) for drop in batch.drops] == [("collector", 63, 3)]


def test_a_newer_spool_is_left_alone_and_named(tmp_path):
    newer = tmp_path / f"{1:012d}.v{files.VERSION + 1}"
    newer.write_bytes(b"unknown")
    spool = Spool(tmp_path, BLOCK)
    for number in range(3):
        spool.add(records(number), {}, next(TIMES))
    drain(spool)
    assert newer.read_bytes() == b"unknown"
    assert "newer Laggard left 1 batches" in spool.not_visible()[0]


def capped(monkeypatch, folder, room):
    """Stands in for a small disk. `make chaos` uses a real one."""

    def write(path, data):
        if sum(each.stat().st_size for each in folder.iterdir()) + len(data) > room():
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_bytes(data)

    monkeypatch.setattr(queue, "write_whole", write)


def test_a_disk_smaller_than_the_spool_also_loses_detail_first(tmp_path, monkeypatch):
    capped(monkeypatch, tmp_path, lambda: 500_000)
    spool = Spool(tmp_path, 10**9)
    for number in range(100):
        spool.add(records(number), {"a": number}, next(TIMES))
    batches = drain(Spool(tmp_path, 10**9))
    assert len(batches) >= 99
    assert counted(batches)[0] > 0 == counted(batches)[1]


def test_with_a_full_disk_batches_are_sent_from_memory(tmp_path, monkeypatch):
    capped(monkeypatch, tmp_path, lambda: 0)
    spool = Spool(tmp_path, 10**6)
    spool.add(records(1), {"a": 3}, 0)
    assert (spool.tallies, "No space left" in spool.not_visible()[0]) == ({}, True)
    assert drain(spool) == [records(1)]
    assert Spool(tmp_path, 10**6).tallies == {"a": 3}


class Crash(BaseException):
    pass


ACTIONS = st.sampled_from(["add"] * 6 + ["ship", "refuse", "fill", "free", "restart", "crash in add"])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(ACTIONS, min_size=10, max_size=50), st.integers(3, 12))
def test_each_request_is_sent_or_counted_once(actions, blocks):
    """After a restart the recorder's tally stands for what the spool does not answer for, as in the agent."""
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        folder, room, numbers = Path(scratch), [10**9], itertools.count()
        capped(patch, folder, lambda: room[0])
        spool, ended, uncounted, sent = Spool(folder, blocks * BLOCK), 0, 0, []

        def add():
            nonlocal ended, uncounted
            batch, ended = records(next(numbers)), ended + 3
            batch.drops = [Drop(next(TIMES), "recorder", uncounted, "", uncounted)]
            uncounted = 0
            spool.add(batch, {"a": ended}, next(TIMES))

        for action in [*actions, "free", "add"]:
            if action == "add":
                add()
            elif action in ("fill", "free"):
                room[0] = 0 if action == "fill" else 10**9
            elif action == "crash in add":
                with pytest.MonkeyPatch.context() as crash, contextlib.suppress(Crash):
                    crash.setattr(spool, "_unlink", crash_if_any)
                    add()
            elif action != "restart" and (oldest := spool.oldest()):
                if action == "ship":
                    sent.append(codec.unpack(oldest[1]).records)
                (spool.shipped if action == "ship" else spool.refused)(oldest[0])
            if action in ("restart", "crash in add"):
                spool = Spool(folder, blocks * BLOCK)
                uncounted = ended - spool.tallies.get("a", 0)
        sent += drain(spool)
    ids = [request.id for batch in sent for request in batch.requests]
    assert len(ids) == len(set(ids)) == ended - counted(sent)[1]


def crash_if_any(names):
    if names:
        raise Crash
