"""Reads a recording's JSON files, and says where one is broken."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from laggard.errors import LaggardError
from laggard.files.text import MAX_LINE_CHARS, check_swelling, line_batches, opened


def json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line number. Blank lines are passed over."""
    check_swelling(path, str(path))
    for number, line in enumerate(chain.from_iterable(line_batches(path, str(path), MAX_LINE_CHARS)), 1):
        if line := line.strip("\x1a \t\r\n"):
            yield number, _parse(line, f"{path}, line {number}", "mend or remove that line")


def json_object(path: Path) -> dict[str, Any]:
    with opened(path, str(path)) as text:
        content = text.read(MAX_LINE_CHARS + 1)
    if len(content) > MAX_LINE_CHARS:
        raise LaggardError(f"{path}: over {MAX_LINE_CHARS >> 20} MiB; it should hold one small JSON object")
    return _parse(content.rstrip("\x1a"), str(path), "mend it or copy it again")


def _parse(text: str, where: str, fix: str) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise LaggardError(f"{where}: torn or not JSON ({error}); {fix}") from None
    except RecursionError:
        raise LaggardError(f"{where}: nested too deeply; {fix}") from None
    if not isinstance(value, dict):
        raise LaggardError(f"{where}: not a JSON object; {fix}")
    return value
