"""Whatever happens to the spool, each request is either sent or counted, once."""

import contextlib
import dataclasses
import errno
import itertools
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard.agent.spool import Spool, files, queue
from laggard.agent.spool.shifting import ClockSetting, shifted
from laggard.records.rows import TABLES, Drop, Pause, Records, Request
from laggard.runtime import codec
from tests.support.spools import oldest_alone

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
    while oldest := oldest_alone(spool):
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


def test_a_batch_that_may_wait_is_written_only_if_the_next_finds_it_unsent(tmp_path):
    spool = Spool(tmp_path, 10**6)
    spool.add(records(1), {}, next(TIMES), may_wait=True)
    assert not list(tmp_path.glob("0*"))
    assert drain(spool) == [records(1)]
    for number in (2, 3):
        spool.add(records(number), {}, next(TIMES), may_wait=True)
    assert drain(Spool(tmp_path, 10**6)) == [records(2), records(3)]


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
    assert kept[0] == "0-0"
    assert kept[-1] == "29-0"
    assert not any(batch.pauses for batch in batches[1:])
    assert counted(batches) == (30 * 63 - 60 - 3 * len(kept), 3 * (30 - len(kept)))


def test_a_refused_or_damaged_batch_is_counted_by_the_next(tmp_path):
    spool = Spool(tmp_path, 10**6)
    spool.add(records(1), {}, 0)
    path = tmp_path / files.name_of(1)
    path.write_bytes(path.read_bytes()[:-50])
    spool.refused(oldest_alone(spool)[0])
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
    assert spool.tallies == {}
    assert "No space left" in spool.not_visible()[0]
    assert drain(spool) == [records(1)]
    assert Spool(tmp_path, 10**6).tallies == {"a": 3}


