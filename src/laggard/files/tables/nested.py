"""Finds the lists of requests in a JSON value, however deep they lie."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from laggard.files.json_values import MAX_DEPTH, Path, leaves
from laggard.files.tables.fields import REQUEST_NAMES, SIGNS, stem, words
from laggard.files.tables.statistics import sums_up_requests

MAX_PARTS = 8  # An object with more like objects in it is a list of them, by their ids.
_OUTCOMES = ("success", "error", "status", "http_status")
_LOOKED_AT = 20  # Of a list's records at each end. The first may be failures, without times.
_OF_REQUESTS = re.compile(
    r"(request|record|result|row|log|item|sample|run|trial|measurement|response|metric|iteration|detail|turn)s"
    r"|queries|data|raw|^(calls|per_request)?$"
)
_OF_ONE_REQUEST = re.compile(r"tool|step|retriev|search|chunk|stage")
_MAX_ATTEMPTS = 3
_NOT_ALL = re.compile(r"slowest|fastest|worst|outlier|example|preview|(^|_)(top|first|last|sample)_")


class RequestList(NamedTuple):
    path: Path
    parent: dict[str, Any]
    records: list[Any]

    @property
    def key(self) -> str:
        return next((key for key in reversed(self.path) if isinstance(key, str)), "")

    @property
    def is_partial(self) -> bool:
        is_warm_up = any("warmup" in "".join(words(str(key))) for key in self.path)
        return is_warm_up or bool(_NOT_ALL.search("_".join(words(self.key))))


def is_request(record: Any) -> bool:
    paths = [path for path, _ in leaves(record, (), in_lists=False)] if type(record) is dict else []
    fields = {match.field for path in paths if (match := REQUEST_NAMES.match(str(path[-1])))}
    return bool(fields & {"e2e", "ttft", "end", "chunk_times", "decode"}) and not sums_up_requests(paths)


def request_lists(value: Any, path: Path = (), parent: dict[str, Any] | None = None) -> Iterator[RequestList]:
    if len(path) > MAX_DEPTH:
        return
    if type(value) is dict:
        if len(value) > MAX_PARTS and all(map(is_request, value.values())):
            yield RequestList(path, parent or {}, list(value.values()))
        elif records := _side_by_side(value):
            yield RequestList(path, value, records)
        else:
            for key, inner in value.items():
                yield from request_lists(inner, (*path, key), value)
    elif type(value) is list and value and type(value[0]) in (dict, list):
        if are_requests(value[:_LOOKED_AT] + value[-_LOOKED_AT:]):
            yield RequestList(path, parent or {}, value)
        else:
            for at, inner in enumerate(value):
                yield from request_lists(inner, (*path, at), parent)


def other_lists(document: Any) -> list[RequestList]:
    """Where no name is known, any list of objects may be the one. A flag can then name its columns."""
    found = list(leaves(document, (), in_lists=False))
    if (
        type(document) is not dict
        or is_request(document)
        or sums_up_requests([path for path, _ in leaves(document, ())])
    ):
        return []
    return [
        RequestList(path, {}, each) for path, each in found if type(each) is list and each and type(each[0]) is dict
    ]


def are_requests(records: list[Any]) -> bool:
    """One that has a latency of its own may hold a list too: a run its `requests`, or a request its `tool_calls`."""
    record = next(filter(is_request, records), None)
    if record is None:
        return False
    lists = {"_".join(words(each.key)): len(each.records) for each in request_lists(record)}
    sizes = {key: size for key, size in lists.items() if _OF_REQUESTS.search(key) and not _OF_ONE_REQUEST.search(key)}
    names = set(map(stem, record))
    if "requestid" in names or not names & {"latency", "e2elatency", "ttft"}:
        return "requestid" in names or not sizes
    has_load = any(sign.field == "swept" for sign in map(SIGNS.match, record) if sign)
    return not any(size > _MAX_ATTEMPTS and (has_load or "request" in key) for key, size in sizes.items())


def has_outcomes(records: list[Any]) -> bool:
    keys = {key for record in records if type(record) is dict for key in record}
    return any(match.field in _OUTCOMES for match in map(REQUEST_NAMES.match, keys) if match)


def _side_by_side(value: dict[str, Any]) -> list[dict[str, Any]]:
    """The records of an object such as {"latencies": [...], "ttfts": [...]}."""
    lists = {key: each for key, each in value.items() if type(each) is list and each and type(each[0]) is not dict}
    fields = {
        key: match.field for key in lists if (match := REQUEST_NAMES.match(key)) and type(lists[key][0]) is not list
    }
    timed = [key for field in ("e2e", "ttft") for key in fields if fields[key] == field]
    if not timed:
        return []
    size = len(lists[timed[0]])  # Lists of other lengths lack some requests, so their places mean nothing.
    alike = {key: each for key, each in lists.items() if len(each) == size}
    return [dict(zip(alike, row, strict=True)) for row in zip(*alike.values(), strict=True)]
