"""Writing to a terminal: messages, progress and tables."""

import contextlib
import sys
import textwrap
import time
from collections.abc import Iterable, Sequence

from laggard.runtime.escaping import plain

WIDTH = 100
ID_END_CHARS = 8


def clipped(text: str, width: int) -> str:
    text = plain(text)
    return text if len(text) <= width else f"{text[: width - 1]}…"


def clipped_id(text: str, width: int) -> str:
    """A router may begin every id with the same long text, so the end stays."""
    text = plain(text)
    return text if len(text) <= width else f"{text[: width - ID_END_CHARS - 1]}…{text[-ID_END_CHARS:]}"


def wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(plain(text), WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def bullets(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in wrapped(f"- {text}", "  ")]


def paragraphs(*blocks: Sequence[str]) -> str:
    """Each block is some lines. An empty one is left out."""
    return "\n\n".join("\n".join(block) for block in blocks if block)


def say(message: str) -> None:
    """One line on standard error, which may have gone away under a running engine."""
    with contextlib.suppress(OSError):
        print(f"laggard: {plain(message)}", file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> list[str]:
    """The first columns are text and stand left; the rest are figures and stand right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if position < text_columns else cell.rjust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


class Progress(contextlib.AbstractContextManager["Progress"]):
    """Silent for quick work. Then one line that a terminal overwrites, or a line every few seconds in a log."""

    def __init__(self) -> None:
        self._on_screen, self._shown = sys.stderr.isatty(), False
        self._next = time.monotonic() + 1

    def __call__(self, message: str) -> None:
        if time.monotonic() < self._next:
            return
        self._next, self._shown = time.monotonic() + (0.2 if self._on_screen else 5), True
        if self._on_screen:
            print(f"\r\x1b[K{clipped(message, 78)}", end="", file=sys.stderr, flush=True)
        else:
            say(message)

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self._shown and self._on_screen:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._shown = False
