"""Wraps an engine's methods so that a fault in a hook never reaches the engine."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from laggard.sdk import Recorder
from laggard.sdk.channel import Channel, warn
from laggard.sdk.labels import label

_WARNED_ENV = "LAGGARD_WARNED"


class NotUnderstood(Exception):
    """This engine lacks something that a hook needs."""


class ProcessState:
    """The recorder of this process, made at first use: short-lived helpers load plugins too, and forks inherit."""

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self.not_visible: list[str] = []
        self.faults = 0
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._recorder = None

    def recorder(self, process: str) -> Recorder:
        """The first role names the process, except that the scheduler's process is always `engine`."""
        if self._recorder is None:
            version = getattr(sys.modules.get("vllm"), "__version__", "")
            self._recorder = Recorder(process=process, engine="vllm", version=version)
            for sentence in self.not_visible:
                self._recorder._channel.note_not_visible(sentence)
        elif process == "engine":
            self._recorder._channel.describe(process=process)
        return self._recorder

    def channel(self, process: str) -> Channel:
        return self.recorder(process)._channel

    def cannot_see(self, parts: str, why: str) -> None:
        """Says so once, although each process finds it out: those started later inherit the mark."""
        version = getattr(sys.modules.get("vllm"), "__version__", "of unknown version")
        sentence = label(f"Not recording {parts}: vLLM {version} is not understood ({why}). Try a newer Laggard.")
        self.not_visible.append(sentence)
        if self._recorder:
            self._recorder._channel.note_not_visible(sentence)
        if not os.environ.get(_WARNED_ENV):
            os.environ[_WARNED_ENV] = "1"
            warn(f"{sentence} The engine runs on.")

    def failed(self, error: Exception) -> None:
        """A hook met something that its check at start could not show."""
        self.faults += 1
        if self.faults == 1:
            # Only an AttributeError's text is sure to hold nothing of a prompt.
            why = str(error)[:100] if isinstance(error, AttributeError) else type(error).__name__
            self.cannot_see("some records", why)
        if self._recorder:
            self._recorder._channel.failed(error)


state = ProcessState()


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


def wrap(
    owner: Any, method: str, *, before: Callable[..., Any] | None = None, after: Callable[..., None] | None = None
) -> None:
    """`before(*args)` runs first; `after(its value, the method's result, *args)` runs if the method returned.

    Hooks see the positional arguments, with any keyword arguments behind them, and should take `*_` for the rest.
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
                state.failed(error)
        result = original(*args, **kwargs)
        if after:
            try:
                after(value, result, *seen)
            except Exception as error:
                state.failed(error)
        return result

    setattr(owner, method, wrapper)
