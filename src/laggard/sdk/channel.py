"""A bounded queue, and the thread that hands it to the agent a few events at a time."""

import array
import atexit
import contextlib
import json
import os
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import repeat, starmap
from operator import itemgetter
from typing import Any

from laggard.records import wire
from laggard.sdk.encoding import line_of
from laggard.sdk.process import goodbye, lineage

MAX_EVENTS = 8192
MAX_DETAIL = 4096  # Steps stop being queued first, which leaves room for requests.
PIECE = 32  # Encoding holds the GIL; this many events hold it for up to about 0.1 ms.
FLUSH_S = 0.2  # Waking the thread costs as much as recording several steps.
CROWDED = 1024  # A queue this long wakes it early.
FULL_SOCKET_S = 0.05
RECONNECT_S = 0.5
EXIT_WAIT_S = 0.5
LAST_TRIES = 7  # Within that wait. The requests that end as an engine stops can be more than the socket holds.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_kind = itemgetter(0)


def warn(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"laggard: {message}\n".encode())


class Channel:
    def __init__(self, path: str | None) -> None:
        self._path = path
        self.on = bool(path)
        self.facts: dict[str, Any] = {}
        self._origin: dict[str, Any] = {}  # A fork keeps it, and so stays in its parent's engine.
        self._reset()
        if path:
            own = lineage()
            family, run = os.environ.get(wire.FAMILY_ENV) or own[0], os.environ.get(wire.RUN_ENV, "")
            self._origin = {"lineage": own, "family": family[:64], "run": run[:64]}
            alive = weakref.ref(self)
            os.register_at_fork(after_in_child=partial(_call_if_alive, alive, "_after_fork"))
            atexit.register(_call_if_alive, alive, "_at_exit")

    def _reset(self) -> None:
        self.dropped = 0
        self.last_error: Exception | None = None
        self._queue: deque[wire.Pair] = deque()
        self.opening: dict[int, Callable[[], tuple[Any, ...]]] = {}  # By key: what gives an `Opened` that is due.
        self.before_line: Callable[[], None] | None = None  # Queues what has come due with time alone.
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._asleep = threading.Lock()  # Releasing it wakes the thread. Unlike an `Event`'s `set`, that cannot block.
        self._closing = False
        self._socket: socket.socket | None = None
        self._claim: int | None = None  # A file descriptor, which keeps other engines from this one's name.
        self._retry_at = 0.0
        self._unsent = self._heard = b""
        self._told_facts: dict[str, Any] | None = None
        self._told_dropped = self._sent = self._safe = 0  # The last two count events, as in `wire.Reply`.
        self._warned = self._lost_ends = False
        self._name = os.urandom(6).hex()
        self._ends_sent = self._ends_dropped = self._ends_safe = 0  # Finished requests, for `wire.Tally`.
        self._told_ends_dropped: int | None = None

    def put(self, event: tuple[Any, ...], limit: int = MAX_EVENTS) -> bool:
        return self.put_pair(wire.pair(event), limit)

    def put_pair(self, pair: wire.Pair, limit: int = MAX_EVENTS) -> bool:
        if (length := len(self._queue)) >= limit:
            self._count_dropped(pair[0] == "end")
            return False
        self._queue.append(pair)
        if length == CROWDED or self._thread is None:
            self._wake()
        return True

    def announce(self, key: int, opened: Callable[[], tuple[Any, ...]]) -> None:
        """`opened` is called when it is sent, so that it says the latest, and never if the request ends first."""
        if (length := len(self._queue) + len(self.opening)) >= MAX_DETAIL:
            self.dropped += 1
            return
        self.opening[key] = opened
        if length == CROWDED or self._thread is None:
            self._wake()

    @property
    def has_room(self) -> bool:
        return len(self._queue) < MAX_DETAIL

    def failed(self, error: Exception, ended: bool = False) -> None:
        """A fault in recording costs the record, never the engine."""
        self._count_dropped(ended)
        if self.last_error is None:
            self.note_not_visible(f"The recorder failed on some records with {type(error).__name__}.")
        self.last_error = error.with_traceback(None)

    def _count_dropped(self, is_end: bool) -> None:
        if is_end:
            self._ends_dropped += 1
            self._lost_ends = True
        self.dropped += 1

    def describe(self, **facts: Any) -> None:
        self.facts = {**self.facts, **facts}

    def note_not_visible(self, sentence: str) -> None:
        known = self.facts.get("not_visible", [])
        if sentence not in known:
            self.describe(not_visible=[*known, sentence])

    def start(self) -> None:
        # Never waits for the lock: a garbage collection can re-enter here on the thread that holds it.
        if self._path and self._starting.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):
                thread = threading.Thread(target=self._run, name="laggard-recorder", daemon=True)
                thread.start()
                self._thread = thread

    def _wake(self) -> None:
        if self._thread is None:
            self.start()
        with contextlib.suppress(RuntimeError):
            self._asleep.release()

    def close(self, at_exit: bool = False) -> None:
        if not self._closing and "goodbye" not in self.facts:
            with contextlib.suppress(Exception):
                self.describe(goodbye=goodbye(at_exit))
        self.on, self._closing = False, True
        if self._thread:
            self._wake()
            self._thread.join(EXIT_WAIT_S)

    def _at_exit(self) -> None:
        self.close(at_exit=True)

    def _after_fork(self) -> None:
        if self._socket:
            self._socket.close()
        self._hold_claim(None)
        self._reset()

    def _run(self) -> None:
        last_tries = LAST_TRIES
        while True:
            last = self._closing
            try:
                self._flush(reconnect=last or time.monotonic() >= self._retry_at)
            except Exception:
                self._disconnect()
            if last and self._unsent and (last_tries := last_tries - 1):
                time.sleep(FULL_SOCKET_S)
                continue
            if last:
                if self._queue and not self._warned:
                    warn(f"the agent at {self._path} did not take the last {len(self._queue):,} records")
                self._hold_claim(None)
                return self._disconnect()
            if not self.has_room and not self._warned:
                self._warned = True
                warn(f"the agent at {self._path} is not taking records; they are dropped and counted until it does")
            # All the host's recorders wake together, so the agent hears of a step and its ranks at once.
            self._asleep.acquire(timeout=FULL_SOCKET_S if self._unsent else FLUSH_S - time.monotonic() % FLUSH_S)

    def _flush(self, reconnect: bool) -> None:
        if self._socket is None:
            if not reconnect:
                return
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
            self._socket.setblocking(False)
            self._socket.connect(self._path or "")
        self._listen(self._socket)
        with contextlib.suppress(BlockingIOError):
            while unsent := self._unsent or self._next_line():
                self._unsent = unsent
                self._unsent = unsent[self._socket.send(unsent, _NO_SIGPIPE) :]

    def _listen(self, connection: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := self._receive(connection):
                *lines, self._heard = (self._heard[:1024] + data).split(b"\n")
                if lines:
                    reply = wire.Reply(*json.loads(lines[-1])[: len(wire.Reply._fields)])
                    self.on, self._safe = reply.on and not self._closing, reply.safe
                    self._ends_safe = max(self._ends_safe, reply.requests)
                    self._remember_name(reply)
            raise ConnectionResetError

    def _receive(self, connection: socket.socket) -> bytes:
        files = array.array("i")
        data, ancillary, _, _ = connection.recvmsg(4096, socket.CMSG_LEN(files.itemsize), _CLOSE_ON_EXEC)
        for level, kind, content in ancillary:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                files.frombytes(content)
        for claim in files:
            self._hold_claim(claim)
        return data

    def _remember_name(self, reply: wire.Reply) -> None:
        """For the next agent, should this one be started again."""
        if reply.replica:
            self._origin = {**self._origin, "named": reply.replica, "left_behind": reply.left_behind}
        if reply.left_behind:
            self._hold_claim(None)

    def _hold_claim(self, claim: int | None) -> None:
        earlier, self._claim = self._claim, claim
        if earlier is not None:
            with contextlib.suppress(OSError):
                os.close(earlier)

    def _next_line(self) -> bytes:
        if self.before_line:
            self.before_line()
        pairs = self._openings() if self.opening else []  # First, or one could follow its request's end.
        pairs += starmap(self._queue.popleft, repeat((), min(PIECE, len(self._queue))))
        self._sent += len(pairs)
        ends = list(map(_kind, pairs)).count("end")
        if self._told_ends_dropped != (ends_dropped := self._ends_dropped):
            self._told_ends_dropped = ends_dropped
            pairs.insert(0, wire.pair(wire.Tally(self._name, self._ends_sent + ends_dropped, self._ends_safe)))
        self._ends_sent += ends
        if (unreported := self.dropped - self._told_dropped) > 0:
            pairs.insert(0, wire.pair(wire.Dropped(unreported, self._lost_ends)))
            self._lost_ends = False
            self._told_dropped += unreported
            self._sent += unreported
        if self._told_facts is not self.facts:
            self._told_facts = self.facts
            pairs.insert(0, wire.pair(wire.Hello(wire.VERSION, {**self._told_facts, "origin": self._origin})))
        if not pairs:
            return b""
        try:
            return line_of(pairs)
        except Exception:
            self._told_ends_dropped = None
            return b"".join(map(_line_or_count, pairs))

    def _openings(self) -> list[wire.Pair]:
        pairs: list[wire.Pair] = []
        for _ in range(min(PIECE, len(self.opening))):
            try:
                _key, opened = self.opening.popitem()
            except KeyError:  # The rest have just ended.
                break
            try:
                pairs.append(("open", opened()))
            except Exception as error:
                self.failed(error)
        return pairs

    def _disconnect(self) -> None:
        """What the agent had not yet called safe may have died with it, so it counts as dropped."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.close()
        if not self._closing:
            self.dropped += max(0, self._sent - self._safe)
        self._socket = self._told_facts = self._told_ends_dropped = None
        self._unsent = self._heard = b""
        self._sent = self._safe = 0
        self._retry_at = time.monotonic() + RECONNECT_S


def _line_or_count(pair: wire.Pair) -> bytes:
    try:
        return wire.line_of_pairs([pair])
    except Exception:
        return wire.line([wire.Dropped(1, pair[0] == "end")])


def _call_if_alive(channel: "weakref.ref[Channel]", method: str) -> None:
    if alive := channel():
        getattr(alive, method)()
