"""Wraps an engine's methods so that a fault in a hook never reaches the engine."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from time import monotonic_ns
from typing import Any

from laggard.records.engines import ENGINES, FRONT_END, SCHEDULER
from laggard.records.wire import FAMILY_ENV
from laggard.sdk import Recorder
from laggard.sdk.channel import warn
from laggard.sdk.labels import label
from laggard.sdk.process import lineage

_WARNED_ENV = "LAGGARD_WARNED"


class NotUnderstood(Exception):
    """This engine lacks something that a hook needs."""


class Plugin:
    """One engine's hooks in this process. `engine` is its key in `records.engines`, and the name of its package."""

    def __init__(self, engine: str) -> None:
        self._engine, self._known = engine, ENGINES[engine]
        self._recorder: Recorder | None = None
        self._not_visible: list[str] = []
        self._installed = False
        self.faults = 0
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._recorder = None

    def install(self, parts: Mapping[str, Callable[[], None]]) -> None:
        """Installs each part's hooks once. A part that this version does not fit is left out, and the others work."""
        if self._installed:
            return
        self._installed = True
        # An engine loads plugins before it starts its other processes, so they all inherit this.
        os.environ.setdefault(FAMILY_ENV, lineage()[0])
        title, version = self._known.title, self._version()
        if self._known.is_too_old(version):
            if not os.environ.get(_WARNED_ENV):
                self.recorder(FRONT_END)  # No hook will make one, and reports should say why they are empty.
            self._say(f"Not recording: {title} {version} is too old. Upgrade {title} to {self._known.oldest} or later.")
            return
        reasons = {}
        for part, install_part in parts.items():
            try:
                install_part()
            except Exception as error:
                reasons[part] = str(error) if isinstance(error, NotUnderstood) else type(error).__name__
        if reasons:
            self._cannot_see(", ".join(reasons), "; ".join(reasons.values())[:100])

    def recorder(self, process: str) -> Recorder:
        """Made at first use, since short-lived helpers load plugins too.

        The first role names the process, except that the scheduler's process always has the scheduler's name.
        """
        if self._recorder is None:
            self._recorder = Recorder(process=process, engine=self._engine, version=self._version())
            for sentence in self._not_visible:
                self._recorder.not_visible(sentence)
        elif process == SCHEDULER:
            self._recorder.describe(process=process)
        return self._recorder

    def wrap(
        self,
        owner: Any,
        method: str,
        *,
        before: Callable[..., Any] | None = None,
        after: Callable[..., None] | None = None,
    ) -> None:
        """`before(*args)` runs first; `after(its value, the method's result, *args)` runs if the method returned.

        Hooks see the positional arguments and then any keyword arguments, and should take `*_` for the rest.
        """
        original = getattr(owner, method)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            seen = (*args, *kwargs.values()) if kwargs else args
            value = None
            if before:
                try:
                    value = before(*seen)
                except Exception as error:
                    self.failed(error)
            result = original(*args, **kwargs)
            if after:
                try:
                    after(value, result, *seen)
                except Exception as error:
                    self.failed(error)
            return result

        setattr(owner, method, wrapper)

    def wrap_timed(self, owner: Any, method: str, after: Callable[[int, Any, tuple[Any, ...]], None]) -> None:
        """A cheaper `wrap`, for each step: `after(when it began, its result, the arguments)`."""
        original = getattr(owner, method)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start_ns = monotonic_ns()
            result = original(*args, **kwargs) if kwargs else original(*args)
            try:
                after(start_ns, result, (*args, *kwargs.values()) if kwargs else args)
            except Exception as error:
                self.failed(error)
            return result

        setattr(owner, method, wrapper)

    def failed(self, error: Exception) -> None:
        """A hook met something that its check at start could not show."""
        self.faults += 1
        if self.faults == 1:
            # Only an AttributeError's text is sure to hold nothing of a prompt.
            why = str(error)[:100] if isinstance(error, AttributeError) else type(error).__name__
            self._cannot_see("some records", why)
        if self._recorder:
            self._recorder.failed(error)

    def _cannot_see(self, parts: str, why: str) -> None:
        title, oldest = self._known.title, self._known.oldest
        engine = f"{title} {self._version() or 'of unknown version'}"
        fix = f"Upgrade {title} if it is older than {oldest}, and else Laggard."
        self._say(label(f"Not recording {parts}: {engine} is not understood ({why}). {fix}"))

    def _say(self, sentence: str) -> None:
        """Warns once, although each process finds it out: those started later inherit the mark."""
        self._not_visible.append(sentence)
        if self._recorder:
            self._recorder.not_visible(sentence)
        if not os.environ.get(_WARNED_ENV):
            os.environ[_WARNED_ENV] = "1"
            warn(f"{sentence} The engine runs on.")

    def _version(self) -> str:
        return getattr(sys.modules.get(self._engine), "__version__", "")


def find(module: str, name: str, *methods: str) -> Any:
    """The class, if it has all these methods."""
    try:
        owner = getattr(importlib.import_module(module), name)
    except Exception:
        raise NotUnderstood(f"no {name} in {module}") from None
    for method in methods:
        if not callable(getattr(owner, method, None)):
            raise NotUnderstood(f"no {name}.{method}")
    return owner


def require_plain(owner: Any, *methods: str) -> None:
    for method in methods:
        if inspect.iscoroutinefunction(getattr(owner, method)):
            raise NotUnderstood(f"{owner.__name__}.{method} is a coroutine")


def attribute(owner: Any, path: str) -> Any:
    """By a dotted path, or None if any part is missing."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner
