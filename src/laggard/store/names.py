"""Bounds the names that the rollups and `seen` hold. Traffic chooses them, and may never choose the same twice."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from laggard.records.selection import NAMES

MAX_NAMES = 1000  # Of each key.
MAX_REPLICAS = 10_000
MAX_LABEL_KEYS = 64
TURN_S = 3600


class _Places:
    """A name keeps its place until it goes unused for a whole turn."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: set[str] = set()
        self._used: set[str] = set()

    def refused(self, counts: Counter[str]) -> set[str]:
        """The busiest get the free places."""
        new = [name for name, _ in counts.most_common() if name and name not in self._held]
        free = self._limit - len(self._held)
        self._held.update(new[:free])
        self._used.update(name for name in counts if name in self._held)
        return set(new[free:])

    def turn(self) -> set[str]:
        """Returns the names that lost their place."""
        unused = self._held - self._used
        self._held, self._used = self._used, set()
        return unused


class NameLimiter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._turned_s = clock, clock()
        self._label_keys = _Places(MAX_LABEL_KEYS)
        self._places: dict[str, _Places] = {}
        self._lock = threading.Lock()

    def marked(self, requests: Any) -> Any:
        """An Arrow table of requests, with the column `unlisted` if any of their names got no place."""
        with self._lock:
            self._turn()
            refused = {key: self._refused(key, _counts(requests[key])) for key in NAMES}
            labels = self._refused_labels(requests["labels"].combine_chunks())
        if not labels and not any(refused.values()):
            return requests
        unlisted: list[list[str]] = [[] for _ in range(len(requests))]
        for key in filter(refused.get, NAMES):
            for keys, name in zip(unlisted, requests[key].to_pylist(), strict=True):
                if name in refused[key]:
                    keys.append(key)
        if labels:
            for keys, pairs in zip(unlisted, requests["labels"].to_pylist(), strict=True):
                keys += [f"label.{key}" for key, value in pairs if (key, value) in labels]
        return requests.append_column("unlisted", pa.array(unlisted, pa.list_(pa.string())))

    def _turn(self) -> None:
        if self._clock() - self._turned_s >= TURN_S:
            self._turned_s = self._clock()
            for key in self._label_keys.turn():
                self._places.pop(f"label.{key}", None)
            for places in self._places.values():
                places.turn()

    def _refused(self, key: str, counts: Counter[str]) -> set[str]:
        return self._places.setdefault(key, _Places(MAX_REPLICAS if key == "replica" else MAX_NAMES)).refused(counts)

    def _refused_labels(self, labels: Any) -> set[tuple[str, str]]:
        if not len(labels.keys):
            return set()
        by_key: dict[str, Counter[str]] = {}
        pairs = pa.table({"key": labels.keys, "value": labels.items}).group_by(["key", "value"], use_threads=False)
        counted = pairs.aggregate([([], "count_all")]).to_pydict()
        for key, value, count in zip(counted["key"], counted["value"], counted["count_all"], strict=True):
            by_key.setdefault(key, Counter())[value] = count
        no_place = self._label_keys.refused(Counter({key: counts.total() for key, counts in by_key.items()}))
        return {
            (key, value)
            for key, counts in by_key.items()
            for value in (counts if key in no_place else self._refused(f"label.{key}", counts))
        }


def _counts(column: Any) -> Counter[str]:
    names, counts = pc.value_counts(column).flatten()
    return Counter(dict(zip(names.to_pylist(), counts.to_pylist(), strict=True)))
