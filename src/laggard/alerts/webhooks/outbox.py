"""Delivers alerts to each receiver in order, with retries, and across a restart."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from laggard.alerts.webhooks.post import FORMATS, RESEND_S, Attempt, message_id, post
from laggard.errors import LaggardError
from laggard.records.alerts import Alert, Delivery
from laggard.runtime.config.receivers import Receiver
from laggard.runtime.folders import write_whole

VERSION = 1
MAX_WAITING = 1000
MAX_REMEMBERED = 2000
MAX_BACK_OFF_S = 60
GIVE_UP_NS = 24 * 3600 * 10**9
REPEAT_RESOLVED_NS = 300 * 10**9
IDLE_S = 0.25
STOP_WAIT_S = 2

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Message:
    alert: Alert
    since_ns: int
    due_ns: int = 0
    failures: Annotated[int, msgspec.Meta(ge=0)] = 0
    delivered: bool = False  # It stays only to be repeated.


@dataclass
class _Versioned:
    version: int = VERSION


@dataclass
class _State(_Versioned):
    messages: list[_Message] = field(default_factory=list)
    taken: list[str] = field(default_factory=list)


class Queue:
    """What one receiver has yet to be told, kept on disk."""

    def __init__(self, receiver: Receiver, folder: Path, post: Callable[[Alert, int], Attempt]) -> None:
        self.receiver, self._post, self._format = receiver, post, FORMATS[receiver.kind]
        self._path = folder / f"outbox-{receiver.key}.json"
        self._state, self._lock = self._load(), threading.Lock()
        self._quiet_until_ns = 0
        self.last_error = ""

    @property
    def waiting(self) -> int:
        return sum(not message.delivered for message in list(self._state.messages))

    def add(self, alert: Alert, now_ns: int) -> None:
        with self._lock:
            state = self._state
            if message_id(alert) in state.taken:
                return
            state.taken = [*state.taken[-MAX_REMEMBERED:], message_id(alert)]
            if self._format.repeats:  # An old resolution, repeated, would end the next incident.
                state.messages = [each for each in state.messages if each.alert.fingerprint != alert.fingerprint]
            if len(state.messages) >= MAX_WAITING:
                log.warning("%s: over %d alerts wait, so the oldest is dropped", self.receiver.name, MAX_WAITING)
            state.messages = [*state.messages[1 - MAX_WAITING :], _Message(alert, now_ns)]
            self._save()

    def deliver_next(self, now_ns: int) -> bool:
        """Whether it tried one."""
        if now_ns < self._quiet_until_ns or not (message := self._next(now_ns)):
            return False
        attempt = self._post(message.alert, now_ns)
        if attempt.error and attempt.error != self.last_error:
            then = "it will be tried again" if attempt.again else "check the URL with `laggard alert test`"
            log.warning("%s did not take an alert (%s); %s", self.receiver.name, attempt.error, then)
        self.last_error = attempt.error
        self._quiet_until_ns = now_ns + round(max(attempt.after_s, self._format.pause_s) * 1e9)
        with self._lock:
            if not self._stays(message, attempt, now_ns):
                self._state.messages = [each for each in self._state.messages if each is not message]
            self._save()
        return True

    def _next(self, now_ns: int) -> _Message | None:
        """A resolution never overtakes its firing, and a message that fails holds up no other incident."""
        first = {each.alert.fingerprint: each for each in reversed(self._state.messages)}
        due = (each for each in first.values() if each.due_ns <= now_ns)
        return min(due, key=lambda each: (each.due_ns, each.since_ns), default=None)

    def _stays(self, message: _Message, attempt: Attempt, now_ns: int) -> bool:
        age_ns, still_firing = now_ns - message.since_ns, self._format.repeats and message.alert.ends_ns is None
        message.failures = message.failures + 1 if attempt.again else 0
        message.delivered |= not attempt.error
        wait_s = min(2 ** min(message.failures - 1, 10), MAX_BACK_OFF_S) if attempt.again else RESEND_S
        message.due_ns = now_ns + wait_s * 10**9
        if attempt.again and not message.delivered:
            return still_firing or age_ns < GIVE_UP_NS
        return still_firing or (self._format.repeats and message.delivered and age_ns < REPEAT_RESOLVED_NS)

    def _load(self) -> _State:
        try:
            raw = self._path.read_bytes()
            # Read by itself, since a newer file of another shape would pass for damaged and be overwritten.
            if (version := msgspec.json.decode(raw, type=_Versioned).version) > VERSION:
                raise LaggardError(f"{self._path} has format {version}, newer than this Laggard; upgrade Laggard")
            state = msgspec.json.decode(raw, type=_State)
        except FileNotFoundError:
            return _State()
        except (ValueError, RecursionError):
            log.warning("%s is damaged, so the alerts that waited in it are not sent", self._path)
            return _State()
        for message in state.messages:
            message.due_ns = 0
        return state

    def _save(self) -> None:
        """A full disk is a reason to alert, not to stop."""
        try:
            write_whole(self._path, msgspec.json.encode(self._state))
        except OSError as error:
            log.warning("alerts will not outlive a restart: cannot write %s (%s)", self._path, error.strerror)


class Webhooks:
    """Each receiver has its own queue and thread, so a dead one delays no other."""

    def __init__(self, receivers: Sequence[Receiver], folder: Path, key: bytes) -> None:
        def queue(receiver: Receiver) -> Queue:
            return Queue(receiver, folder, lambda alert, now_ns: post(receiver, alert, key, now_ns))

        self._queues = list(map(queue, dict.fromkeys(receivers)))
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(each,), daemon=True) for each in self._queues]

    def __enter__(self) -> "Webhooks":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """What is still on its way is sent again after the next start, with the same id."""
        self._stop.set()
        deadline = time.monotonic() + STOP_WAIT_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def send(self, alert: Alert) -> None:
        log.warning("%s: %r", "alert" if alert.ends_ns is None else "resolved", alert.summary)
        for queue in self._queues:
            queue.add(alert, time.time_ns())

    def deliveries(self) -> list[Delivery]:
        return [
            {"receiver": queue.receiver.name, "waiting": queue.waiting, "last_error": queue.last_error or None}
            for queue in self._queues
        ]

    def _run(self, queue: Queue) -> None:
        stopped = False
        while not stopped:
            stopped = self._stop.wait(IDLE_S)
            while queue.deliver_next(time.time_ns()):  # Also what the last pass of the rules has raised.
                pass
