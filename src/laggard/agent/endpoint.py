"""Fetches one page of metrics, within limits of time and size. It uses no proxy and follows no redirect."""

import contextlib
import http.client
import socket
import ssl
import string
import threading
import time
from functools import cache
from urllib.parse import quote, urlsplit

from laggard.errors import LaggardError
from laggard.runtime.client import basic_login

DEADLINE_S = 5.0
MAX_PAGE_BYTES = 8 << 20
_MAX_SHOWN_CHARS = 80
_tls = cache(ssl.create_default_context)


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
