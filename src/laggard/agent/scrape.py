"""Scrapes engines and dcgm-exporter, each on its own thread, so that none delays another or the agent."""

import contextlib
import http.client
import socket
import ssl
import string
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from urllib.parse import quote, urlsplit

from laggard.agent.outbox import Outbox
from laggard.errors import LaggardError
from laggard.records.rows import MAX_LABEL_CHARS, GpuEvent, GpuSample, Records
from laggard.runtime.client import basic_login
from laggard.sources.scrape.page import MetricsPage, read_page

DEADLINE_S = 5.0
MAX_PAGE_BYTES = 8 << 20
_MAX_SHOWN_CHARS = 80
_tls = cache(ssl.create_default_context)

MAX_PAGES = 100  # Of one URL, between two heartbeats.
MAX_BACK_OFF_S = 15.0
MAX_BUSY_SHARE = 0.05  # An engine may render its page on the loop that streams its tokens.
REPEAT_GPU_NS = 30 * 10**9
FROM_DCGM = (
    "GPU readings come from dcgm-exporter, which by default refreshes every 30 s, so brief throttling is missed."
)


class NeverAgain(LaggardError):
    """Reading this URL takes something from its other readers."""


class Endpoint:
    """Fetches one page of metrics, within limits of time and size. It uses no proxy and follows no redirect."""

    def __init__(self, url: str) -> None:
        parts = self._parts = urlsplit(url)
        # Without the user, the password and the query, which may hold a key.
        self.address = parts.netloc.rpartition("@")[2][:_MAX_SHOWN_CHARS]
        self.name = (self.address + parts.path)[:_MAX_SHOWN_CHARS]
        query = f"?{parts.query}" if parts.query else ""
        self._target = quote((parts.path or "/") + query, safe=string.punctuation)
        self._headers = {"Accept": "text/plain; version=0.0.4"} | basic_login(url)

    def fetch(self) -> str:
        deadline_s = time.monotonic() + DEADLINE_S
        try:
            with contextlib.closing(self._connect()) as connection:
                body = self._read_by(connection, deadline_s)
        except TimeoutError:
            raise LaggardError(f"no whole answer came in {DEADLINE_S:g} s; see if it is overloaded") from None
        except ssl.SSLError as error:
            raise LaggardError(f"TLS failed ({error.reason}); check the scheme, or set SSL_CERT_FILE") from None
        except OSError as error:
            raise LaggardError(f"{error.strerror or 'it hung up'}; check the host and port") from None
        except (http.client.HTTPException, ValueError):
            raise LaggardError("no whole HTTP answer came; check the scheme, host and port") from None
        return body.decode("utf-8-sig", errors="replace")

    def _connect(self) -> http.client.HTTPConnection:
        host, port = self._parts.hostname or "", self._parts.port
        if self._parts.scheme == "https":
            return http.client.HTTPSConnection(host, port or 443, timeout=DEADLINE_S, context=_tls())
        return http.client.HTTPConnection(host, port or 80, timeout=DEADLINE_S)

    def _read_by(self, connection: http.client.HTTPConnection, deadline_s: float) -> bytes:
        """A socket's timeout starts again with each byte, so a timer cuts off an answer that trickles."""
        connection.connect()
        timer = threading.Timer(deadline_s - time.monotonic(), _cut_off, [connection.sock])
        timer.daemon = True
        timer.start()
        try:
            connection.request("GET", self._target, headers=self._headers)
            with connection.getresponse() as response:
                return _body(response)
        finally:
            timer.cancel()
            if time.monotonic() >= deadline_s:
                raise TimeoutError


def _cut_off(connected: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connected, socket.SHUT_RDWR)  # A TLS socket's own would race with its reader.


def _body(response: http.client.HTTPResponse) -> bytes:
    if 300 <= response.status < 400:
        raise LaggardError("it redirects; give the URL that it leads to")
    if response.status in (401, 403):
        raise LaggardError(f"it answers HTTP {response.status}; give a login as http://user:password@host")
    if response.status != 200:
        raise LaggardError(f"it answers HTTP {response.status}; check the path, and that the engine's metrics are on")
    body = response.read(MAX_PAGE_BYTES + 1)
    if body[:64].lstrip().startswith((b"[", b"{")):
        raise NeverAgain(
            "it answers JSON, which in TensorRT-LLM a read drains, so scraping has stopped; "
            "for that engine, give /prometheus/metrics"
        )
    if len(body) > MAX_PAGE_BYTES:
        raise LaggardError(f"it is over {MAX_PAGE_BYTES >> 20} MiB; scrape each engine or exporter itself")
    if response.length:
        raise http.client.IncompleteRead(body)
    return body


