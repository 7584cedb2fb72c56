"""One attempt to deliver one alert."""

import base64
import hmac
import http.client
import json
import os
import ssl
import urllib.error
import urllib.request
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from laggard import __version__
from laggard.alerts.webhooks.formats import FORMATS
from laggard.records.alerts import Alert
from laggard.runtime.client import basic_login, opener_for
from laggard.runtime.config.receivers import SECRET_PREFIX, Receiver, parse_secret
from laggard.runtime.folders import write_whole

TIMEOUT_S = 15
MAX_RETRY_AFTER_S = 3600
SECRET_FILE = "webhook-secret"


class Attempt(NamedTuple):
    error: str = ""  # Empty if it arrived. It never quotes the URL or the answer, which may hold a secret.
    again: bool = False
    after_s: float = 0


def signing_key(configured: str, folder: Path) -> bytes:
    """Without a configured secret, one is made once and kept where only its owner can read it."""
    if configured:
        return parse_secret(configured, "webhook_secret")
    path = folder / SECRET_FILE
    if not path.exists():
        write_whole(path, SECRET_PREFIX.encode() + base64.b64encode(os.urandom(32)) + b"\n")
    return parse_secret(path.read_text(errors="replace"), str(path))


def message_id(alert: Alert) -> str:
    """The same on every retry, so that a receiver can tell."""
    return f"msg_{alert.fingerprint}_{alert.starts_ns}_{'firing' if alert.ends_ns is None else 'resolved'}"


def post(receiver: Receiver, alert: Alert, key: bytes, now_ns: int) -> Attempt:
    form, parts = FORMATS[receiver.kind], urlsplit(receiver.url)
    body = json.dumps(form.body(alert, now_ns)).encode()
    headers = {"Content-Type": "application/json", "User-Agent": f"laggard/{__version__}"}
    if form.signed:
        headers |= _signature(message_id(alert), now_ns // 10**9, body, key)
    headers |= basic_login(receiver.url)
    request = urllib.request.Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), body, headers)
    try:
        opener_for(receiver.url).open(request, timeout=TIMEOUT_S).close()
    except urllib.error.HTTPError as error:
        with error:
            wait = error.headers.get("Retry-After", "")
            after_s = min(int(wait), MAX_RETRY_AFTER_S) if wait.isdecimal() and len(wait) < 10 else 0
            return Attempt(f"HTTP {error.code}", error.code >= 500 or error.code in (408, 429), after_s)
    except (OSError, ValueError, http.client.HTTPException) as error:
        return Attempt(_why(error), again=True)
    return Attempt()


def _signature(name: str, now_s: int, body: bytes, key: bytes) -> dict[str, str]:
    """Standard Webhooks. Verifiers refuse an old timestamp, so each attempt is signed anew."""
    digest = hmac.digest(key, f"{name}.{now_s}.".encode() + body, "sha256")
    signature = f"v1,{base64.b64encode(digest).decode()}"
    return {"webhook-id": name, "webhook-timestamp": str(now_s), "webhook-signature": signature}


def _why(error: Exception) -> str:
    reason = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(reason, ssl.SSLCertVerificationError):
        return "its certificate is not trusted"
    if isinstance(reason, TimeoutError):
        return "no answer in time"
    return getattr(reason, "strerror", None) or "a broken answer"
