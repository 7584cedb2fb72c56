"""Times calls to a model, and reports them to the agent."""

import functools
import os
import re
from collections.abc import Callable
from http import HTTPStatus
from itertools import count
from typing import Concatenate, Literal, NamedTuple, ParamSpec

from cachetools import FIFOCache

from laggard.proxy.dialects import ENGINES_BY_SERVER, Answer, text
from laggard.proxy.messages import RequestHead, ResponseHead
from laggard.proxy.readers import MAX_HELD_BYTES, Allowance, JsonResponseReader, RequestReader, StreamReader
from laggard.records import wire
from laggard.records.rows import Outcome
from laggard.sdk.channel import MAX_DETAIL, Channel
from laggard.sdk.labels import label
from laggard.sdk.requests import CHUNKS_PER_EVENT

MAX_BODIES = 4096  # Of failed attempts.
MAX_PER_BODY = 64
REMEMBER_NS = 150 * 10**9  # Longer than the official clients wait between tries.

# `undelivered`: the client left with part of the response still in the proxy. All after it are failures.
Ending = Literal["whole", "hung up", "undelivered", "cut", "unreachable", "malformed", "timeout", "proxy exited"]
Arguments = ParamSpec("Arguments")
_CHUNKS_LOST = -1  # An offset that cannot match.
_keys = count()
# Other APIs have `messages` too, such as those of a thread.
_MODEL_CALL = re.compile(rb"(/completions|/responses|/embeddings|(?:^|/v1)/messages)/?$")


class FailedAttempt(NamedTuple):
    retry_count: int
    first_start_ns: int
    end_ns: int


class Retries:
    """Remembers attempts that did not complete, so that a client's retry can be timed from its first try."""

    def __init__(self) -> None:
        self._by_body: FIFOCache[bytes, list[FailedAttempt]] = FIFOCache(MAX_BODIES)

    def remember(self, body_hash: bytes, attempt: FailedAttempt) -> None:
        self._by_body[body_hash] = [*self._by_body.pop(body_hash, ()), attempt][-MAX_PER_BODY:]

    def claim(self, body_hash: bytes, retry_count: int, start_ns: int) -> FailedAttempt | None:
        """Of several callers with one body, it takes the nearest attempt, which claims the least delay."""
        attempts = self._by_body.get(body_hash, [])
        earlier = [a for a in attempts if a.retry_count < retry_count and 0 <= start_ns - a.end_ns <= REMEMBER_NS]
        if nearest := max(earlier, default=None):
            attempts.remove(nearest)
        return nearest


class Calls:
    """Decides which requests are timed, and holds what their timers share."""

    def __init__(self, channel: Channel, upstream: str, route_header: str = "", tenant_header: str = "") -> None:
        self.channel, self.upstream = channel, upstream
        self.allowance, self.retries = Allowance(), Retries()
        self.unread, self._told_unread = 0, ""
        self._route_header, self._tenant_header = route_header.lower().encode(), tenant_header.lower().encode()

    def begin(self, head: RequestHead, upstream_target: bytes, start_ns: int) -> "Timer | None":
        if head.method != b"POST" or not self.channel.on:
            return None
        if not (api := _MODEL_CALL.search(upstream_target.partition(b"?")[0])):
            return None
        route = head.text(self._route_header) or head.target.partition(b"?")[0].decode(errors="replace")
        return Timer(self, head, start_ns, route, head.text(self._tenant_header), api[1] == b"/embeddings")

    def tell_unread(self) -> None:
        """Each change is sent to the agent, so call it at a steady rate, not for each request."""
        sentence = (
            f"Calls that the proxy forwarded but could not read in full, since it started: {self.unread:,}. "
            f"It reads JSON up to {MAX_HELD_BYTES >> 20} MiB and event streams, plain or with gzip or deflate."
        )
        if self.unread and sentence != self._told_unread:
            others = [line for line in self.channel.facts.get("not_visible", []) if line != self._told_unread]
            self.channel.describe(not_visible=[*others, sentence])
            self._told_unread = sentence