class Pace:
    """How long from the start of one scrape to the start of the next."""

    def __init__(self, period_s: float) -> None:
        self._period_s = self._back_off_s = period_s
        # The quickest of a few is what the page costs. A single slow one only met a stall.
        self._took_s = deque([0.0], maxlen=3)

    def after_success(self, took_s: float) -> float:
        self._back_off_s = self._period_s
        self._took_s.append(took_s)
        return max(self._period_s, min(min(self._took_s) / MAX_BUSY_SHARE, MAX_BACK_OFF_S))

    def after_failure(self, took_s: float) -> float:
        self._back_off_s = max(self._period_s, min(2 * self._back_off_s, MAX_BACK_OFF_S))
        return took_s + self._back_off_s


class _Target:
    def __init__(self, url: str) -> None:
        self.endpoint = Endpoint(url)
        self.pages: Outbox[MetricsPage] = Outbox(MAX_PAGES)
        self.problem = ""
        self.is_engine = False  # This and the next are known once it has answered.
        self.gpus: set[str] = set()

    def run(self, pace: Pace, clock: Callable[[], int], stop: threading.Event) -> None:
        next_s = 0.0
        while not stop.wait(max(0, next_s - time.monotonic())):
            began_s = time.monotonic()
            try:
                text = self.endpoint.fetch()
                took_s, page = time.monotonic() - began_s, read_page(text, clock())
            except LaggardError as error:
                self.problem = f"No metrics from {self.endpoint.name}: {error}."[:MAX_LABEL_CHARS]
                if isinstance(error, NeverAgain):
                    return
                next_s = began_s + pace.after_failure(time.monotonic() - began_s)
            else:
                self.problem, self.gpus = "", set(page.last_xids)
                self.is_engine |= page.gauge is not None
                self.pages.put(page)
                next_s = began_s + pace.after_success(took_s)


class Scraper:
    def __init__(
        self,
        urls: Collection[str],
        hz: float,
        replica_at: Callable[[str, str], str],
        host: str,
        clock: Callable[[], int],
    ) -> None:
        """`replica_at` is given an engine's address, and what tells it from the others if several are scraped."""
        self._targets = [_Target(url) for url in dict.fromkeys(urls)]
        self._period_s, self._replica_at, self._host, self._clock = 1 / hz, replica_at, host, clock
        self._stop = threading.Event()
        self._read_by_nvml: set[str] = set()
        self._last_stored: dict[str, GpuSample] = {}
        self._last_xids: dict[str, int] = {}

    def start(self) -> None:
        for target in self._targets:
            arguments = Pace(self._period_s), self._clock, self._stop
            threading.Thread(target=target.run, args=arguments, name="scraper", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def drain_into(self, records: Records, from_nvml: list[GpuSample]) -> None:
        self._read_by_nvml.update(sample.uuid for sample in from_nvml)
        for target in self._targets:
            for page in target.pages.drain():
                if page.gauge:
                    records.gauges.append(replace(page.gauge, replica=self._replica_of(target)))
                for sample in page.gpus:
                    sample.host = sample.host or self._host
                    if sample.uuid not in self._read_by_nvml:
                        self._add_gpu(records, sample, page.last_xids[sample.uuid])
        for uuid in set(self._last_stored).difference(*(target.gpus for target in self._targets)):
            del self._last_stored[uuid], self._last_xids[uuid]

    def take_dropped(self) -> int:
        return sum(target.pages.take_dropped() for target in self._targets)

    def not_visible(self, said_of_nvml: list[str]) -> list[str]:
        """Where dcgm-exporter stands in for NVML, what was said of NVML's absence is left out."""
        from_dcgm = any(target.gpus - self._read_by_nvml for target in self._targets if not target.problem)
        lines = [] if from_dcgm and not self._read_by_nvml else said_of_nvml
        if from_dcgm:
            lines = [*lines, FROM_DCGM]
        return lines + [target.problem for target in self._targets if target.problem]

    def _replica_of(self, target: _Target) -> str:
        others = [other.endpoint.address for other in self._targets if other.is_engine and other is not target]
        where = target.endpoint.name if target.endpoint.address in others else target.endpoint.address
        return self._replica_at(target.endpoint.address, where if others else "")

    def _add_gpu(self, records: Records, sample: GpuSample, xid: int) -> None:
        # The Xid that the first page shows may be days old.
        if xid and xid != self._last_xids.get(sample.uuid, xid):
            records.gpu_events.append(GpuEvent(sample.t_ns, sample.uuid, "xid", sample.host, xid))
        self._last_xids[sample.uuid] = xid
        # Between its refreshes the exporter repeats itself, and a repeat is not a reading.
        last = self._last_stored.get(sample.uuid)
        if last is None or replace(last, t_ns=sample.t_ns) != sample or sample.t_ns - last.t_ns >= REPEAT_GPU_NS:
            self._last_stored[sample.uuid] = sample
            records.gpus.append(sample)
