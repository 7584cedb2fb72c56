"""Plays engines, and a proxy that some of their calls pass, through the real recorder."""

from collections import deque
from pathlib import Path

from laggard.records.rows import PROXY
from laggard.sdk import Recorder, Request

TOKENS = 3
PROXIED_EVERY = 20


class Witness:
    def __init__(self, socket: Path, process: str) -> None:
        self.recorder = Recorder(socket=socket, process=process, model="chaos")
        self.seen = 0

    def request(self, number: int) -> Request:
        self.seen += 1
        return self.recorder.request(f"cmpl-{number:016x}", tenant=f"t{number % 7}", prompt_tokens=number % 900)

    @property
    def is_answered_for(self) -> bool:
        """Whether its agent's spool holds or counts every request."""
        return self.recorder._channel._ends_safe >= self.seen


class Proxy(Witness):
    def __init__(self, socket: Path) -> None:
        super().__init__(socket, PROXY)


class Engine(Witness):
    def __init__(self, socket: Path, proxy: Proxy) -> None:
        super().__init__(socket, "engine")
        self._proxy, self._rank = proxy, self.recorder.rank(0)
        self._running: deque[tuple[list[Request], list[Request]]] = deque()  # Its own, and the proxy's.

    def step(self, numbers: range) -> None:
        """Requests of those numbers arrive, and those that came a few steps ago end."""
        proxied = [self._proxy.request(number) for number in numbers if number % PROXIED_EVERY == 0]
        new = list(map(self.request, numbers))
        self._running.append((new, proxied))
        tokens = {request.id: 1 for own, _ in self._running for request in own}
        with self.recorder.step(tokens, prefill=[request.id for request in new]) as step, self._rank.step(step.number):
            for own, calls in self._running:
                for request in own + calls:
                    request.chunk()
        own, calls = self._running.popleft() if len(self._running) >= TOKENS else ([], [])
        for request in own + calls:
            request.end()

    def finish(self) -> None:
        for _ in range(TOKENS):
            self.step(range(0))
