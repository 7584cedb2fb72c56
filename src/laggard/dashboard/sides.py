"""The two sides of the Compare page, which its URL holds."""

import time

import streamlit as st

from laggard.dashboard import page, state
from laggard.dashboard.text import as_html, link
from laggard.errors import LaggardError
from laggard.records.answers.changes import SIDES
from laggard.records.answers.engines import LastChange
from laggard.records.selection import LABEL_PREFIX, is_selector
from laggard.records.summary import TimeRange
from laggard.records.times import DAY
from laggard.runtime.units import epoch_ns, typed_time

BY_TIME, BY_CHANGE = "time", "change"
NOW_STEP_NS = 5 * 10**9  # So that a click which changes only a chart finds the answer cached.
_EDGES = [f"{side}.{edge}" for side in SIDES for edge in ("from", "to")]  # In the URL, as epoch milliseconds.

Sides = tuple[dict[str, object], list[str]]  # The parameters of the question, and a name for each side.


def choose() -> Sides:
    values, files = dict(page.ask_context()["filters"]), state.opened_files()
    if of_files := files and files.sides:
        values[state.FILE_KEY] = of_files
    keys = [key for key in values if len(values[key]) > 1 and key != "shape"]
    keys += [key for key in [state.get("by")] if is_selector(key)]
    kinds = {BY_TIME: "Two time ranges", BY_CHANGE: "Before and after the last change"}
    kinds |= {key: _title(key) for key in keys}
    with st.container(horizontal=True):
        by = page.choose("Sides", "by", kinds, state.FILE_KEY if of_files else None)
        # Each kind has its own keys in the URL, so that a replica's name is never taken for a model's.
        url_keys = [f"{side}.{by}" for side in SIDES]
        options = list(dict.fromkeys([*values.get(by, ()), *filter(None, map(state.get, url_keys))]))
        if by == BY_CHANGE:
            return _around_the_last_change()
        in_url, sides = _two_values(by, options) if by != BY_TIME and options else _two_ranges()
    if any(state.get(key) != value for key, value in in_url.items()):
        st.html(f'<p class="pages">{link("Keep these sides in the link", state.href_here(in_url))}</p>')
    return sides


def _around_the_last_change() -> Sides:
    """The rollout itself is in neither side. They end where a selected range does."""
    found: LastChange = page.ask("last_change")
    if not (change := found["change"]):
        raise LaggardError("no engine restarted or changed in this range; pick a longer range, or other sides")
    end_ns = min(state.time_range().end_ns, _now_ns())
    asked = {"before": found["before"], "after": {"end_ns": str(max(end_ns, change["until_ns"])), **found["after"]}}
    spans = [TimeRange(int(side["start_ns"]), int(side["end_ns"])) for side in asked.values()]
    times = dict(zip(_EDGES, (t_ns // 10**6 for span in spans for t_ns in span), strict=True))
    filters = {key: value for key, value in found["after"].items() if is_selector(key)}
    by_time = link("Edit these times, or keep them in the link", state.href_here({"by": BY_TIME, **filters, **times}))
    st.html(f"<p><b>{state.moment_text(change['t_ns'])}:</b> {as_html(change['what'])}.<br>{by_time}</p>")
    parameters = {f"{side}.{name}": value for side, own in asked.items() for name, value in own.items()}
    where = f" on {filters['replica']}" if "replica" in filters else ""
    return dict(parameters), [state.span_text(*span) + where for span in spans]


def _now_ns() -> int:
    return time.time_ns() // NOW_STEP_NS * NOW_STEP_NS


def _title(key: str) -> str:
    name = key.removeprefix(LABEL_PREFIX)
    return f"Two values of {name}" if "." in key and key != state.FILE_KEY else f"Two {name}s"


def _two_values(by: str, options: list[str]) -> tuple[dict[str, str], Sides]:
    chosen = {}
    for side, default in zip(SIDES, options * 2, strict=False):
        titles = dict(zip(options, options, strict=True))
        chosen[f"{side}.{by}"] = page.choose(side.capitalize(), f"{side}.{by}", titles, default)
    return chosen, (dict(chosen), [f"{by.removeprefix(LABEL_PREFIX)} {each}" for each in chosen.values()])


def _two_ranges() -> tuple[dict[str, str], Sides]:
    """Typing one time puts all four in the URL, or the others would go on moving."""
    usual_ms = [t_ns // 10**6 for span in _range_and_the_one_before() for t_ns in span]
    in_url = {key: state.get(key, str(ms)) for key, ms in zip(_EDGES, usual_ms, strict=True)}
    edges_ns = {key: state.link_time_ns(key, text) for key, text in in_url.items()}
    for key, t_ns in edges_ns.items():
        _time_box(key, t_ns, in_url)
    if problem := st.session_state.pop("mistyped", None):
        raise LaggardError(problem)
    ranges = {side: TimeRange(edges_ns[f"{side}.from"], edges_ns[f"{side}.to"]) for side in SIDES}
    for side, span in ranges.items():
        if span.end_ns < span.start_ns:
            raise LaggardError(f"the side {side.capitalize()} ends before it starts; type its other time too")
    parameters = {f"{side}.{edge}": t_ns for side, span in ranges.items() for edge, t_ns in span._asdict().items()}
    return in_url, (dict(parameters), [state.span_text(*span) for span in ranges.values()])


def _range_and_the_one_before() -> tuple[TimeRange, TimeRange]:
    """Nothing lies before the whole of a file, so that is cut in two."""
    start_ns, end_ns = state.time_range()
    if state.opened_files() and not state.is_selected():
        start_ns, end_ns = (start_ns + end_ns) // 2, end_ns + 10**6
        return TimeRange(state.time_range().start_ns, start_ns), TimeRange(start_ns, end_ns)
    if not state.is_fixed():
        start_ns -= start_ns % NOW_STEP_NS
    after = TimeRange(start_ns, max(start_ns, min(end_ns, _now_ns())))
    return TimeRange(max(0, 2 * after.start_ns - after.end_ns), after.start_ns), after


def _time_box(key: str, t_ns: int, in_url: dict[str, str]) -> None:
    shown = state.local(t_ns)
    widget = state.widget(key, f"{shown:%Y-%m-%d %H:%M:%S}")
    # A time without a date lies around the end of the sides, which may have been long ago.
    latest_ns = min(time.time_ns(), int(in_url["after.to"]) * 10**6 + DAY // 2)

    def typed() -> None:
        try:
            moment = typed_time(st.session_state[widget], latest_ns, state.zone())
            state.change(in_url | {key: epoch_ns(moment) // 10**6})
        except LaggardError as error:
            st.session_state["mistyped"] = str(error)

    st.text_input(f"{key.replace('.', ', ').capitalize()} ({shown:%Z})", key=widget, on_change=typed)
