"""The Unix socket that recorders connect to."""

import contextlib
import select
import selectors
import socket
import struct
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import msgspec

from laggard.agent.join import Join
from laggard.agent.source import Source
from laggard.errors import LaggardError
from laggard.records import wire
from laggard.records.rows import Process

MAX_CONNECTIONS = 512
MIN_GATHER_S = 0.01
GATHER_BYTES = 96 << 10  # A socket holds about twice as much.

_PAIRS = [
    msgspec.defstruct(kind, [("event", event)], tag=kind, array_like=True, gc=False)
    for kind, event in wire.EVENTS.items()
]
_decode_whole = msgspec.json.Decoder(types.GenericAlias(list, reduce(or_, _PAIRS))).decode
_decode_line = msgspec.json.Decoder(list[tuple[str, msgspec.Raw]]).decode
_DECODERS = {kind: msgspec.json.Decoder(event).decode for kind, event in wire.EVENTS.items()}


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    source: Source
    buffer: bytearray = field(default_factory=bytearray)
    skipping: bool = False  # Inside a line that is too long.
    received: int = 0
    settled: int = 0  # Received a heartbeat ago, so out of the join by the next.
    safe: int = 0
    safe_requests: int = 0
    claim: object = None  # The last that it was sent.


class Listener:
    def __init__(
        self, path: Path, join: Join, new_process: Callable[[int], Process], switch: Callable[[bool | None], bool]
    ) -> None:
        """`switch` turns recording on or off, or leaves it for None, and says how it stands."""
        self._path, self._join, self._new_process, self._switch = path, join, new_process, switch
        self._server = _bind(path)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._connections: set[_Connection] = set()
        self._last_bytes = 0  # The most that one connection gave in the last poll.
        self._polled_at, self._gather_s = time.monotonic(), 0.0
        self._room = bytearray(1 << 18)

    def poll(self, timeout_s: float) -> bool:
        """Whether anything had arrived. Waking costs more than reading, so events are left to gather."""
        if gather_s := min(timeout_s, self._gather_s):
            time.sleep(gather_s)
        ready, self._last_bytes = self._selector.select(0 if gather_s else timeout_s), 0
        for key, _ in ready:
            if key.data is None:
                self._accept()
            elif key.data in self._connections:
                self._read(key.data)
        now = time.monotonic()
        # Wait as long as the busiest takes to send GATHER_BYTES. One that sent more may have filled its socket.
        share = self._last_bytes / GATHER_BYTES
        self._gather_s = 0 if share >= 1 else max(now - self._polled_at, MIN_GATHER_S) / max(share, 0.01)
        self._polled_at = now
        return bool(ready)

    def acknowledge(self, tallies: Mapping[str, int], everything: bool = False) -> None:
        """Call it after each batch is spooled."""
        for connection in self._connections:
            connection.safe = connection.received if everything else connection.settled
            connection.settled = connection.received
            connection.safe_requests = tallies.get(connection.source.recorder, 0)
            self._reply(connection)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._selector.close()
        self._server.close()
        for connection in self._connections:
            connection.socket.close()

    def _accept(self) -> None:
        try:
            peer, _ = self._server.accept()
        except OSError:
            return
        self._finish_closed()
        if len(self._connections) >= MAX_CONNECTIONS:
            peer.close()
            return
        peer.setblocking(False)
        connection = _Connection(peer, Source(self._new_process(_peer_pid(peer))))
        self._connections.add(connection)
        self._selector.register(peer, selectors.EVENT_READ, connection)
        self._last_bytes = GATHER_BYTES  # Its first words are read at once, and the next peer is let in.

    def _finish_closed(self) -> None:
        """Reads closed connections to their end, so that a restarted engine does not seem to run twice."""
        by_file, poll = {each.socket.fileno(): each for each in self._connections}, select.poll()
        for file in by_file:
            poll.register(file, select.POLLHUP)
        for file, events in poll.poll(0):
            while events & select.POLLHUP and by_file[file] in self._connections:
                self._read(by_file[file])

    def _read(self, connection: _Connection) -> None:
        try:
            size = connection.socket.recv_into(self._room)
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if not size:
            self._closed(connection)
            return
        connection.buffer += memoryview(self._room)[:size]
        self._last_bytes = max(self._last_bytes, size)
        if self._room.find(b"\n", 0, size) >= 0:
            *lines, connection.buffer = connection.buffer.split(b"\n")
            for line in lines[1:] if connection.skipping else lines:
                self._take_line(connection, line)
            connection.skipping = False
        if len(connection.buffer) > wire.MAX_LINE_BYTES:
            self._join.unreadable(connection.source, not connection.skipping)
            connection.buffer, connection.skipping = bytearray(), True

    def _take_line(self, connection: _Connection, line: bytearray) -> None:
        try:
            events: Iterable[Any] = [pair.event for pair in _decode_whole(line)]  # Nearly every line is sound.
        except (ValueError, RecursionError):
            events = self._sound_events(connection, line)
        take, source = self._join.take, connection.source
        for event in events:
            kind = type(event)
            try:
                if kind is wire.Switch:
                    self._switch(event.on)
                    for each in self._connections:
                        self._reply(each)
                    continue
                take(source, event)
                if kind is wire.Hello:
                    self._reply(connection)
                elif kind is not wire.Tally:
                    connection.received += event.events if kind is wire.Dropped else 1
            except (KeyError, ValueError, OverflowError, RecursionError):
                self._unreadable(connection, kind is wire.Ended)

    def _sound_events(self, connection: _Connection, line: bytearray) -> Iterator[Any]:
        """Yields the events that can be decoded, and counts the others as unreadable."""
        try:
            pairs = _decode_line(line)
        except (ValueError, RecursionError):
            self._join.unreadable(connection.source, 1)
            return
        for kind, fields in pairs:
            try:
                yield _DECODERS[kind](fields)
            except (KeyError, ValueError, RecursionError):
                self._unreadable(connection, kind == "end")

    def _unreadable(self, connection: _Connection, is_end: bool) -> None:
        connection.received += 1
        self._join.unreadable(connection.source, 1, is_end)

    def _reply(self, connection: _Connection) -> None:
        # A frozen process reads nothing; it will get a later reply.
        source, on = connection.source, self._switch(None)
        reply = wire.Reply(on, connection.safe, connection.safe_requests, source.process.replica, source.left_behind)
        line, claim = msgspec.json.encode(reply) + b"\n", self._join.names.claim_of(source)
        with contextlib.suppress(OSError):
            if claim and claim is not connection.claim:
                connection.claim = claim
                socket.send_fds(connection.socket, [line], [claim.fileno()])
            else:
                connection.socket.send(line)

    def _closed(self, connection: _Connection) -> None:
        self._join.unreadable(connection.source, bool(connection.buffer) and not connection.skipping)
        self._selector.unregister(connection.socket)
        connection.socket.close()
        self._connections.discard(connection)
        self._join.closed(connection.source)
        for each in self._connections:
            if each.source.left_behind:
                self._reply(each)  # At once, so that the name is free by the time that the server is back.


def _bind(path: Path) -> socket.socket:
    server = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(1)
                if probe.connect_ex(str(path)) == 0:
                    raise OSError("another agent listens there")
            path.unlink()
        server.bind(str(path))
        path.chmod(0o660)
    except OSError as error:
        server.close()
        raise LaggardError(f"cannot listen on {path} ({error.strerror or error}); give another --socket") from None
    server.listen(128)
    server.setblocking(False)
    return server


def _peer_pid(peer: socket.socket) -> int:
    """As this process's namespace numbers it; 0 if it cannot see the peer."""
    if not hasattr(socket, "SO_PEERCRED"):
        return 0
    credentials = struct.Struct("3i")
    return int(credentials.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))[0])
