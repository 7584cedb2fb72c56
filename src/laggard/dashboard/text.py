"""Keeps text as text. Labels come from traffic, and an image tag in one would make the browser fetch it."""

import re
from html import escape

from laggard.records.answers.figures import Figure
from laggard.runtime.units import duration


def as_text(text: object) -> str:
    """For Markdown, which includes the labels of widgets."""
    # Links and :emoji: are found after escapes are read, so only a word joiner keeps them as text.
    unlinked = re.sub(r"(:(?=[^\s\d])|@|www)", "\\1\u2060", " ".join(str(text).split()), flags=re.IGNORECASE)
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", unlinked)


def sentence(text: str) -> str:
    """For Markdown: text in which `commands` stay commands."""
    parts = " ".join(text.split()).split("`")
    if len(parts) % 2 == 0:
        return as_text(text)
    return "".join(f" `{part}` " if position % 2 else as_text(part) for position, part in enumerate(parts))


def as_html(text: object) -> str:
    """For `st.html`, and for any text in a Plotly figure."""
    return escape(str(text), quote=False)


def html_sentence(text: str) -> str:
    """For `st.html`: `commands` and --flags are set as code."""
    return re.sub(r"`([^`]+)`|(?<![\w-])(--[a-z][\w-]+)", lambda m: f"<code>{m[1] or m[2]}</code>", as_html(text))


def link(text: object, href: str) -> str:
    """For `st.html`. `href` comes from `state.href`."""
    return f'<a href="{escape(href)}">{as_html(text)}</a>'


def figure_text(figure: Figure, value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.1f}×" if figure == "p99_over_p50" else duration(value)
