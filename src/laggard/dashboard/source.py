"""Asks the collector for all viewers. Streamlit runs the pages in the launcher's process, which sets `collector`."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any

from cachetools import TTLCache

from laggard.runtime.client import Unavailable, client_for
from laggard.runtime.config.settings import Settings

TIMEOUT_S = 60
FRESH_S = 4
KEPT_PER_COST = 15  # An answer is kept this many times as long as it took, since the engine may share the host.
MAX_KEPT_S = 60
PATIENCE_S = 2.5  # How long to wait for an answer before a health check, and then for that check.


class _Question:
    def __init__(self) -> None:
        self.answer: Future[Any] = Future()
        self.asked_at, self.stale_at = time.monotonic(), float("inf")


class Collector:
    """A costly answer may take a minute, so a health check tells a collector that hangs from one that is busy."""

    def __init__(self, settings: Settings) -> None:
        self.client, self._prober = client_for(settings, TIMEOUT_S), client_for(settings, PATIENCE_S)
        self._questions = TTLCache[str, _Question](64, TIMEOUT_S + MAX_KEPT_S)
        self._lock = threading.Lock()
        self._silent_at = float("-inf")

    def ask(self, route: str, parameters: Mapping[str, object]) -> Any:
        """Viewers share the answer, so it must not be changed."""
        key = repr((route, sorted(parameters.items())))
        with self._lock:
            question = self._questions.get(key)
            if not question or time.monotonic() > question.stale_at:
                question = self._questions[key] = _Question()
                threading.Thread(target=self._fetch, args=(question, route, parameters), daemon=True).start()
        patience_s = 0 if self._was_just_silent() else max(0, question.asked_at + PATIENCE_S - time.monotonic())
        while not wait([question.answer], patience_s).done:
            if not self._lives() and not question.answer.done():
                raise Unavailable(
                    f"the collector at {self.client.url} does not answer; see whether it is stopped or overloaded"
                )
            patience_s = PATIENCE_S
        return question.answer.result()

    def _fetch(self, question: _Question, route: str, parameters: Mapping[str, object]) -> None:
        try:
            answer = self.client.get(route, **parameters)
        except Exception as error:
            question.stale_at = 0
            question.answer.set_exception(error)
        else:
            took_s = time.monotonic() - question.asked_at
            question.stale_at = question.asked_at + min(MAX_KEPT_S, max(FRESH_S, KEPT_PER_COST * took_s))
            question.answer.set_result(answer)

    def _was_just_silent(self) -> bool:
        """The sidebar and the page ask in turn, and need not both wait."""
        return time.monotonic() - self._silent_at < PATIENCE_S

    def _lives(self) -> bool:
        if self._was_just_silent():
            return False
        if not (lives := self._prober.is_up()):
            self._silent_at = time.monotonic()
        return lives


collector = Collector(Settings())
