"""Plays one lap of made-up traffic for ever and as many replicas, by rewriting its packed bytes, which is cheap."""

import re
import zlib
from collections.abc import Iterable

import numpy as np

from benchmarks import traffic
from laggard.runtime import codec

LAP_S = 20
_ORIGIN_NS = 0x1800_0080_0000_0000  # Every time of the lap then begins with the same three bytes.
_SENDER, _NUMBER = "agent-0000", 1 << 31
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


class Lap:
    def __init__(self, seed: int, rate: int) -> None:
        self.replica = traffic.Replica(seed, LAP_S, _ORIGIN_NS, rate)
        self.seconds = [_Second(self.replica, rows) for rows in self.replica.batches()]

    def batch(self, number: int, replica: int, replicas: int, start_ns: int, tenants: int) -> bytes:
        """Each request has an id of its own, and the next of that many tenants."""
        lap, second = divmod(number, LAP_S)
        places = self.seconds[second]
        body = places.body.copy()
        _put(body, places.times_at, places.times + (start_ns + lap * LAP_S * 10**9), 8)
        _put(body, places.steps_at, places.steps + lap * self.replica.steps, 4)
        _put(body, places.number_at, np.array([number]), 4)
        _put_hex(body, places.names_at, np.array([replica]), 4)
        serials, of_tenants = (
            (each + (lap + 2) * self.replica.requests) * replicas + replica
            for each in (places.serials, places.tenants_serials)
        )
        scattered = serials.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        _put_hex(body, places.ids_at, scattered, 16)
        _put_hex(body, places.ids_at[places.of_engine] + 17, (scattered * scattered)[places.of_engine] >> 32, 8)
        _put_hex(body, places.tenants_at, of_tenants % tenants, 16)
        return zlib.compress(body, 1)


class _Second:
    """A batch's bytes, and where in them the things that change are."""

    def __init__(self, replica: traffic.Replica, rows: traffic.Records) -> None:
        body = zlib.decompress(codec.pack(codec.Batch(_SENDER, _NUMBER, rows)))
        self.body = np.frombuffer(body, np.uint8)

        def after(pattern: bytes) -> np.ndarray:
            return np.array([found.end() for found in re.finditer(pattern, body)], int)

        def serials(ids: Iterable[str]) -> np.ndarray:
            return np.array([lap * replica.requests + index for lap, index in map(replica.named.get, ids)])

        self.times_at = after(b"\xcf(?=\x18\0\0)")
        numbers = re.finditer(b"\xa4step\xdc..((?:\xce....)+)", body, re.DOTALL)
        self.steps_at = np.concatenate([np.arange(found.start(1) + 1, found.end(), 5) for found in numbers])
        self.times = np.array([int.from_bytes(body[at : at + 8]) - _ORIGIN_NS for at in self.times_at.tolist()])
        self.steps = np.array([int.from_bytes(body[at : at + 4]) for at in self.steps_at.tolist()])
        self.number_at = after(b"\xa6number\xce")
        self.names_at = after("|".join((_SENDER, replica.name, replica.scheduler, *replica.gpus)).encode()) - 4
        ids = list(re.finditer(rb"(chatcmpl-([0-9a-f]{16}))(-[0-9a-f]{8})?", body))
        self.ids_at = np.array([found.start(2) for found in ids])
        self.of_engine = np.array([bool(found[3]) for found in ids])
        self.serials = serials(found[1].decode() for found in ids)
        self.tenants_at = after(b"tenant-(?=[0-9a-f]{16})")
        self.tenants_serials = serials(row.id for row in (*rows.requests, *rows.running))


def _put(body: np.ndarray, at: np.ndarray, values: np.ndarray, width: int) -> None:
    body[at[:, None] + np.arange(width)] = values.astype(f">u{width}").view(np.uint8).reshape(-1, width)


def _put_hex(body: np.ndarray, at: np.ndarray, values: np.ndarray, digits: int) -> None:
    shifts = np.arange(4 * digits - 4, -1, -4, dtype=np.uint64)
    body[at[:, None] + np.arange(digits)] = _HEX[(values.astype(np.uint64)[:, None] >> shifts) & 15]
