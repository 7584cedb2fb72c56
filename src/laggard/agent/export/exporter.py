"""Holds each slow or failed call until its verdict is known, then exports it over OTLP, on a thread of its own."""

import logging
import os
import threading
import time
from typing import TYPE_CHECKING

from cachetools import FIFOCache

from laggard.agent.export.call import ExportedCall
from laggard.agent.export.config import MAX_QUEUED_REQUESTS, ExportConfig, export_config
from laggard.errors import LaggardError
from laggard.records.rows import MAX_LABEL_CHARS, Records, Request
from laggard.runtime.client import Client, Refused, Unavailable
from laggard.runtime.config.settings import Settings

if TYPE_CHECKING:
    from laggard.agent.export.otel import SpanSender


REST_S = 0.5
ASK_FOR_S = 0.5  # Between rests, so that a storm of failures cannot take up the collector.
ASK_EVERY_S = 3.0
VERDICT_WAIT_S = 20.0
STOP_WAIT_S = 3.0

log = logging.getLogger(__name__)


class Exporter:
    """Does nothing unless the OTEL_* variables turn it on. They may be meant for the engine, so no value is fatal."""

    def __init__(self, collector_url: str, settings: Settings | None = None) -> None:
        self._client = Client(collector_url, timeout_s=1, settings=settings)
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._held: dict[ExportedCall, None] = {}  # An ordered set.
        # By id: sources, start and end.
        self._first_seen: FIFOCache[str, tuple[list[str], int, int]] = FIFOCache(MAX_QUEUED_REQUESTS)
        self._dropped = self._room = 0
        self._spare_collector_until_s = 0.0
        self._problem = ""
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        try:
            config = export_config(os.environ)
        except LaggardError as error:
            self._complain(error)
            return
        if config:
            self._room = config.max_queued_requests
            self._thread = threading.Thread(target=self._run, args=(config,), name="otlp-out", daemon=True)
            self._thread.start()

    def take(self, records: Records) -> None:
        if not self._thread:
            return
        reasons = {(trace.id, trace.end_ns): trace.reason for trace in records.traces}
        with self._lock:
            held_by_id = {call.request.id: call for call in self._held}
            for request in records.requests:
                if self._is_second_sight(request):
                    if call := held_by_id.get(request.id):
                        call.add_witness(request)
                elif (reason := reasons.get((request.id, request.end_ns))) in ("slow", "failed"):
                    self._first_seen[request.id] = list(request.sources), request.start_ns, request.end_ns
                    if len(self._held) >= self._room:
                        self._dropped += 1
                    else:
                        call = held_by_id[request.id] = ExportedCall(request, reason)
                        self._held[call] = None

    def take_dropped(self) -> int:
        with self._lock:
            dropped, self._dropped = self._dropped, 0
        return dropped

    def not_visible(self) -> list[str]:
        return [self._problem] if self._problem else []

    def stop(self) -> None:
        """Sends what it holds, with or without verdicts. What has not gone in time counts as dropped."""
        self._stop.set()
        if self._thread:
            self._thread.join(STOP_WAIT_S)
            self._release(self._holding(), lost=True)

    def _is_second_sight(self, request: Request) -> bool:
        """The proxy and the recorder may each report one call. A client may also use an id again."""
        sources, start_ns, end_ns = self._first_seen.get(request.id, ([], 0, 0))
        return sources != request.sources and request.start_ns <= end_ns and start_ns <= request.end_ns

    def _run(self, config: ExportConfig) -> None:
        try:
            from laggard.agent.export.otel import SpanSender

            sender, send_at_s, stopping = SpanSender(config), 0.0, False
            while not stopping:
                stopping = self._stop.wait(REST_S)
                self._ask_for_verdicts(stopping)
                if stopping or time.monotonic() >= send_at_s:
                    self._send_ready(sender, stopping)
                    send_at_s = time.monotonic() + config.delay_s
        except Exception as error:
            # Only its type: its text could quote a header.
            self._complain(f"the exporter failed ({type(error).__name__}); check the OTEL_* variables, and restart")
            self._room = 0
            self._release(self._holding(), lost=True)

    def _ask_for_verdicts(self, stopping: bool) -> None:
        """Oldest first, until one has none: verdicts come in about that order, and the collector may be behind."""
        until_s = time.monotonic() + ASK_FOR_S
        for call in self._holding():
            if not self._spare_collector_until_s <= (now_s := time.monotonic()) <= until_s:
                return
            if not call.verdict and (stopping or now_s >= call.asked_at_s + ASK_EVERY_S):
                call.asked_at_s = now_s
                self._ask(call)
                if not call.verdict:
                    return

    def _ask(self, call: ExportedCall) -> None:
        try:
            answer = self._client.get("request", id=call.request.id, end_ns=call.request.end_ns)
        except Unavailable:
            self._spare_collector_until_s = time.monotonic() + ASK_EVERY_S
        except Refused:
            pass  # It has not arrived yet.
        else:
            with self._lock:
                call.learn(answer)

    def _send_ready(self, sender: "SpanSender", stopping: bool) -> None:
        overdue_s = time.monotonic() - VERDICT_WAIT_S
        ready = [call for call in self._holding() if stopping or call.verdict or call.held_at_s <= overdue_s]
        for calls, spans in sender.batches(ready):
            try:
                sender.send(spans)
                self._problem = ""
            except LaggardError as error:
                self._complain(error)
            self._release(calls, lost=bool(self._problem))

    def _holding(self) -> list[ExportedCall]:
        with self._lock:
            return list(self._held)

    def _release(self, batch: list[ExportedCall], lost: bool) -> None:
        with self._lock:
            for call in self._held.keys() & batch:
                del self._held[call]
                self._dropped += lost

    def _complain(self, why: object) -> None:
        problem = f"Slow traces are not exported: {why}."[:MAX_LABEL_CHARS]
        if problem != self._problem:
            log.warning("%s", problem)
        self._problem = problem
