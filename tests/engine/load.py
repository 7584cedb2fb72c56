"""Streams without a break, straight to the engine and through the proxy, while a test does harm to Laggard."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

from lab.process import eventually
from laggard.errors import LaggardError
from tests.engine.calls import call
from tests.support.markers import CONTROL, SECRET

TEXT, TOKENS = "/v1/completions", 4
# With `echo`, the marker is in the completion too.
_BODY = {"prompt": SECRET, "echo": True, "stream": True, "max_tokens": TOKENS}


def behind_the_proxy(engine):
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", engine.proxy_port)) == 0

    eventually(listens)
    return SimpleNamespace(api=f"http://127.0.0.1:{engine.proxy_port}", model=engine.model)


class Load:
    """Leaving it raises the first failure of any call."""

    def __init__(self, engine):
        self._stop, self._pool, self._served = threading.Event(), ThreadPoolExecutor(2), [0, 0]
        self._callers = [self._pool.submit(self._call, *each) for each in enumerate((engine, behind_the_proxy(engine)))]

    def _call(self, way, target):
        while not self._stop.is_set():
            answer = call(target, f"{TEXT}?key={SECRET}", _BODY | {"user": CONTROL}, {"Authorization": SECRET})
            assert (answer.status, answer.usage["completion_tokens"]) == (200, TOKENS)
            self._served[way] += 1

    def goes_on(self):
        """For a second at least, and until each way has served a call that began after now."""
        before = list(self._served)

        def served_more():
            for caller in self._callers:
                if caller.done():
                    caller.result()
            return all(now >= then + 2 for now, then in zip(self._served, before, strict=True))

        time.sleep(1)
        eventually(served_more)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for caller in self._callers:
            caller.result()
        print(f"Calls served, none failed: {sum(self._served)}")


def records_again(engine, laggard, tenant):
    """Until a new call is stored with its steps, and judged by them."""

    def judged():
        assert call(engine, TEXT, _BODY | {"user": tenant}).status == 200
        time.sleep(0.5)
        with suppress(LaggardError):
            return any(row["tenant"] == tenant and row["from_steps"] for row in laggard.rows("verdicts"))

    eventually(judged, 120)
