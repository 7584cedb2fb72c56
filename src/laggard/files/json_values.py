"""Reads a file of one JSON document, or of one a line."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec

from laggard.files.file import File

MAX_DOCUMENT_CHARS = 512 << 20


def json_values(file: File) -> Iterator[tuple[int, Any]]:
    """Each value with the line on which it begins. NaN and Infinity, which Python's tools write, come as floats."""
    lines = ((number, line) for number, line in file.lines(MAX_DOCUMENT_CHARS) if line.strip())
    for position, (number, line) in enumerate(lines):
        try:
            yield number, _parse(file, line, number)
        except json.JSONDecodeError as error:
            if position:
                raise file.refusal(f"cut off or not JSON ({error.msg}); mend or remove that line", number) from None
            yield number, _document(file, chain([(number, line)], lines))


def _document(file: File, lines: Iterator[tuple[int, str]]) -> Any:
    numbers, parts, size = [], [], 0
    for number, line in lines:
        numbers.append(number)
        parts.append(line)
        if (size := size + len(line)) > MAX_DOCUMENT_CHARS:
            raise file.refusal(f"one JSON document of over {MAX_DOCUMENT_CHARS >> 20} MiB; save it as JSON Lines")
    try:
        return _parse(file, "".join(parts), numbers[0])
    except json.JSONDecodeError as error:
        line_number = numbers[min(error.lineno, len(numbers)) - 1]
        raise file.refusal(f"cut off or not JSON ({error.msg}); copy or save it again", line_number) from None


def _parse(file: File, text: str, number: int) -> Any:
    try:
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:
            return json.loads(text)
    except RecursionError:
        raise file.refusal("nested too deeply to be a result file; check the path", number) from None