def _guarded(
    method: Callable[Concatenate["Timer", Arguments], None],
) -> Callable[Concatenate["Timer", Arguments], None]:
    """A fault in reading costs a part of the row, never the forwarding."""

    @functools.wraps(method)
    def guarded(timer: "Timer", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            if not timer.broken:
                method(timer, *args, **kwargs)
        except Exception:
            timer.broken = True

    return guarded


class Timer:
    def __init__(self, calls: Calls, head: RequestHead, start_ns: int, route: str, tenant: str, embeds: bool) -> None:
        self._calls, self._head, self._start_ns = calls, head, start_ns
        self._route, self._tenant, self._embeds = route, tenant, embeds
        self._key, self._fallback_id = next(_keys), f"proxy-{os.urandom(8).hex()}"
        self._request, self._answer = RequestReader(head, calls.allowance), Answer()
        self._response: JsonResponseReader | StreamReader | None = None
        self._chunk_ns: list[int] = []
        self._chunks_sent = self._client_waited_ns = 0
        self._congested_ns: int | None = None
        self.status: int | None = None
        self.broken = False

    @_guarded
    def uploaded(self, payload: bytes, last: bool) -> None:
        self._request.feed(payload, last)
        if last:
            self._calls.channel.put(self._opened(self._start_ns), MAX_DETAIL)

    def answered(self, head: ResponseHead) -> None:
        self.status, self._fallback_id = head.status, head.text(b"x-request-id") or self._fallback_id
        self._answer.engine = ENGINES_BY_SERVER.get(head.text(b"server"), "")
        self._choose_reader(head)

    @_guarded
    def _choose_reader(self, head: ResponseHead) -> None:
        media_type = head.text(b"content-type").lower()
        streams = "event-stream" in media_type or (self._request.asked.stream is True and "json" not in media_type)
        reader = StreamReader if streams else JsonResponseReader
        self._response = reader(head, self._calls.allowance, self._answer)

    @_guarded
    def downloaded(self, payload: bytes, now_ns: int) -> None:
        if self._response and (outputs := self._response.feed(payload)):
            self._chunk_ns += [now_ns] * outputs
            # The first goes at once: it brings the call's id, and keeps its TTFT if the rest cannot be read.
            if not self._chunks_sent:
                self._calls.channel.put(self._opened(self._start_ns), MAX_DETAIL)
            if not self._chunks_sent or len(self._chunk_ns) >= CHUNKS_PER_EVENT:
                self._send_chunks()

    @property
    def outputs(self) -> int | None:
        """How many so far. None unless it reads a stream and stands between two of its events."""
        reads = isinstance(self._response, StreamReader) and self._response.between_events and not self.broken
        return self._chunks_sent + len(self._chunk_ns) if reads else None

    def output_again(self, times: int, now_ns: int) -> None:
        """In place of `downloaded`, for pieces like the last one, which held one output."""
        self._chunk_ns += [now_ns] * times
        if len(self._chunk_ns) >= CHUNKS_PER_EVENT:
            self._send_chunks()

    @_guarded
    def _send_chunks(self) -> None:
        self._calls.channel.put(self._take_chunks())

    def client_congested(self, congested: bool, now_ns: int) -> None:
        """While it is, the proxy has output that the client does not take."""
        if self._congested_ns is not None:
            self._client_waited_ns += max(0, now_ns - self._congested_ns)
        self._congested_ns = now_ns if congested else None

    def end(self, ending: Ending, end_ns: int) -> None:
        try:
            self.client_congested(False, end_ns)
            if ending == "whole":
                self._read_last(end_ns)
            self._calls.channel.put(self._ended(ending, end_ns))
        except Exception as error:
            self._calls.channel.failed(error, ended=True)
        finally:
            self._request.release()
            if self._response:
                self._response.release()

    @_guarded
    def _read_last(self, end_ns: int) -> None:
        if self._response:
            self._chunk_ns += [end_ns] * self._response.finish()

    @property
    def _response_unread(self) -> bool:
        return self.broken or bool(self._response and self._response.unread)

    def _outcome(self, ending: Ending) -> tuple[Outcome, str]:
        answer, status = self._answer, self.status or 0
        if ending not in ("whole", "hung up", "undelivered") and not (answer.terminated or answer.errored):
            return "failed", ending
        if status >= HTTPStatus.BAD_REQUEST or answer.errored:
            return "failed", "error"
        if status >= HTTPStatus.MULTIPLE_CHOICES:
            return "cancelled", "redirected"
        if ending == "undelivered" or (ending == "hung up" and not answer.all_generated):
            return "cancelled", ""
        if isinstance(self._response, StreamReader) and not (answer.all_generated or self._response_unread):
            return "failed", "cut"
        return "cancelled" if answer.finish_reason == "abort" else "completed", answer.finish_reason

    def _ended(self, ending: Ending, end_ns: int) -> wire.Ended:
        request, answer, (outcome, reason) = self._request, self._answer, self._outcome(ending)
        if (self.status or 0) < HTTPStatus.MULTIPLE_CHOICES:
            self._calls.unread += request.unread or self._response_unread
        first_start_ns, attempts = self._link_attempts(outcome, end_ns)
        untimed = self.broken or bool(self._response and self._response.untimed)
        return wire.Ended(
            self._opened(first_start_ns),
            wire.Chunks(self._key, _CHUNKS_LOST, (), ()) if untimed else self._take_chunks(),
            end_ns,
            outcome,
            reason,
            self.status,
            label(self._head.text(b"traceparent")),
            request_bytes=request.size if request.whole else None,
            output_tokens=0 if self._embeds else answer.output_tokens,
            cached_tokens=answer.cached_tokens,
            max_tokens=request.asked.limit,
            attempts=attempts,
            attempt_ns=self._start_ns if attempts else None,
            failed_upstream=self._calls.upstream if attempts else "",
            client_wait_ns=self._client_waited_ns,
            engine=answer.engine,
        )

    def _link_attempts(self, outcome: Outcome, end_ns: int) -> tuple[int, int | None]:
        """When the first attempt began, and how many there were if this is a retry."""
        told, retries = self._head.text(b"x-stainless-retry-count"), self._calls.retries
        retry_count = int(told) if told.isdecimal() and len(told) < 5 else 0
        self._request.hash.update(f"\0{self._route}\0{self._tenant}".encode())
        body_hash = self._request.hash.digest()
        earlier = retries.claim(body_hash, retry_count, self._start_ns)
        first_start_ns = earlier.first_start_ns if earlier else self._start_ns
        if outcome != "completed" and self._request.whole:
            retries.remember(body_hash, FailedAttempt(retry_count, first_start_ns, end_ns))
        return first_start_ns, retry_count + 1 if earlier else None

    def _opened(self, start_ns: int) -> wire.Opened:
        asked, answer = self._request.asked, self._answer
        model, tenant = label(answer.model or text(asked.model)), label(self._tenant or text(asked.user))
        name, route = label(answer.id or self._fallback_id), label(self._route)
        return wire.Opened(self._key, name, start_ns, model, route, tenant, answer.prompt_tokens, (), None)

    def _take_chunks(self) -> wire.Chunks:
        chunks = wire.Chunks(self._key, self._chunks_sent, self._chunk_ns, ())
        self._chunks_sent += len(self._chunk_ns)
        self._chunk_ns = []
        return chunks
