"""Reads a file of JSON values: one document, one a line, or several documents in a row."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from laggard.files.file import File

MAX_DOCUMENT_CHARS = 512 << 20
MAX_DEPTH = 6
_FIRST_OBJECT = re.compile(r"\s*+\[?\s*+\{")
_TOKEN = re.compile(r'"((?:[^"\\]++|\\.)*+)(?:"(\s*:)?|\\?\Z)|[{}]', re.DOTALL)
_OBJECT_BELOW = re.compile(r'^\{\s*"[^"]', re.MULTILINE)  # In CSV the quote would be doubled.
_DOCUMENT = re.compile(r'\s*+(\{|\[\s*+([\[{"]|$))')
_VALUE = re.compile(r"\S")
_decode_at = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name)).raw_decode

Path = tuple[str | int, ...]  # Keys, and places in lists.


class ObjectKeys(NamedTuple):
    names: set[str]
    whole: bool  # False: the object goes on past the file's head, or is cut off.


def holds_objects(file: File) -> bool:
    """A program's output may have other lines above them."""
    return bool(_FIRST_OBJECT.match(file.head) or len(_OBJECT_BELOW.findall(file.head)) > 1)


def first_keys(file: File) -> ObjectKeys:
    """The keys of the file's first object, alone or in an array, as far as its head shows them."""
    if not holds_objects(file):
        return ObjectKeys(set(), whole=True)
    below = None if _FIRST_OBJECT.match(file.head) else _OBJECT_BELOW.search(file.head)
    names: set[str] = set()
    depth = 0
    for token in _TOKEN.finditer(file.head, below.start() if below else 0):
        if token[1] is None:
            depth += 1 if token[0] == "{" else -1
            if not depth:
                return ObjectKeys(names, whole=True)
        elif token[2] and depth == 1:
            names.add(token[1])
    return ObjectKeys(names, whole=False)


def leaves(value: Any, path: Path, in_lists: bool = True) -> Iterator[tuple[Path, Any]]:
    """The values within objects, and within lists of objects, each with its keys and places."""
    if len(path) <= MAX_DEPTH and type(value) is dict:
        for key, inner in value.items():
            yield from leaves(inner, (*path, key), in_lists)
    elif len(path) <= MAX_DEPTH and in_lists and type(value) is list and value and type(value[0]) is dict:
        for at, inner in enumerate(value):
            yield from leaves(inner, (*path, at))
    else:
        yield path, value


def json_items(file: File) -> Iterator[tuple[str, Any]]:
    """Each value, or each item of an array, with where it is."""
    for number, value in json_values(file):
        if isinstance(value, list):
            yield from ((f"item {position}", item) for position, item in enumerate(value, 1))
        else:
            yield f"line {number}", value


def json_values(file: File, skip: Callable[[int, str], None] | None = None) -> Iterator[tuple[int, Any]]:
    """Each value with the line on which it begins. NaN, which Python's tools write for no value, comes as None.

    With `skip`, a whole line that is not JSON goes there.
    """
    lines = ((number, line) for number, line in file.lines(MAX_DOCUMENT_CHARS) if line and not line.isspace())
    by_line = False
    for number, line in lines:
        try:
            values = _parse(file, line, [number])
        except json.JSONDecodeError as error:
            if not by_line and _DOCUMENT.match(line):
                yield from _documents(file, chain([(number, line)], lines))
            elif skip and line.endswith("\n"):
                skip(number, "it is not JSON")
            else:
                raise file.refusal(f"cut off or not JSON ({error.msg}); mend or remove that line", number) from None
        else:
            by_line = True
            yield from values


def _documents(file: File, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    numbers, parts, size = [], [], 0
    for number, line in lines:
        numbers.append(number)
        parts.append(line)
        if (size := size + len(line)) > MAX_DOCUMENT_CHARS:
            raise file.refusal(f"one JSON document of over {MAX_DOCUMENT_CHARS >> 20} MiB; save it as JSON Lines")
    text = "".join(parts)
    parts.clear()
    try:
        yield from _parse(file, text, numbers)
    except json.JSONDecodeError as error:
        line_number = numbers[min(error.lineno, len(numbers)) - 1]
        raise file.refusal(f"cut off or not JSON ({error.msg}); copy or save it again", line_number) from None


def _parse(file: File, text: str, numbers: list[int]) -> list[tuple[int, Any]]:
    """`numbers` are those of the text's lines."""
    try:
        try:
            return [(numbers[0], msgspec.json.decode(text))]
        except msgspec.DecodeError:
            return list(_parse_leniently(text, numbers))
    except RecursionError:
        raise file.refusal("nested too deeply to be a result file; check the path", numbers[0]) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise file.refusal("holds a number of thousands of digits; mend or remove it", numbers[0]) from None


def _parse_leniently(text: str, numbers: list[int]) -> Iterator[tuple[int, Any]]:
    line = start = end = 0
    while found := _VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        value, end = _decode_at(text, start)
        yield numbers[line], value
