"""The SDK's entry point."""

import os
import sys
from collections import deque
from collections.abc import Collection, Mapping
from time import monotonic_ns
from typing import Any

from laggard.records import wire
from laggard.records.endings import CRASHED
from laggard.records.engines import SCHEDULER
from laggard.records.labels import parse_labels
from laggard.records.rows import PAUSED
from laggard.records.times import SECOND
from laggard.sdk.channel import MAX_DETAIL, Channel, warn
from laggard.sdk.labels import label
from laggard.sdk.pauses import GcWatch, LoopWatch
from laggard.sdk.ranks import Rank
from laggard.sdk.requests import Request
from laggard.sdk.steps import Join, Scheduler, Step

MAX_NOTES = 20
MAX_PAUSES = 64


class Recorder:
    """One for each process. It does nothing unless `socket` or LAGGARD_SOCKET names the agent's socket."""

    def __init__(
        self,
        *,
        process: str = SCHEDULER,
        engine: str = "",
        version: str = "",
        model: str = "",
        socket: str | os.PathLike[str] | None = None,
    ) -> None:
        self._channel = Channel(str(socket) if socket else os.environ.get(wire.SOCKET_ENV))
        self._steps = Scheduler(self._channel, name="")
        self._gc: GcWatch | None = None
        self._loop: Any = None
        # For each pause of the scheduler: up to when it has been reported, and its end, or 0 while it lasts.
        self._pauses: deque[list[int]] = deque(maxlen=MAX_PAUSES)
        facts = {"process": process, "engine": engine, "version": version, "model": model}
        facts["replica"] = os.environ.get(wire.REPLICA_ENV, "")
        self._channel.describe(**{name: label(value) for name, value in facts.items()})
        self._enabled = self._channel.on  # Unlike `on`, this never changes.
        if self._enabled:
            self._take_labels()
            self._channel.start()
            self._gc = GcWatch(self._channel)

    def _take_labels(self) -> None:
        try:
            self._channel.describe(labels=parse_labels(os.environ.get(wire.LABELS_ENV, "")))
        except ValueError as error:
            sentence = f"Requests lack their engine's labels: {wire.LABELS_ENV} {error}."
            self._channel.note_not_visible(sentence)
            warn(sentence)

    @property
    def on(self) -> bool:
        """Follows `laggard recording on` and `off`."""
        return self._channel.on

    @property
    def dropped(self) -> int:
        return self._channel.dropped

    def request(
        self, id: str, *, model: str = "", route: str = "", tenant: str = "", prompt_tokens: int | None = None
    ) -> Request:
        """A request has arrived. End it, or use it in a `with` block."""
        return Request(self._channel, id, model, route, tenant, prompt_tokens)

    def step(self, tokens: Mapping[str, int], *, prefill: Collection[str] = ()) -> Step:
        """A step begins on this many tokens of each request. Those in `prefill` are reading their prompt."""

        def describe(member: str, count: int) -> Join:
            return (member, count, 0, None) if member in prefill else (member, 0, count, None)

        try:
            tokens = dict(tokens)
        except Exception as error:
            self._channel.failed(error)
            tokens = {}
        return self._steps.begin(tokens, describe, monotonic_ns(), also=prefill)

    def waited(self, id: str, kind: str, start_ns: int, end_ns: int | None = None, *, subject: str = "") -> None:
        """Until `end_ns`, or now, the request that steps know as `id` could not run. `subject` is what it needed."""
        try:
            if self._channel.on:
                times = int(start_ns), monotonic_ns() if end_ns is None else int(end_ns)
                self._channel.put(wire.Waited(label(id), label(kind), *times, label(subject)), MAX_DETAIL)
        except Exception as error:
            self._channel.failed(error)

    def rank(self, rank: int, *, device: Any = "cpu", times_collectives: bool = False) -> Rank:
        """`device` is a torch device or its name. `times_collectives` promises that all of them get wrapped."""
        return Rank(self._channel, rank, device if self._enabled else "cpu", times_collectives)

    def scheduler(self) -> Scheduler:
        """In place of `step`, for a plugin whose hooks must cost little."""
        return Scheduler(self._channel)

    def describe(
        self,
        *,
        process: str = "",
        model: str = "",
        settings: Mapping[str, object] | None = None,
        group: int | None = None,
        paused: bool | None = None,
    ) -> None:
        """Says what was not known at the start. `settings` are by flag; `group` numbers a data-parallel engine.

        `paused` says that the scheduler was told to take no steps, or to take them again.
        """
        try:
            facts: dict[str, Any] = {name: label(it) for name, it in (("process", process), ("model", model)) if it}
            if settings is not None:
                # Only numbers and switches, since any other value could be a key.
                numbers = {label(flag): value for flag, value in settings.items() if isinstance(value, int | float)}
                facts["settings"] = {flag: str(value).lower() for flag, value in numbers.items()}
            if group is not None:
                facts["scheduler"] = int(group)
            if paused is not None and bool(paused) != self._channel.facts.get("paused", False):
                facts["paused"] = bool(paused)
                if paused:
                    self._pauses.append([monotonic_ns(), 0])
                    self._channel.before_line = self._tell_pause
                else:
                    self._pauses[-1][1] = monotonic_ns()
            if facts:
                self._channel.describe(**facts)
        except Exception as error:
            self._channel.failed(error)

    def _tell_pause(self) -> None:
        """On the channel's thread. It reports each second, since a request may be judged before the pause is over."""
        if self._pauses:
            now_ns, pause = monotonic_ns(), self._pauses[0]
            start_ns, over_ns = pause
            end_ns = min(start_ns + SECOND, over_ns) if over_ns else start_ns + SECOND
            if end_ns > now_ns:
                return
            pause[0] = end_ns
            if end_ns == over_ns:
                self._pauses.popleft()
            if self._channel.on and end_ns > start_ns:
                self._channel.put(wire.Paused(PAUSED, start_ns, end_ns), MAX_DETAIL)

    def not_visible(self, sentence: str) -> None:
        """Reports list this among the things that could not be seen."""
        try:
            if len(self._channel.facts.get("not_visible", ())) < MAX_NOTES:
                self._channel.note_not_visible(label(sentence))
        except Exception as error:
            self._channel.failed(error)

    def failed(self, error: Exception) -> None:
        """The caller's own recording code raised. The record counts as dropped."""
        self._channel.failed(error if isinstance(error, Exception) else TypeError())

    def crashed(self) -> None:
        """The engine has died, even if this process goes on to exit with status 0."""
        self._channel.describe(goodbye=CRASHED)

    def watch_loop(self) -> None:
        """Records when the running asyncio loop is blocked. Call it from that loop."""
        try:
            if self._enabled and (loop := sys.modules["asyncio"].get_running_loop()) is not self._loop:
                self._loop = loop
                LoopWatch(self._channel, loop)
        except Exception as error:
            self._channel.failed(error)

    def close(self) -> None:
        """Sends what is queued, for at most half a second. A normal exit does so too, but `os._exit` does not."""
        if self._gc:
            self._gc.stop()
        self._channel.close()
