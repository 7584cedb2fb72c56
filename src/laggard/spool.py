"""Batches on disk, oldest first, up to a size."""

import os
import re
import threading
from collections import deque
from pathlib import Path
from typing import NamedTuple

_NAME = re.compile(r"(\d+)-(\d+)\.batch")
_BLOCK = 4096  # A small file still takes a block of the disk.


class Entry(NamedTuple):
    number: int
    rows: int
    size: int
    path: Path


class Spool:
    """One thread may add while another takes. A file appears whole or not at all."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._lock = threading.Lock()
        folder.mkdir(exist_ok=True)
        found = [(_NAME.fullmatch(path.name), path) for path in folder.iterdir()]
        entries = [
            Entry(int(name[1]), int(name[2]), _on_disk(path.stat().st_size), path) for name, path in found if name
        ]
        self._entries = deque(sorted(entries))
        self.next_number = self._entries[-1].number + 1 if entries else 1
        self.bytes = sum(entry.size for entry in entries)

    def add(self, data: bytes, rows: int) -> int:
        """Returns how many rows were given up: the oldest to make room, or these if the disk refuses them."""
        number, self.next_number = self.next_number, self.next_number + 1
        path, draft = self._folder / f"{number:012d}-{rows}.batch", self._folder / "draft"
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.rename(path)
        except OSError:
            return rows
        dropped = 0
        with self._lock:
            self._entries.append(Entry(number, rows, _on_disk(len(data)), path))
            self.bytes += self._entries[-1].size
            while self.bytes > self._max_bytes:
                dropped += self._pop().rows
        return dropped

    def oldest(self) -> Entry | None:
        with self._lock:
            return self._entries[0] if self._entries else None

    def remove(self, entry: Entry) -> bool:
        """False if it had already been given up to make room."""
        with self._lock:
            if present := bool(self._entries) and self._entries[0] == entry:
                self._pop()
            return present

    def _pop(self) -> Entry:
        entry = self._entries.popleft()
        self.bytes -= entry.size
        entry.path.unlink(missing_ok=True)
        return entry


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
