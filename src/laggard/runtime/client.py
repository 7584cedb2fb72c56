"""Calls a collector's API. Standard library only."""

import base64
import http.client
import json
import ssl
import time
import urllib.error
import urllib.request
from email.message import Message
from typing import Any
from urllib.parse import unquote_to_bytes, urlencode, urlsplit

from laggard.errors import LaggardError
from laggard.records import Json
from laggard.records.wire import BATCH_MEDIA_TYPE, CLOCK_HEADER
from laggard.runtime.access import Keys, Role, client_context, how_to_give, is_loopback
from laggard.runtime.config.settings import Settings


class Unavailable(LaggardError):
    """No answer, or one that may be better later."""


class Denied(Unavailable):
    """The token was missing or wrong. Either side's may be about to change, so the call is worth keeping."""


class TooLarge(Unavailable):
    """Something in front of the collector limits the size of a call."""


class Refused(LaggardError):
    """The collector understood, and will never take this."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def opener_for(url: str, tls: ssl.SSLContext | None = None) -> urllib.request.OpenerDirector:
    # An HTTP_PROXY meant for the internet cannot reach this machine's loopback.
    proxies = urllib.request.ProxyHandler({} if is_loopback(urlsplit(url).hostname or "") else None)
    return urllib.request.build_opener(proxies, _NoRedirects, urllib.request.HTTPSHandler(context=tls))


def basic_login(url: str) -> dict[str, str]:
    """The header for a URL's user and password, either of which may be empty."""
    parts = urlsplit(url)
    if parts.username is None:
        return {}
    login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return {"Authorization": f"Basic {base64.b64encode(login).decode()}"}


def _time_in(headers: Message) -> int | None:
    told = headers.get(CLOCK_HEADER, "")
    return int(told) if told.isdecimal() and len(told) < 20 else None


class Client:
    def __init__(self, url: str, timeout_s: float = 120, settings: Settings | None = None) -> None:
        """`settings` has the tokens, and whom to trust."""
        parts, settings = urlsplit(url), settings or Settings()
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl().rstrip("/")
        self._timeout_s, self._keys = timeout_s, Keys(settings)
        own_cert = settings.tls_cert if self.url == settings.local_url(settings.port) else ""
        self._tls = client_context(settings.tls_ca, own_cert) if parts.scheme == "https" else None
        self._opening: tuple[ssl.SSLContext | None, urllib.request.OpenerDirector] | None = None
        self.told_ns: int | None = None  # The collector's time in its answer to the last call, whatever that said.

    def check(self, role: Role) -> None:
        """Raises now if a file that such calls need cannot be used."""
        self._keys.of[role].current()
        self._opener()

    def get(self, question: str, **parameters: object) -> Any:
        """One of the routes under /api/v1, whose types are in `records.answers`. Parameters of None are left out."""
        query = urlencode({name: value for name, value in parameters.items() if value is not None})
        return self._call(urllib.request.Request(f"{self.url}/api/v1/{question}?{query}"), "read")

    def send(self, batch: bytes) -> Json:
        headers = {"Content-Type": BATCH_MEDIA_TYPE}
        answer = self._call(urllib.request.Request(f"{self.url}/api/v1/batches", batch, headers), "write")
        if "stored" not in answer:
            raise self._stranger()
        return answer

    def is_up(self) -> bool:
        try:
            return "laggard" in self._call(urllib.request.Request(f"{self.url}/healthz?alive"))
        except LaggardError:
            return False

    def now_ns(self) -> int:
        """The collector's time, which its rows carry. This host's, if it does not answer."""
        self.is_up()
        return self.told_ns or time.time_ns()

    def _opener(self) -> urllib.request.OpenerDirector:
        tls = self._tls.get() if self._tls else None
        if not self._opening or self._opening[0] is not tls:
            self._opening = tls, opener_for(self.url, tls)
        return self._opening[1]

    def _call(self, request: urllib.request.Request, role: Role | None = None) -> Json:
        self.told_ns = None
        try:
            opener, tokens = self._opener(), self._keys.of[role].current() if role else []
        except LaggardError as error:
            raise Unavailable(str(error)) from None
        if tokens:
            request.add_unredirected_header("Authorization", f"Bearer {tokens[0]}")
        try:
            with opener.open(request, timeout=self._timeout_s) as response:
                self.told_ns = _time_in(response.headers)
                answer = json.load(response)
        except urllib.error.HTTPError as error:
            self.told_ns = _time_in(error.headers)
            raise self._from_status(error, role) from None
        except OSError as error:
            raise self._unreached(error.reason if isinstance(error, urllib.error.URLError) else error) from None
        except (ValueError, http.client.HTTPException):
            raise self._stranger() from None
        if not isinstance(answer, dict):
            raise self._stranger()
        return answer

    def _unreached(self, reason: object) -> Unavailable:
        if isinstance(reason, ssl.SSLCertVerificationError):
            return Unavailable(
                f"the certificate of {self.url} is not trusted ({reason.verify_message.rstrip('.')}); "
                "give its authority with --tls-ca, and call it by a name that it holds"
            )
        if isinstance(reason, ssl.SSLError) and reason.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return Unavailable(f"{self.url} does not speak TLS; write its URL with http://, or give it --tls-cert")
        return Unavailable(
            f"no collector answers at {self.url} ({getattr(reason, 'strerror', None) or reason}); "
            "start one with `laggard up`, or give its URL"
        )

    def _from_status(self, error: urllib.error.HTTPError, role: Role | None) -> LaggardError:
        with error:
            if 300 <= error.code < 400:
                return Unavailable(f"{self.url} redirects, which is never followed; give the collector's own URL")
            try:
                message = str(json.load(error)["laggard_error"])
            except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException):
                if error.code == 413:
                    return TooLarge(f"a proxy in front of {self.url} answers 413; raise its limit on a body's size")
                return self._stranger(f" (HTTP {error.code})")
        if role and "WWW-Authenticate" in error.headers:
            return Denied(f"{self.url} answers {error.code}: {message}; give it with {how_to_give(role)}")
        return Refused(message) if error.code in (400, 404, 413) else Unavailable(message)

    def _stranger(self, detail: str = "") -> Unavailable:
        return Unavailable(f"what answers at {self.url} is not a Laggard collector{detail}; check the URL and port")


def client_for(settings: Settings, timeout_s: float = 120) -> Client:
    return Client(settings.collector_url, timeout_s, settings)
