"""The view, which lives in the URL alone, so that every view is a link."""

import json
import os
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta, timezone
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode
from zoneinfo import ZoneInfo, available_timezones

import streamlit as st

from laggard.dashboard import FILE_LABEL, FILES_ENV
from laggard.errors import LaggardError
from laggard.records.answers.files import FilesRead
from laggard.records.selection import LABEL_PREFIX, Selection, is_selector
from laggard.records.summary import TimeRange
from laggard.runtime.units import DEFAULT_SINCE, since, time_span, utc

RANGE_KEYS = ("since", "from", "to")  # `from` and `to` outrank `since`, which stays as the way back.
FILE_KEY = LABEL_PREFIX + FILE_LABEL
SETTLES_NS = 60 * 10**9  # A range that ended longer ago gets no more verdicts.
_LAST_MS = TimeRange().end_ns // 10**6
_zones = cache(available_timezones)


class Files(NamedTuple):
    """What `laggard dashboard FILE` opened."""

    names: list[str]
    sides: list[str]  # The values of FILE_KEY, in the order given. Empty if the files are one run.
    read: FilesRead
    start_ns: int
    end_ns: int
    dated: bool


@cache
def opened_files() -> Files | None:
    """Their own range takes the place of `since`."""
    return Files(**json.loads(Path(os.environ[FILES_ENV]).read_bytes())) if os.environ.get(FILES_ENV) else None


def get(key: str, default: str = "") -> str:
    return st.query_params.get(key) or default


def shared() -> dict[str, str]:
    """What follows the reader from page to page: the range, the filters, `live` and `tz`."""
    kept = (*RANGE_KEYS, "live", "tz")
    return {key: value for key, value in st.query_params.items() if value and (key in kept or is_selector(key))}


def change(changes: Mapping[str, object]) -> None:
    """Sets keys in the URL, as one step of the browser's history. None or "" removes a key. Paging is reset."""
    st.query_params.from_dict(_merged(st.query_params.to_dict(), {"offset": None, **changes}))


def widget(name: str, value: object) -> str:
    """The key for a widget that shows this value from the URL.

    Each value has a widget of its own. Otherwise a browser that still has the last one would seem to choose that.
    """
    st.session_state[key := f"{name}-{value}"] = value
    return key


def href(page: str, changes: Mapping[str, object] | None = None) -> str:
    """The address of one of `links.PAGES` with the shared state and these keys. None removes a key."""
    query = urlencode(_merged(shared(), changes or {}))
    return f"./{page}?{query}" if query else f"./{page}"


def href_here(changes: Mapping[str, object]) -> str:
    """The address of this page, with its own keys too."""
    return href(st.session_state["page"], {**st.query_params.to_dict(), **changes})


def _merged(query: dict[str, str], changes: Mapping[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in {**query, **changes}.items() if value not in (None, "")}


def selection() -> Selection:
    return Selection.from_pairs(shared())


def is_selected() -> bool:
    return bool(get("from") or get("to"))


def is_fixed() -> bool:
    """Whether the range stays put as time passes."""
    return is_selected() or bool(opened_files())


def time_range() -> TimeRange:
    if not is_selected():
        files = opened_files()
        return TimeRange(files.start_ns, files.end_ns) if files else since(get("since", DEFAULT_SINCE))
    span = TimeRange(link_time_ns("from", get("from", "0")), link_time_ns("to", get("to", str(_LAST_MS))))
    if span.end_ns <= span.start_ns:
        raise LaggardError("this link's `to` is not after its `from`; pick a range")
    return span


def link_time_ns(key: str, text: str) -> int:
    if not re.fullmatch("[0-9]{1,13}", text) or int(text) > _LAST_MS:
        raise LaggardError(f"this link's `{key}` is not a time in epoch milliseconds; leave it out")
    return int(text) * 10**6


def range_keys(span: TimeRange) -> dict[str, object]:
    """For `change` and `href`."""
    return {"from": max(0, span.start_ns // 10**6), "to": -(-span.end_ns // 10**6)}


def range_parameters() -> dict[str, object]:
    """For the collector, whose clock then says when "now" is."""
    return dict(time_range()._asdict()) if is_fixed() else {"since": get("since", DEFAULT_SINCE)}


def live_is_on() -> bool:
    return get("live") not in ("0", "false")


def is_live() -> bool:
    return live_is_on() and not opened_files() and time_range().end_ns > time.time_ns() - SETTLES_NS


def zone() -> timezone:
    """As it stood at the end of the range, so that an axis never runs backwards when the clocks change."""
    # ZoneInfo would open whatever file the name leads to.
    if (name := get("tz", "UTC")) != "UTC" and name not in _zones():
        raise LaggardError("this link's `tz` is not a time zone; write it like Asia/Tokyo, or pick one")
    named = UTC if name == "UTC" else ZoneInfo(name)
    end = utc(min(time_range().end_ns, time.time_ns())).astimezone(named)
    return timezone(end.utcoffset() or timedelta(), end.tzname() or "")


def check() -> None:
    """Raises if the link cannot be read."""
    zone()
    selection()


def local(t_ns: int) -> datetime:
    return utc(t_ns).astimezone(zone())


def moment_text(t_ns: int) -> str:
    return f"{local(t_ns):%Y-%m-%d %H:%M:%S %Z}"


def span_text(first_ns: int, last_ns: int) -> str:
    return time_span(first_ns, last_ns, zone())
