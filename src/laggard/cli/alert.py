"""`laggard alert test`."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

from laggard.alerts.webhooks.post import post, signing_key
from laggard.cli.parser import settings_of
from laggard.errors import LaggardError
from laggard.records.alerts import Alert
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR
from laggard.runtime.config.receivers import parse_receiver
from laggard.runtime.links import range_link


def test(args: argparse.Namespace) -> int:
    settings, now_ns = settings_of(args), time.time_ns()
    if not (receivers := list(map(parse_receiver, settings.webhook))):
        raise LaggardError("no webhook to test; give one, like --webhook https://example.com/hook")
    last_hour = TimeRange(now_ns - HOUR, now_ns)
    sample = Alert(
        "LaggardTest",
        now_ns,
        "This is a test from `laggard alert test`. Nothing is wrong.",
        description="A real alert says here why the tail is bad.",
        cause="queueing (an example)",
        culprit="tenant example",
        advice="Nothing to do.",
        range_url=range_link(settings.public_dashboard_url, last_hour, Selection()),
        request_url=range_link(settings.public_dashboard_url, last_hour, Selection(), "slow"),
    )
    key = signing_key(settings.webhook_secret, settings.data_dir)
    with ThreadPoolExecutor() as threads:
        attempts = list(threads.map(lambda receiver: post(receiver, sample, key, now_ns), receivers))
    failures = []
    for receiver, attempt in zip(receivers, attempts, strict=True):
        if attempt.error:
            failures.append(f"{receiver.name} ({attempt.error})")
        else:
            print(f"Sent a sample alert to the {receiver.name}.")
    if failures:
        raise LaggardError(f"the sample did not reach the {', '.join(failures)}; check the URL, and that it is up")
    return 0
