"""One request, as the process that serves it sees it."""

from collections.abc import Sequence
from itertools import count
from numbers import Integral
from time import monotonic_ns
from types import TracebackType

from laggard.records import wire
from laggard.records.rows import Leg, Outcome
from laggard.sdk.channel import Channel
from laggard.sdk.labels import label, labels

CHUNKS_PER_EVENT = 64
MAX_SAMPLING = 16
MAX_COUNT = 2**31
_MARKS = {"queue": 0, "prefill": 1, "decode": 2, "frontend": 3, "network": 4}
_LEGS = {name: name for name in ("prefill", "decode")}
_CANCELLATIONS = ("CancelledError", "GeneratorExit", "KeyboardInterrupt")
_keys = count()


class Request:
    """Made by `Recorder.request`. Its public attributes may be set until it ends."""

    def __init__(
        self, channel: Channel, id: str, model: str, route: str, tenant: str, prompt_tokens: int | None
    ) -> None:
        self._start_ns = monotonic_ns()
        self._channel, self._key, self._open = channel, next(_keys), channel.on
        self.id, self.model, self.route = id, model, route
        self.tenant, self.prompt_tokens = tenant, prompt_tokens
        self.output_tokens: int | None = None  # By default, the sum over `chunk`.
        self.cached_tokens: int | None = None
        self.max_tokens: int | None = None
        self.request_bytes: int | None = None
        self.http_status: int | None = None
        self.finish_reason = self.traceparent = ""
        # These five are as in `rows.Request`. Set them before `link`, so that they are known while it runs.
        self.adapter = ""
        self.n: int | None = None
        self.sampling: Sequence[str] = ()
        self.logprobs: int | None = None
        self.stream_interval: int | None = None
        self._leg: tuple[str, ...] = ()
        self._marks: list[int | None] = [None, None, None, None, None]
        self._chunks: tuple[list[int], list[int]] | None = None  # The times and tokens of those not yet queued.
        self._flushed_chunks = self._tokens = 0
        self._engine_ids: tuple[str, ...] = ()
        if self._open:
            channel.announce(self._key, self._opened)

    def phase(self, name: str) -> None:
        """The request enters `queue`, `prefill`, `decode`, `frontend` (after its last token) or `network`."""
        try:
            self._marks[_MARKS[name]] = monotonic_ns()
        except Exception as error:
            self._channel.failed(error)

    def leg(self, name: Leg, key: str = "") -> None:
        """It is only the `prefill` or the `decode` of a call, whose other leg has the same `key`."""
        try:
            self._leg = _LEGS[name], label(key)
        except Exception as error:
            self._channel.failed(error)

    def link(self, engine_id: str) -> None:
        """Says that steps know this request, or one sequence of it, by another id. It enters the queue."""
        try:
            if self._marks[0] is None:
                self._marks[0] = monotonic_ns()
            if len(self._engine_ids) < wire.MAX_SEQUENCES:
                self._engine_ids += (label(engine_id),)
                # Announcing each of many sequences would cost their square.
                if self._open and len(self._engine_ids).bit_count() == 1:
                    self._channel.announce(self._key, self._opened)
        except Exception as error:
            self._channel.failed(error)

    def chunk(self, tokens: int = 1) -> None:
        """A piece of output has been sent to the client."""
        if not self._open:
            return
        try:
            self._tokens += tokens
            if self._chunks is None:
                self._chunks = [], []
            times, counts = self._chunks
            times.append(monotonic_ns())
            counts.append(tokens)
            if len(times) >= CHUNKS_PER_EVENT:
                if self._channel.opening.pop(self._key, None):  # The agent needs it before these.
                    self._channel.put_pair(("open", self._opened()))
                self._channel.put_pair(("chunks", (self._key, self._flushed_chunks, times, counts)))
                self._flushed_chunks += len(times)
                self._chunks = None
        except Exception as error:
            self._channel.failed(error)

    def end(self, outcome: Outcome = "completed") -> None:
        """`completed`, `failed` or `cancelled`. Only the first call counts."""
        if not self._open:
            return
        self._open, end_ns = False, monotonic_ns()
        try:
            self._channel.opening.pop(self._key, None)  # `Ended` says it all.
            _, scheduled, first_token, last_token, frontend_done = self._marks
            reason, parent = self.finish_reason, self.traceparent
            times, counts = self._chunks or ((), ())
            fields = (
                self._opened(),
                (self._key, self._flushed_chunks, times, counts),
                end_ns,
                outcome,
                label(reason) if reason else "",
                self.http_status,
                label(parent) if parent else "",
                self.request_bytes,
                (self._tokens or None) if self.output_tokens is None else self.output_tokens,
                self.cached_tokens,
                self.max_tokens,
                scheduled,
                first_token,
                last_token,
                frontend_done,
            )
            self._channel.put_pair(("end", fields))
        except Exception as error:
            self._channel.failed(error, ended=True)

    def __enter__(self) -> "Request":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self.end("completed" if kind is None else "cancelled" if kind.__name__ in _CANCELLATIONS else "failed")

    def _opened(self) -> tuple[object, ...]:
        name, model, route, tenant = labels((self.id, self.model, self.route, self.tenant))
        fields = (
            self._key,
            name,
            self._start_ns,
            model,
            route,
            tenant,
            self.prompt_tokens,
            self._engine_ids,
            self._marks[0],
        )
        asks = self.adapter or self.sampling or self.logprobs or self.stream_interval
        if self.n is None and not (asks or self._leg):
            return fields
        sampling = labels([*(self.sampling or ())][:MAX_SAMPLING])
        n, logprobs, stream_interval = map(_count, (self.n, self.logprobs, self.stream_interval))
        return (*fields, label(self.adapter), n, sampling, logprobs, stream_interval, *self._leg)


def _count(value: object) -> int | None:
    """A client chooses these, and one that no row can hold would cost the whole row."""
    if value is None or not isinstance(value, (int, Integral)):
        return None
    return min(number, MAX_COUNT) if (number := int(value)) >= 0 else None
