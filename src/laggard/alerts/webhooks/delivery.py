"""Delivers alerts. Each receiver has its own queue and thread, so a dead one delays no other."""

import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from laggard.alerts.webhooks.outbox import Queue
from laggard.alerts.webhooks.post import post
from laggard.records.alerts import Alert
from laggard.records.answers.alerts import Delivery
from laggard.runtime.config.receivers import Receiver

IDLE_S = 0.25
STOP_WAIT_S = 2

log = logging.getLogger(__name__)


class Webhooks:
    def __init__(self, receivers: Sequence[Receiver], folder: Path, key: bytes) -> None:
        def queue(receiver: Receiver) -> Queue:
            return Queue(receiver, folder, lambda alert, now_ns: post(receiver, alert, key, now_ns))

        self._queues = list(map(queue, dict.fromkeys(receivers)))
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(each,), daemon=True) for each in self._queues]

    def __enter__(self) -> "Webhooks":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """What is still on its way is sent again after the next start, with the same id."""
        self._stop.set()
        deadline = time.monotonic() + STOP_WAIT_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def send(self, alert: Alert) -> None:
        log.warning("%s: %r", "alert" if alert.ends_ns is None else "resolved", alert.summary)
        for queue in self._queues:
            queue.add(alert, time.time_ns())

    def deliveries(self) -> list[Delivery]:
        return [
            {"receiver": queue.receiver.name, "waiting": queue.waiting, "last_error": queue.last_error or None}
            for queue in self._queues
        ]

    def _run(self, queue: Queue) -> None:
        stopped = False
        while not stopped:
            stopped = self._stop.wait(IDLE_S)
            while queue.deliver_next(time.time_ns()):  # Also what the last pass of the rules has raised.
                pass
