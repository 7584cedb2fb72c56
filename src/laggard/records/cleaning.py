"""Takes out of a text what may be a key, a prompt or a person's address. Doing so twice changes nothing more.

Every text of a row is cleaned before it is kept anywhere. A field that `_BY_FIELD` omits gets `clean_name`.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple
from urllib.parse import unquote

from laggard.records.rows import MAX_LABEL_CHARS, Records

PSEUDONYM_PREFIX = "user-"
# Callers cut a text here first, which bounds the time that it takes. A long password must still show its @.
MAX_CLEANED_CHARS = 4 * MAX_LABEL_CHARS
_DIGEST_CHARS = 12

# What follows the @ of a login, as against the revision in `org/model@rev`.
_HOST = r"(?:[\w.-]+/|[\w.-]+:\d{1,5}\b|[\w.-]+\.[^\W\d]{2,}\b|\d+\.\d+\.\d+\.\d+|\[[\w:.]+\])"
_NO_DIGEST = r"(?!sha\d+:)"  # As in `docker://image:tag@sha256:…`.
_USER_AND_COLON = r"[^/?#@\s:\[]*:(?!\d+(?:[/?#\s]|$))"  # What follows is no port.
_URL_LOGIN = re.compile(
    rf"""
    (?: (?<=http://) | (?<=https://) ) [^/?#\s]* @
    | (?<=://) [^/?#\s]* @ {_NO_DIGEST} (?={_HOST})
    | (?<=://) [^/?#@\s:]* : [^/?#\s]* @ {_NO_DIGEST}
    | (?<=://) {_USER_AND_COLON} [^@]* @ {_NO_DIGEST}  # A password with a slash or a space that nobody escaped.
    """,
    re.VERBOSE | re.IGNORECASE,
)
# A name that was too long has lost its end, or its middle to an ellipsis, and the @ or the ? may have gone with it.
_CUT_LOGIN = re.compile(rf"(?<=://)(?:{_USER_AND_COLON}|[^/?#\s]*(?:…|$)).*", re.DOTALL)
_URL_TAIL = re.compile(r"(?:\?|…|[#;](?=\S*=)).*", re.DOTALL)
_BARE_LOGIN = re.compile(rf"(?:(?<!\S)|(?<=^//))[^/?@\s:]*:[^/?\s]*@{_NO_DIGEST}(?={_HOST})")
_BARE_QUERY = re.compile(r"\?(?=[^\s=]*=).*", re.DOTALL)
_ADDRESS_LOGIN_OR_QUERY = re.compile(r"^[^/?\s:]*:[^/?\s]*@|\?\S.*", re.DOTALL)
_ESCAPED_URL = re.compile("%3A%2F%2F", re.IGNORECASE)
_INDEXES = re.compile(r"(?:[-_]\d{1,4}){1,3}\Z")  # An engine adds these to a call's id, to name its sequences.
_E_MAIL = re.compile(r"[^\s@]@(?:[\w-]+\.)+(?:[^\W\d_]{2,}|xn--[\w-]+)(?![\w-])")


def may_need_cleaning(text: str) -> bool:
    """False for nearly every name. It may be given many of them joined."""
    return "@" in text or "?" in text or "://" in text or "%3" in text


def clean_name(name: str) -> str:
    """Less the login and the query of any URL in it, with or without a scheme."""
    return _until_settled(name, lambda text: _BARE_QUERY.sub("", _BARE_LOGIN.sub("", _split_url(text)[0])))


def clean_address(address: str) -> str:
    """For what is known to be a path or a host, in which any login and any query is one."""
    return _until_settled(address, lambda text: _ADDRESS_LOGIN_OR_QUERY.sub("", clean_name(text)))


def clean_tenant(tenant: str) -> str:
    """One that holds an e-mail address becomes a pseudonym, which is the same on every host and in any case."""

    def once(text: str) -> str:
        text = _split_url(text)[0]
        # Before the rest, or `user:ann@example.com` would lose what looks like a login, and be everyone there.
        return PSEUDONYM_PREFIX + _digest(text.strip().lower()) if _E_MAIL.search(text) else clean_name(text)

    return _until_settled(tenant, once)


def clean_id(request_id: str) -> str:
    """Rows are joined by their ids, so a URL's query leaves a digest that keeps two of them apart."""

    def once(text: str) -> str:
        kept, tail = _split_url(text)
        if not tail:
            return kept
        indexes = found[0] if (found := _INDEXES.search(tail)) else ""
        ending = f"~{_digest(tail.removesuffix(indexes))}{indexes}"
        return kept[: MAX_LABEL_CHARS - 1 - len(ending)] + ending

    return _until_settled(request_id, once)


def error_name(text: str) -> str:
    """Some libraries put the message where its type belongs, and a message may quote the prompt."""
    name = text.partition(": ")[0]
    return clean_name(name) if len(name.split()) <= 2 else "error"


def _split_url(text: str) -> tuple[str, str]:
    """The text without its URLs' logins, up to the first query; and the rest of it."""
    if _ESCAPED_URL.search(text) and _split_url(plain := unquote(text)) != (plain, ""):
        text = plain
    if "://" not in text:
        return text, ""
    kept = _URL_LOGIN.sub("", text)
    was_cut = len(text) >= MAX_LABEL_CHARS or "…" in text.partition("://")[2]
    if was_cut and kept == text and (login := _CUT_LOGIN.search(text)):
        return text[: login.start()], login[0].partition("…")[2]
    tail = _URL_TAIL.search(kept, kept.index("://"))
    return (kept[: tail.start()], tail[0]) if tail else (kept, "")


def _until_settled(text: str, clean: Callable[[str], str]) -> str:
    """Taking one part out can bring together two others that make a login. Each pass takes one out, so it ends."""
    while may_need_cleaning(text) and (cleaned := clean(text)) != text:
        text = cleaned
    return text


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_DIGEST_CHARS]


_REMEMBERED = 4096
_IDS = ("id", "sequence", "request_ids", "engine_ids", "join_ids", "leaves", "silent", "preempted", "blocked")
_BY_FIELD: dict[str, Callable[[str], str]] = {
    **dict.fromkeys((*_IDS, "leg_key", "prefill_id"), clean_id),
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


def clean_columns(row_type: Any, columns: dict[str, list[Any]]) -> None:
    """Puts a cleaned list in place of each that needs it."""
    for name in _fields_of(row_type).names:
        if _needs_cleaning(name, columns[name]):
            columns[name] = [_cleaned(name, value) for value in columns[name]]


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
        if _needs_cleaning(name, values):
            for row, value in zip(rows, values, strict=True):
                setattr(row, name, _cleaned(name, value))


def _needs_cleaning(name: str, values: list[Any]) -> bool:
    texts = values if isinstance(values[0], str) else [*chain.from_iterable(map(_texts_in, values))]
    return may_need_cleaning(" ".join(texts)) and any(clean_field(name, text) != text for text in set(texts))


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
