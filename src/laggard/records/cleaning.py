"""Cleans every text of a row before it is kept anywhere. A field that is added to a row is cleaned as a name."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from laggard.records.redaction import (
    MAX_CLEANED_CHARS,
    clean_address,
    clean_id,
    clean_name,
    clean_tenant,
    may_need_cleaning,
)
from laggard.records.rows import Records

_REMEMBERED = 4096
_IDS = ("id", "sequence", "request_ids", "engine_ids", "join_ids", "leaves", "silent", "preempted")
_BY_FIELD: dict[str, Callable[[str], str]] = {
    **dict.fromkeys(_IDS, clean_id),
    **dict.fromkeys(("tenant", "culprit_tenant"), clean_tenant),
    "route": clean_address,
    # A request's id, or the name of something else.
    **dict.fromkeys(("culprit_name", "cause_subject", "subject"), lambda name: clean_name(clean_id(name))),
}
_OWN_SENTENCES = ("not_visible",)  # They show how a login is written.


class _Fields(NamedTuple):
    """Of one type of row: those that hold text."""

    names: list[str]
    texts: Callable[[Any], tuple[str, ...]]
    lists: list[Callable[[Any], list[str]]]
    tables: list[Callable[[Any], dict[str, str]]]


def clean_records(records: Records) -> None:
    for _, rows in records.tables():
        clean_rows(rows)


def clean_rows(rows: Sequence[Any]) -> None:
    """Changes them in place. They are of one type, and nearly always one look at them together shows them clean."""
    if not rows:
        return
    fields = _fields_of(type(rows[0]))  # type: ignore[arg-type]
    texts = [*chain.from_iterable(map(fields.texts, rows))]
    if fields.lists or fields.tables:
        for row in rows:
            for get_list in fields.lists:
                texts += get_list(row)
            for get_table in fields.tables:
                texts += chain.from_iterable(get_table(row).items())
    if may_need_cleaning(" ".join(texts)) and any(map(_may_change, filter(may_need_cleaning, set(texts)))):
        _clean_each(rows, fields.names)


def clean_field(name: str, text: str) -> str:
    """What is stored of this text in a field of that name."""
    return _remembered(name, text[:MAX_CLEANED_CHARS]) if may_need_cleaning(text) else text


@lru_cache(_REMEMBERED)
def _remembered(name: str, text: str) -> str:
    return _BY_FIELD.get(name, clean_name)(text)


def _may_change(text: str) -> bool:
    """In any field. Many ordinary names have an @."""
    return any(clean_field(name, text) != text for name in ("tenant", "route", "id"))


def _clean_each(rows: Sequence[Any], names: list[str]) -> None:
    for name in names:
        values = list(map(attrgetter(name), rows))
        plain = isinstance(values[0], str)
        texts = values if plain else chain.from_iterable(map(_texts_in, values))
        if any(clean_field(name, text) != text for text in set(texts)):
            for row, value in zip(rows, values, strict=True):
                setattr(row, name, _cleaned(name, value))


def _texts_in(value: list[str] | dict[str, str]) -> list[str]:
    return [*value, *value.values()] if isinstance(value, dict) else value


def _cleaned(name: str, value: Any) -> Any:
    """A new list or table, since rows may share one."""
    if isinstance(value, dict):
        return {clean_field(name, key): clean_field(name, text) for key, text in value.items()}
    return clean_field(name, value) if isinstance(value, str) else [clean_field(name, text) for text in value]


@cache
def _fields_of(row_type: Any) -> _Fields:
    def of_type(kind: Any) -> list[str]:
        return [
            each.name for each in dataclasses.fields(row_type) if each.type == kind and each.name not in _OWN_SENTENCES
        ]

    texts, lists, tables = of_type(str), of_type(list[str]), of_type(dict[str, str])
    return _Fields(
        texts + lists + tables,
        attrgetter(*texts) if len(texts) > 1 else lambda row: tuple(getattr(row, name) for name in texts),
        [attrgetter(name) for name in lists],
        [attrgetter(name) for name in tables],
    )
