"""Writes the batches that several agents send at about the same time as one, for the embedded store.

An insert costs about the same for 20 rows as for 2,000, so this is several times cheaper. A group has a token of its
own, and so must be repeated as it was: its batches are on disk before its first insert and until its last. The numbers
of those that were grouped are kept too, so that a resend is answered and not written. That takes one writer, which
collectors on a shared server are not.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from laggard.codec import Batch
from laggard.errors import LaggardError
from laggard.folders import write_whole
from laggard.records.rows import Records
from laggard.store.database import StoreError

GROUPS_VERSION = 1
EVERY_S = 0.45  # An agent sends a batch a second and one at a time, so it must be answered well within that.
MAX_GATHER_S, LULL_S = 0.3, 0.06
MAX_REQUESTS = 6000  # A group is repeated until it is stored, so it must fit the store's least memory.
MAX_SENDERS = 2000
MAX_RUNS = 16  # Of each sender's numbers.

Stored = dict[str, int]
Take = Callable[[Batch, bool], Stored]
Kept = TypeVar("Kept", "_Unfinished", "_Grouped")

log = logging.getLogger(__name__)


class _Unfinished(msgspec.Struct):
    name: str = ""
    batches: list[bytes] = []
    version: int = GROUPS_VERSION


class _Grouped(msgspec.Struct):
    runs: dict[str, list[list[int]]] = {}  # By sender: the first and last of numbers in a row.
    version: int = GROUPS_VERSION


@dataclass
class _Waiting:
    batch: Batch
    packed: bytes
    again: bool
    stored: Future[Stored] = field(default_factory=Future)


class Groups:
    def __init__(self, folder: Path, take: Take, unpack: Callable[[bytes], Batch]) -> None:
        self._folder, self._take, self._unpack = folder, take, unpack
        self._unfinished, self._grouped = self._read("unfinished", _Unfinished), self._read("grouped", _Grouped)
        for draft in folder.glob(".*"):
            draft.unlink()
        self._highest: dict[str, int] = {}  # Of the numbers that each sender has tried since the start.
        self._waiting: list[_Waiting] = []
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="groups")
        self._thread.start()

    def submit(self, batch: Batch, packed: bytes, again: bool) -> Future[Stored]:
        waiting = _Waiting(batch, packed, again)
        waiting.stored.set_running_or_notify_cancel()
        with self._changed:
            self._waiting.append(waiting)
            self._changed.notify()
        return waiting.stored

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        self._answer([])
        next_s, senders, overran, left_over = 0.0, set[str](), False, False

        def is_hurried() -> bool:
            """A sender that is back so soon has a spool or a file to get through."""
            return self._closed or left_over or any(each.batch.sender in senders for each in self._waiting)

        while True:
            with self._changed:
                self._changed.wait_for(is_hurried, next_s - time.monotonic())
                self._changed.wait_for(lambda: self._closed or self._waiting)
                # After a long write, those just answered come straight back. Without them groups stay half full.
                until_s = time.monotonic() + MAX_GATHER_S * overran
                while time.monotonic() < until_s and self._changed.wait(LULL_S):
                    pass
                if self._closed:
                    return
                sizes = accumulate(len(each.batch.records.requests) for each in self._waiting)
                count = max(1, sum(size <= MAX_REQUESTS for size in sizes))
                waiting, self._waiting = self._waiting[:count], self._waiting[count:]
                left_over = bool(self._waiting)
            next_s, senders = time.monotonic() + EVERY_S, {each.batch.sender for each in waiting}
            self._answer(waiting)
            overran = len(senders) > 1 and time.monotonic() > next_s - MAX_GATHER_S / 2
            del waiting

    def _answer(self, waiting: list[_Waiting]) -> None:
        try:
            if self._unfinished.batches:
                self._finish(list(map(self._unpack, self._unfinished.batches)), again=True)
            together = [each for each in waiting if self._is_first_try(each)]
            if len(together) > 1:
                unfinished = _Unfinished(f"group-{os.urandom(8).hex()}", [each.packed for each in together])
                try:
                    self._write("unfinished", unfinished)
                finally:  # A write that failed may yet be found after a crash.
                    self._unfinished = unfinished if (self._folder / "unfinished").exists() else _Unfinished()
                self._finish([each.batch for each in together], again=False)
        except Exception as error:
            for each in waiting:
                each.stored.set_exception(error)
            return
        for each in sorted(waiting, key=lambda each: not self._was_grouped(each.batch)):
            try:
                each.stored.set_result(self._store_alone(each))
            except Exception as error:
                each.stored.set_exception(error)

    def _store_alone(self, waiting: _Waiting) -> Stored:
        if self._was_grouped(waiting.batch):
            return {name: len(rows) for name, rows in waiting.batch.records.tables() if rows}
        return self._take(waiting.batch, waiting.again)

    def _is_first_try(self, waiting: _Waiting) -> bool:
        """An earlier try may have been written under the batch's own token, and an older agent does not say so."""
        batch = waiting.batch
        highest = self._highest.get(batch.sender, batch.number)
        _keep_as_latest(self._highest, batch.sender, max(highest, batch.number))
        return batch.number > highest and not (waiting.again or batch.imported or self._was_grouped(batch))

    def _was_grouped(self, batch: Batch) -> bool:
        runs = () if batch.imported else self._grouped.runs.get(batch.sender, ())
        return any(first <= batch.number <= last for first, last in runs)

    def _finish(self, batches: list[Batch], again: bool) -> None:
        group = Batch(self._unfinished.name, 0, Records())
        for batch in batches:
            for name, rows in batch.records.tables():
                getattr(group.records, name).extend(rows)
        try:
            self._take(group, again)
        except StoreError:
            raise
        except Exception:
            log.exception("could not store %d batches as one, so each is compared with what is stored", len(batches))
            for batch in batches:
                self._take(replace(batch, imported=True), True)
        for batch in (each for each in batches if not self._was_grouped(each)):
            runs = self._grouped.runs.get(batch.sender, [])
            if runs and runs[-1][1] + 1 == batch.number:
                runs[-1][1] = batch.number
            else:
                runs.append([batch.number, batch.number])
            _keep_as_latest(self._grouped.runs, batch.sender, runs[-MAX_RUNS:])
        self._write("grouped", self._grouped)
        (self._folder / "unfinished").unlink(missing_ok=True)
        self._unfinished = _Unfinished()

    def _read(self, name: str, kind: type[Kept]) -> Kept:
        path = self._folder / name
        try:
            kept = msgspec.msgpack.decode(path.read_bytes(), type=kind)
        except FileNotFoundError:
            return kind()
        except ValueError as error:
            raise LaggardError(f"{path} is damaged ({error}); delete it, and a few batches may count twice") from None
        if kept.version > GROUPS_VERSION:
            raise LaggardError(f"{path} was written by a newer Laggard; upgrade this one")
        return kept

    def _write(self, name: str, kept: _Unfinished | _Grouped) -> None:
        try:
            write_whole(self._folder / name, msgspec.msgpack.encode(kept))
            descriptor = os.open(self._folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise StoreError(f"cannot write in {self._folder} ({error.strerror}); check that it has room") from error


def _keep_as_latest(by_sender: dict[str, Any], sender: str, value: object) -> None:
    by_sender.pop(sender, None)
    by_sender[sender] = value
    if len(by_sender) > MAX_SENDERS:
        del by_sender[next(iter(by_sender))]
