"""An alert as each kind of receiver wants it."""

import html
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote

from laggard.records import Json
from laggard.records.alerts import Alert
from laggard.runtime.config.receivers import Kind
from laggard.runtime.units import utc

RESEND_S = 60
LAPSES_AFTER_NS = 4 * RESEND_S * 10**9  # So an alert in Alertmanager outlives a restart, and not the collector.
SLACK_SECTION_CHARS = 3000
_NEVER = "0001-01-01T00:00:00Z"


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
    told = ("summary", "description", "cause", "culprit", "advice", "range_url", "request_url")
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
    title = f"{_status(alert).capitalize()}: {alert.summary}"
    why = {"": alert.description, "Cause: ": alert.cause, "Culprit: ": alert.culprit, "Fix: ": alert.advice}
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
