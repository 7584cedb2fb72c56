"""Reads the labels that a user adds to requests. The commands and the recorder share it."""

import json

from laggard.records.rows import MAX_LABEL_CHARS

MAX_LABELS = 16


def parse_labels(value: object) -> dict[str, str]:
    """From `k=v,k=v`, a JSON object, a table, or a list of those.

    A ValueError finishes a sentence that begins with where the value came from. It repeats none of it.
    """
    labels: dict[str, str] = {}
    for each in value if isinstance(value, list) else [value]:
        labels |= _from_text(each) if isinstance(each, str) else _from_table(each)
    if len(labels) > MAX_LABELS:
        raise ValueError(f"has over {MAX_LABELS} labels; give fewer")
    if any(len(text) > MAX_LABEL_CHARS for text in (*labels, *labels.values())):
        raise ValueError(f"has a name or a value of over {MAX_LABEL_CHARS} characters; shorten it")
    # Bytes that are not UTF-8 reach Python as lone surrogates, which nothing can store.
    if any("\ud800" <= letter <= "\udfff" for text in (*labels, *labels.values()) for letter in text):
        raise ValueError("is not UTF-8 text; write it in that encoding")
    return labels


def _from_text(text: str) -> dict[str, str]:
    if text.lstrip().startswith("{"):
        try:
            table = json.loads(text)
        except (ValueError, RecursionError):
            raise ValueError("is not valid JSON; write it like version=2,zone=b") from None
        return _from_table(table)
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise ValueError('has a part that is not NAME=VALUE; write it like version=2,zone=b, or {"zones": "a,b"}')
    return {name.strip(): value.strip() for name, _, value in pairs}


def _from_table(table: object) -> dict[str, str]:
    if not isinstance(table, dict) or not all(isinstance(text, str) for text in table.values()):
        raise ValueError('is not a table of texts; write it like version=2,zone=b, or in a file labels.zone = "b"')
    return table
