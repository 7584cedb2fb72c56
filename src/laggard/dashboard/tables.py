"""Tables, as HTML so that a cell can be a link, each with a CSV download."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import streamlit as st

from laggard.dashboard import colours
from laggard.dashboard.text import as_html, html_sentence, link
from laggard.records.answers.figures import Figures, Level, is_rough
from laggard.runtime.units import number

ROUGH = "\\* Rough: fewer than 5 values lie beyond this percentile."
MAX_SHOWN_ROWS = 1000  # The download has all.
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_READ_AS_TEXT = re.compile(
    r"\s*([=+\-@＝＋－＠]|[\d.,($][\d\s.,:/%$()eE+-]*$|(true|false)$|[a-z]{3,9}[ -]\d{1,4}$)|[\t\r\n]",  # noqa: RUF001
    re.IGNORECASE,
)


class Cell(NamedTuple):
    text: str
    href: str = ""  # From `state.href`.
    cause: str = ""  # Puts that cause's swatch before the text.
    value: float | None = None  # What the download holds in place of the text.
    prose: bool = False  # It wraps, and its `commands` are set as code.


Value = Cell | str | float | None


def table(
    rows: Sequence[Mapping[str, Value]], name: str, text_columns: int = 1, height: int = 460, marked: int | None = None
) -> None:
    """Columns after the first few hold figures and stand right. `name` is the file's, and unique on the page.

    It scrolls past `height` pixels. The row at index `marked` is highlighted.
    """
    if not rows:
        return
    sides = {title: "" if n < text_columns else ' class="figure"' for n, title in enumerate(rows[0])}
    head = "".join(f"<th{side}>{as_html(title)}</th>" for title, side in sides.items())
    body = "".join(
        ('<tr class="marked">' if n == marked else "<tr>")
        + "".join(f"<td{side}>{_html(_cell(row.get(title)))}</td>" for title, side in sides.items())
        + "</tr>"
        for n, row in enumerate(rows[:MAX_SHOWN_ROWS])
    )
    with st.container(gap=None, horizontal_alignment="right"):
        st.html(
            f'<div class="rows" style="max-height:{height}px"><table><thead><tr>{head}</tr></thead>'
            f"<tbody>{body}</tbody></table></div>"
        )
        label = "CSV" if len(rows) <= MAX_SHOWN_ROWS else f"CSV of all {len(rows):,} rows"
        st.download_button(
            label, as_csv(rows), f"laggard-{name}.csv", "text/csv", f"csv-{name}", on_click="ignore", type="tertiary"
        )


def _cell(value: Value) -> Cell:
    if isinstance(value, Cell):
        return value
    if value is None or isinstance(value, str):
        return Cell(value or "")
    return Cell(f"{value:,}" if isinstance(value, int) else number(value), value=value)


def _html(cell: Cell) -> str:
    if cell.prose:
        return f'<span class="prose">{html_sentence(cell.text)}</span>'
    swatch = colours.swatch(cell.cause) if cell.cause else ""
    return swatch + (link(cell.text, cell.href) if cell.href else as_html(cell.text or "–"))


def as_csv(rows: Sequence[Mapping[str, Value]]) -> bytes:
    """With a byte-order mark, without which Excel does not read UTF-8."""

    def field(cell: Cell) -> object:
        if cell.value is not None:
            return cell.value
        return f"'{cell.text}" if _NOT_READ_AS_TEXT.match(cell.text) else cell.text

    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(field(Cell(title)) for title in rows[0])
    writer.writerows([field(_cell(row.get(title))) for title in rows[0]] for row in rows)
    return out.getvalue().encode("utf-8-sig", "replace")


def percentile_cell(figures: Figures | None, level: Level) -> Cell | None:
    """Put ROUGH under the table."""
    if figures is None:
        return None
    return Cell(number(figures[level]) + ("*" if is_rough(figures, level) else ""), value=figures[level])
