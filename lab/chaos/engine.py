"""Plays an engine through the real recorder."""

from collections import deque
from pathlib import Path

from laggard.sdk import Recorder, Request

TOKENS = 3


class Engine:
    def __init__(self, socket: Path) -> None:
        self.recorder = Recorder(socket=socket, model="chaos")
        self._rank = self.recorder.rank(0)
        self._running: deque[list[Request]] = deque()
        self._sent = 0

    def step(self, numbers: range) -> None:
        """Requests of those numbers arrive, and those that came a few steps ago end."""
        new = [self.recorder.request(f"r{n}", tenant=f"t{n % 7}", prompt_tokens=n % 900) for n in numbers]
        self._running.append(new)
        self._sent += len(new)
        members = [request for batch in self._running for request in batch]
        tokens, prefill = {request.id: 1 for request in members}, [request.id for request in new]
        with self.recorder.step(tokens, prefill=prefill) as step, self._rank.step(step.number):
            for request in members:
                request.chunk()
        for request in self._running.popleft() if len(self._running) >= TOKENS else ():
            request.end()

    def finish(self) -> None:
        for _ in range(TOKENS):
            self.step(range(0))

    @property
    def is_answered_for(self) -> bool:
        """Whether its agent's spool holds or counts every request."""
        return self.recorder._channel._ends_safe >= self._sent
