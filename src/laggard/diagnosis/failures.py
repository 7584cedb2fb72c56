"""Keeps a cause whose code raises from spoiling the other causes' part of a verdict."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

WHOLE_DIAGNOSIS = "diagnosis"  # In place of a cause's name, where the code that all causes share raised.

log = logging.getLogger(__name__)
_logged: set[tuple[str, type]] = set()


class Failures:
    def __init__(self) -> None:
        self.names: set[str] = set()

    @contextmanager
    def isolating(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.add(name, error)

    def add(self, name: str, error: Exception) -> None:
        self.names.add(name)
        if (name, type(error)) not in _logged:
            _logged.add((name, type(error)))
            log.error("the code of %s failed, so verdicts go without it; please report this", name, exc_info=error)
