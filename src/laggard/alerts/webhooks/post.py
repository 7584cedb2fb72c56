"""One attempt to deliver one alert, as its kind of receiver wants it."""

import base64
import hmac
import html
import http.client
import json
import os
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from laggard import __version__
from laggard.records import Json
from laggard.records.alerts import Alert
from laggard.runtime.client import basic_login, opener_for
from laggard.runtime.config.receivers import SECRET_PREFIX, Kind, Receiver, parse_secret
from laggard.runtime.folders import write_whole
from laggard.runtime.units import utc

RESEND_S = 60
LAPSES_AFTER_NS = 4 * RESEND_S * 10**9  # So an alert in Alertmanager outlives a restart, and not the collector.
SLACK_SECTION_CHARS = 3000
_NEVER = "0001-01-01T00:00:00Z"
TIMEOUT_S = 15
MAX_RETRY_AFTER_S = 3600
SECRET_FILE = "webhook-secret"


class Format(NamedTuple):
    body: Callable[[Alert, int], Any]  # Given the time of the attempt.
    signed: bool = False
    pause_s: float = 0  # Between two messages.
    repeats: bool = False  # It forgets an alert that it does not hear again.


def _time(t_ns: int) -> str:
    return utc(t_ns).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _status(alert: Alert) -> str:
    return "firing" if alert.ends_ns is None else "resolved"


def _one(alert: Alert, open_end: str) -> Json:
    labels = {re.sub(r"\W", "_", name, flags=re.ASCII): value for name, value in alert.labels.items() if value}
    told = ("summary", "description", "cause", "culprit", "advice", "change", "ending", "range_url", "request_url")
    return {
        "labels": labels | {"alertname": alert.name, "severity": alert.severity},
        "annotations": {name: value for name in told if (value := getattr(alert, name))},
        "startsAt": _time(alert.starts_ns),
        "endsAt": open_end if alert.ends_ns is None else _time(max(alert.ends_ns, alert.starts_ns)),
        "generatorURL": alert.range_url,
    }


def _webhook(alert: Alert, _now_ns: int) -> Json:
    one = {"status": _status(alert), **_one(alert, _NEVER), "fingerprint": alert.fingerprint}
    return {
        "version": "4",
        "groupKey": f"laggard:{alert.fingerprint}",
        "truncatedAlerts": 0,
        "status": one["status"],
        "receiver": "laggard",
        "notification_reason": "first notification" if alert.ends_ns is None else "all alerts resolved",
        "groupLabels": {"alertname": alert.name},
        "commonLabels": one["labels"],
        "commonAnnotations": one["annotations"],
        "externalURL": alert.range_url.partition("?")[0],
        "alerts": [one],
    }


def _slack(alert: Alert, _now_ns: int) -> Json:
    """Names from traffic go in plain text, where they can mention and link nobody."""
    status = _status(alert).capitalize() if alert.ending in ("", "recovered") else "Closed"
    title = f"{status}: {alert.summary}"
    why = {"": alert.description, "Cause: ": alert.cause, "Culprit: ": alert.culprit, "Fix: ": alert.advice}
    if alert.change not in alert.description:
        why["Change: "] = alert.change
    paragraphs = [title, "\n".join(lead + text for lead, text in why.items() if text)]
    texts: list[Json] = [
        {"type": "plain_text", "text": _for_slack(text), "emoji": False} for text in paragraphs if text
    ]
    links = {"This time range": alert.range_url, "A slow request": alert.request_url}
    linked = [f"<{html.escape(quote(url, ':/?&=%+[]'))}|{name}>" for name, url in links.items() if url]
    texts += [{"type": "mrkdwn", "text": link} for link in linked if len(link) <= SLACK_SECTION_CHARS]
    blocks = [{"type": "section", "text": text} for text in texts]
    return {"text": _for_slack(title), "mrkdwn": False, "unfurl_links": False, "blocks": blocks}


def _for_slack(text: str) -> str:
    escaped = html.escape(text, quote=False)
    if len(escaped) <= SLACK_SECTION_CHARS:
        return escaped
    return re.sub(r"&\w*$", "", escaped[: SLACK_SECTION_CHARS - 1]) + "…"


FORMATS: dict[Kind, Format] = {
    "webhook": Format(_webhook, signed=True),
    "slack": Format(_slack, pause_s=1),
    "alertmanager": Format(lambda alert, now_ns: [_one(alert, _time(now_ns + LAPSES_AFTER_NS))], repeats=True),
}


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
    return f"msg_{alert.fingerprint}_{alert.starts_ns}_{_status(alert)}"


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
