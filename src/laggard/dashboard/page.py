"""What every page shares.

A page is a script in `views/`, listed in `links.PAGES`, that ends with `page.show(TITLE, draw)`. In `draw()`:

- `page.ask(route, **parameters)` asks the collector, adding the URL's range and filters. Annotate the answer
  with its type from `records.answers`.
- `page.choose(...)` and `state.get(key)` read the page's own keys from the URL; `state.change(...)` writes them.
- `state.href("slow", {"id": …})` is the address of a page with the same range and filters. It opens in place from
  `text.link`, a `tables.Cell` or a Markdown link.
- `drawing.draw_over_time` draws a figure with x values from `drawing.moments`; dragging over it sets the range.
  `drawing.mark_changes` adds those of `page.ask_changes()`.
- `tables.table` draws rows, and `colours` has each cause's look.
- Whatever came from traffic or the URL goes through `text`.
- `page.no_requests()` says what to do about an empty range. A `LaggardError` is shown as the page's error.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from html import escape
from typing import Any

import streamlit as st

from laggard.dashboard import source, state
from laggard.dashboard.text import as_html, as_text, html_sentence, link, sentence
from laggard.errors import LaggardError
from laggard.records.answers.engines import Change, Changes
from laggard.records.answers.health import Completeness, Context
from laggard.records.selection import LABEL_PREFIX
from laggard.records.shapes import SHAPES_BY_NAME, shape_bounds, shape_label
from laggard.records.summary import TimeRange
from laggard.runtime.client import Unavailable
from laggard.runtime.units import DEFAULT_SINCE, capital, several

REFRESH_S = 5


def ask(question: str, **parameters: object) -> Any:
    """A parameter outranks the URL's, and None leaves one out. Viewers share the answer, so do not change it."""
    asked = {**state.range_parameters(), **state.selection().pairs(), **parameters}
    return source.collector.ask(question, {name: value for name, value in asked.items() if value is not None})


def ask_context() -> Context:
    """What the range holds, whatever the filters."""
    context: Context = ask("context", **dict.fromkeys(state.selection().pairs()))
    return context


def ask_changes(**parameters: object) -> list[Change]:
    found: Changes = ask("changes", **parameters)
    return found["changes"]


def show(title: str, draw: Callable[[], None], live: bool = True, filters: Collection[str] | None = None) -> None:
    """Draws a page, and again every few seconds while Live is on. `filters` are those that it heeds, if not all."""
    st.html(f'<div class="heading"><h1>{as_html(title)}</h1>{_scope(filters)}</div>')
    again = live and state.is_live()
    # In containers, so that a banner which comes or goes does not move what follows to other places.
    banners, body = st.container(), st.container()
    try:
        with banners:
            _data_banners()
        with body:
            draw()
    except LaggardError as error:
        again = again or isinstance(error, Unavailable)
        with banners:
            say_error(error)
    # The style sheet shows "Loading" until this is there, and `browser.js` reads from it when to refresh.
    refresh = f' data-refresh-s="{REFRESH_S}"' if again else ""
    st.html(f'<span class="drawn" data-view="{escape(state.href_here({}))}"{refresh}></span>')


def say_error(error: LaggardError) -> None:
    after = " This page tries again by itself." if isinstance(error, Unavailable) else ""
    st.error(sentence(f"{capital(str(error))}.{after}"))


def _data_banners() -> None:
    completeness: Completeness = ask("completeness")
    if lacking := completeness["summary"]:
        banner(f"<b>{as_html(lacking)}</b> {link('See the sources', state.href('health'))}")
    said = []
    if files := state.opened_files():
        said.append(f"<b>Files:</b> {as_html(', '.join(files.names))}.")
        if skipped := files.read.get("skipped"):
            said.append(f"<b>Skipped: {link(several(skipped, 'row'), state.href('health'))}.</b>")
        if files.sides and not state.get(state.FILE_KEY) and st.session_state["page"] != "compare":
            said.append(f"They are pooled: pick one under File, or {link('compare them', state.href('compare'))}.")
        if not files.dated:
            said.append("They have no dates, so only lengths of time mean anything here.")
    if recording := ask_context()["recording"]:
        said.append(f"<b>This is a recording, not live traffic:</b> {as_html(recording)}")
    if said:
        banner(" ".join(said))