def test_requests_that_are_given_up_are_counted_at_their_own_time(tmp_path):
    spool, host_clock, true_clock = Spool(tmp_path, 6 * BLOCK), ClockSetting("b", 0), ClockSetting("b", 10**12, 0, True)
    for second in range(1, 9):
        is_checked = second > 2
        now_ns, clock = second * 10**9 + is_checked * 10**12, true_clock if is_checked else host_clock
        spool.add(records(second, detail=0), {}, now_ns, clock)
    drops = [drop for batch in drain(spool) for drop in batch.drops]
    assert [(drop.t_ns // 10**9, drop.requests) for drop in drops] == [(1002, 3), (1003, 3)]


def test_counts_do_not_pile_up_however_long_the_spool_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(queue, "write_whole", Path.write_bytes)
    spool = Spool(tmp_path, 3 * BLOCK)
    for number in range(300):
        spool.add(records(number, detail=0), {}, next(TIMES))
    batches = drain(spool)
    assert (len(batches), counted(batches)) == (3, (891, 891))
    assert max(len(batch.drops) for batch in batches) <= queue.MAX_COUNTED_TIMES


def ids_in(body):
    return [request.id for request in codec.unpack(body).records.requests]


def test_a_backlog_goes_in_calls_of_bounded_size_and_a_bad_row_is_still_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(queue, "MAX_MERGED_REQUESTS", 12)
    spool, calls = Spool(tmp_path, 10**6), []
    for number in range(10):
        batch = records(number)
        batch.requests[0].output_tokens = -1 if number == 5 else 1
        spool.add(batch, {"a": number}, next(TIMES))
    while oldest := spool.oldest():
        calls.append(codec.unpack(oldest[1]).records)
        spool.shipped(oldest[0])
    assert ([len(call.requests) for call in calls], counted(calls)) == ([12, 11, 6], (1, 1))
    assert (spool.bytes, Spool(tmp_path, 10**6).tallies) == (0, {"a": 9})


def test_a_damaged_batch_in_a_backlog_goes_alone(tmp_path):
    spool = Spool(tmp_path, 10**6)
    for number in range(3):
        spool.add(records(number, requests=1), {}, 0)
    path = tmp_path / files.name_of(2)
    path.write_bytes(path.read_bytes()[:-50])
    entries, body = spool.oldest()
    assert ids_in(body) == ["0-0"]
    spool.shipped(entries)
    spool.refused(spool.oldest()[0])
    assert ids_in(spool.oldest()[1]) == ["2-0"]


def test_what_is_in_flight_is_sent_again_unchanged_whatever_happens_meanwhile(tmp_path):
    spool = Spool(tmp_path, 40 * BLOCK)
    for number in range(3):
        spool.add(records(number), {}, next(TIMES), ClockSetting("boot", booted_ns=number * 10**9))
    _, body = spool.oldest(ClockSetting("boot", 70 * 10**9))
    assert [row.end_ns for row in codec.unpack(body).records.requests[::3]] == [s * 10**9 + 2 for s in (70, 69, 68)]
    spool = Spool(tmp_path, 40 * BLOCK)
    for number in range(3, 60):
        spool.add(records(number), {}, next(TIMES))
    assert spool.oldest(ClockSetting("boot", 75 * 10**9))[1] == body


@pytest.mark.parametrize(
    ("then", "shift_s"),
    [
        (ClockSetting("this", 100 * 10**9), 900),  # The host's clock has been set since.
        (ClockSetting("this", 1000 * 10**9 + 5000), 0),  # An earlier agent's reading of the same clock.
        (ClockSetting("earlier", 100 * 10**9), 70),
        (ClockSetting("earlier", 100 * 10**9, ahead_of_host_ns=69 * 10**9), 0),
    ],
)
def test_how_far_an_unchecked_batch_moves(then, shift_s):
    assert then.shift_to(ClockSetting("this", 1000 * 10**9, ahead_of_host_ns=70 * 10**9)) == shift_s * 10**9


def test_a_shift_moves_every_instant_and_no_length():
    lengths = {"step_ns", "collective_ns", "sampled_collective_ns", "cpu_ns", "process_cpu_ns", "runqueue_wait_ns"}
    stays = lengths | {"throttled_ns", "max_gap_ns", "client_wait_ns", "host_ns"}
    stays.add("prefill_row_ns")  # The key of a row from another host.
    for name, table in TABLES.items():
        names = [field.name for field in dataclasses.fields(table.row)]
        row = table.row(*([1] if each == "chunk_ns" else 1 for each in names))
        [moved] = getattr(shifted(Records(**{name: [row]}), 5), name)
        changed = {each for each in names if getattr(moved, each) != getattr(row, each)}
        assert changed == {each for each in names if each.endswith("_ns")} - stays


class Crash(BaseException):
    pass


ACTIONS = st.sampled_from(["add"] * 6 + ["ship", "refuse", "fill", "free", "restart", "crash in add"])
WITH_BACKLOGS = st.sampled_from(["add"] * 3 + ["ship", "restart", "lose the answer", "crash in shipped", "split"])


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
            elif action != "restart" and (oldest := oldest_alone(spool)):
                if action == "ship":
                    sent.append(codec.unpack(oldest[1]).records)
                (spool.shipped if action == "ship" else spool.refused)(oldest[0])
            if action in ("restart", "crash in add"):
                spool = Spool(folder, blocks * BLOCK)
                uncounted = ended - spool.tallies.get("a", 0)
        sent += drain(spool)
    ids = [request.id for batch in sent for request in batch.requests]
    assert len(ids) == len(set(ids)) == ended - counted(sent)[1]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(WITH_BACKLOGS, min_size=20, max_size=40), st.integers(16, 28))
def test_each_request_of_a_merged_backlog_is_stored_or_counted_once(actions, blocks):
    """The collector's clock seems another at each call, so a row that is shifted anew would be stored twice."""
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        folder, numbers, requests, drops = Path(scratch), itertools.count(), set(), set()
        patch.setattr(queue, "write_whole", Path.write_bytes)
        spool = Spool(folder, blocks * BLOCK)

        def store():
            entries, body = spool.oldest(ClockSetting("boot", next(TIMES) * 1000))
            sent = codec.unpack(body).records
            requests.update((row.end_ns, row.id) for row in sent.requests)
            drops.update(map(dataclasses.astuple, sent.drops))
            return entries

        for action in actions:
            if action == "add":
                for _ in range(4):
                    spool.add(records(next(numbers)), {}, next(TIMES), ClockSetting("boot", 0))
            elif action != "restart" and not spool.is_empty:
                entries = store()
                if action == "split":
                    spool.split(entries)
                elif action != "lose the answer":
                    with pytest.MonkeyPatch.context() as crash, contextlib.suppress(Crash):
                        crash.setattr(spool, "_unlink", spool._unlink if action == "ship" else crash_if_any)
                        spool.shipped(entries)
            if action in ("restart", "crash in shipped"):
                spool = Spool(folder, blocks * BLOCK)
        while not spool.is_empty:
            spool.shipped(store())
    assert len(requests) + sum(Drop(*drop).requests for drop in drops) == 3 * next(numbers)


def crash_if_any(names):
    if names:
        raise Crash
