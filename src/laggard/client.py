"""Calls a collector's API. Standard library only."""

import http.client
import ipaddress
import json
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlencode, urlsplit

from laggard.errors import LaggardError
from laggard.records.wire import AGAIN_HEADER, BATCH_MEDIA_TYPE
from laggard.settings import Settings

Json = dict[str, Any]


class Unavailable(LaggardError):
    """No answer, or one that may be better later."""


class Refused(LaggardError):
    """The collector understood, and will never take this."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def opener_for(url: str) -> urllib.request.OpenerDirector:
    # An HTTP_PROXY meant for the internet cannot reach this machine's loopback.
    proxies = urllib.request.ProxyHandler({} if is_loopback(urlsplit(url).hostname or "") else None)
    return urllib.request.build_opener(proxies, _NoRedirects)


class Client:
    def __init__(self, url: str, timeout_s: float = 120) -> None:
        parts = urlsplit(url)
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl().rstrip("/")
        self._timeout_s = timeout_s
        self._opener = opener_for(url)

    def get(self, question: str, **parameters: object) -> Json:
        """One of the routes under /api/v1. Parameters that are None are left out."""
        query = urlencode({name: value for name, value in parameters.items() if value is not None})
        return self._call(urllib.request.Request(f"{self.url}/api/v1/{question}?{query}"))

    def send(self, batch: bytes, again: bool = False) -> Json:
        """`again` says that an earlier try may have been stored."""
        headers = {"Content-Type": BATCH_MEDIA_TYPE} | ({AGAIN_HEADER: "1"} if again else {})
        answer = self._call(urllib.request.Request(f"{self.url}/api/v1/batches", batch, headers))
        if "stored" not in answer:
            raise self._stranger()
        return answer

    def is_up(self) -> bool:
        try:
            return "laggard" in self._call(urllib.request.Request(f"{self.url}/healthz"))
        except LaggardError:
            return False

    def _call(self, request: urllib.request.Request) -> Json:
        try:
            with self._opener.open(request, timeout=self._timeout_s) as response:
                answer = json.load(response)
        except urllib.error.HTTPError as error:
            raise self._from_status(error) from None
        except OSError as error:
            reason = getattr(error, "reason", error)
            raise Unavailable(
                f"no collector answers at {self.url} ({getattr(reason, 'strerror', None) or reason}); "
                "start one with `laggard up`, or give its URL"
            ) from None
        except (ValueError, http.client.HTTPException):
            raise self._stranger() from None
        if not isinstance(answer, dict):
            raise self._stranger()
        return answer

    def _from_status(self, error: urllib.error.HTTPError) -> LaggardError:
        with error:
            try:
                message = str(json.load(error)["laggard_error"])
            except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException):
                return self._stranger(f" (HTTP {error.code})")
        return Refused(message) if error.code in (400, 404, 413) else Unavailable(message)

    def _stranger(self, detail: str = "") -> Unavailable:
        return Unavailable(f"what answers at {self.url} is not a Laggard collector{detail}; check the URL and port")


def client_for(settings: Settings, timeout_s: float = 120) -> Client:
    return Client(settings.collector_url, timeout_s)