def _scope(heeded: Collection[str] | None) -> str:
    """The range and each filter, with the way back from it."""
    last = "whole file" if state.opened_files() else f"last {state.get('since', DEFAULT_SINCE)}"
    chips = [f"<span>{as_html(last)}</span>"]
    if state.is_selected():
        back = link(f"Back to the {last}", state.href_here({"from": None, "to": None}))
        chips = [f'<span class="chip">{state.span_text(*state.time_range())} {back}</span>']
    for key, value in state.selection().pairs().items():
        shown = as_html(f"{key.removeprefix(LABEL_PREFIX)}: {filter_label(key, value)}")
        if heeded is not None and key not in heeded:
            shown = f"<s>{shown}</s> does not apply here"
        chips.append(f'<span class="chip">{shown} {link("Clear", state.href_here({key: None}))}</span>')
    return "".join(chips)


def filter_label(key: str, value: str) -> str:
    return shape_label(shape_bounds(SHAPES_BY_NAME[value])) if key == "shape" and value in SHAPES_BY_NAME else value


def choose(
    label: str,
    key: str,
    options: Mapping[str, str],
    default: str | None = None,
    buttons: bool = False,
    typed: bool = False,
) -> str:
    """A choice kept in the URL under `key`. `options` maps values to their titles; the default is the first.

    If it may be `typed`, the caller must list what the URL holds among the options.
    """
    default = next(iter(options)) if default is None else default
    chosen = state.get(key) if state.get(key) in options else default
    widget = state.widget(f"choose-{key}", chosen)

    def changed() -> None:
        state.change({key: st.session_state[widget]})

    shared: dict[str, Any] = {"options": list(options), "key": widget, "on_change": changed}
    if buttons:
        titles = {value: as_text(title) for value, title in options.items()}
        st.segmented_control(
            label, format_func=titles.__getitem__, label_visibility="collapsed", required=True, **shared
        )
    else:
        st.selectbox(label, format_func=lambda value: options.get(value, value), accept_new_options=typed, **shared)
    return chosen


def no_requests() -> None:
    """Says why there may be none, and links to where there are some."""
    stored = ask_context()["stored"]
    if filters := state.selection().pairs():
        advice = link("Clear the filters", state.href_here(dict.fromkeys(filters))) + ", or pick a longer range."
    elif stored:
        everything = state.href_here(state.range_keys(TimeRange(stored["first_ns"], stored["last_ns"] + 1)))
        span = state.span_text(stored["first_ns"], stored["last_ns"])
        advice = f"The store has requests from {span}: {link('show those', everything)}."
    else:
        advice = html_sentence(
            "Start an engine with `laggard run -- vllm serve MODEL` and send it traffic, "
            "open a file with `laggard dashboard FILE`, or try `laggard demo`."
        )
    notice("No requests in this range.", advice)


def banner(html: str) -> None:
    st.html(f'<p class="banner">{html}</p>')


def notice(title: str, advice_html: str) -> None:
    st.html(f'<p class="notice"><b>{as_html(title)}</b> {advice_html}</p>')


def finding(text: str, colour: str = "var(--line)", more_html: str = "") -> None:
    """The page's answer, in a box at its top."""
    st.html(f'<div class="verdict" style="border-color:{colour}"><h2>{as_html(text)}</h2>{more_html}</div>')


def section(title: str, note: str = "") -> None:
    st.html(f'<div class="section"><h2>{as_html(title)}</h2><span>{as_html(note)}</span></div>')


def lines(texts: Sequence[str], title: str = "", note: str = "") -> None:
    """A list of sentences. Without any, the title is left out too."""
    if not texts:
        return
    if title:
        section(title, note)
    st.html(f'<ul class="lines">{"".join(f"<li>{html_sentence(text)}</li>" for text in texts)}</ul>')
