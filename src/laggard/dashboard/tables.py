"""Tables, as HTML so that a cell can be a link, each with a CSV download."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from html import escape
from typing import Any, NamedTuple

import streamlit as st

from laggard.dashboard import colours
from laggard.dashboard.text import as_html, html_sentence, link
from laggard.records.answers.figures import Figures, Level, is_rough
from laggard.runtime.units import duration, number, utc

ROUGH = "\\* Rough: fewer than 5 values lie beyond this percentile."
MAX_SHOWN_ROWS = 1000  # The download has all.
LONG_CHARS = 28  # A longer text is cut short before it would push other columns out of view.
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_READ_AS_TEXT = re.compile(
    r"\s*([=+\-@＝＋－＠]|[\d.,($][\d\s.,:/%$()eE+-]*$|(true|false)$|[a-z]{3,9}[ -]\d{1,4}$)|[\t\r\n]",  # noqa: RUF001
    re.IGNORECASE,
)


Field = str | float | bool | datetime | None


class Cell(NamedTuple):
    text: str
    href: str = ""  # From `state.href`.
    cause: str = ""  # Puts that cause's swatch before the text.
    # What the download holds in place of the text: a column for each key, such as a unit, which follows the title.
    fields: Mapping[str, Field] | None = None
    prose: bool = False  # It wraps, and its `commands` are set as code.
    wraps: bool = False  # A few words that must all be read.


Value = Cell | str | float | None
Rows = Sequence[Mapping[str, Value]]


class Whole(NamedTuple):
    """For a table that shows one page of a longer list. `rows` is called on a click, outside Streamlit's script."""

    label: str
    rows: Callable[[], Rows]


def table(
    rows: Rows,
    name: str,
    text_columns: int = 1,
    height: int = 460,
    marked: int | None = None,
    about: Mapping[str, Value] = {},
    whole: Whole | None = None,
) -> None:
    """Columns after the first few hold figures and stand right. `name` is the file's, and unique on the page.

    It scrolls past `height` pixels. The row at index `marked` is highlighted. `about` is what only the page around it
    says, such as the latency that it is of. The download has that in each row.
    """
    if not rows:
        return
    sides = {title: "" if n < text_columns else ' class="figure"' for n, title in enumerate(rows[0])}
    head = "".join(f"<th{side}>{as_html(title)}</th>" for title, side in sides.items())
    titled = {title: f'{side} data-title="{escape(title)}"' for title, side in sides.items()}  # For phones.
    body = "".join(
        ('<tr class="marked">' if n == marked else "<tr>")
        + "".join(f"<td{side}>{_html(_cell(row.get(title)))}</td>" for title, side in titled.items())
        + "</tr>"
        for n, row in enumerate(rows[:MAX_SHOWN_ROWS])
    )
    with st.container(key=f"table-{name}", gap=None, horizontal_alignment="right"):
        st.html(
            f'<div class="rows" style="max-height:{height}px"><table><thead><tr>{head}</tr></thead>'
            f"<tbody>{body}</tbody></table></div>"
        )
        label = "CSV" if len(rows) <= MAX_SHOWN_ROWS else f"CSV of all {len(rows):,} rows"
        data = (lambda: as_csv(whole.rows(), about)) if whole else as_csv(rows, about)
        options: dict[str, Any] = {"key": f"csv-{name}", "on_click": "ignore", "type": "tertiary"}
        st.download_button(whole.label if whole else label, data, f"laggard-{name}.csv", "text/csv", **options)


def _cell(value: Value) -> Cell:
    if isinstance(value, Cell):
        return value
    if value is None or isinstance(value, str):
        return Cell(value or "")
    return Cell(f"{value:,}" if isinstance(value, int) else number(value), fields={"": value})


def _html(cell: Cell) -> str:
    if cell.prose and cell.text:
        return f'<span class="prose">{html_sentence(cell.text)}</span>'
    swatch = colours.swatch(cell.cause) if cell.cause else ""
    html = swatch + (link(cell.text, cell.href) if cell.href else as_html(cell.text or "–"))
    if cell.wraps:
        return f'<div class="wraps">{html}</div>'
    is_long = len(cell.text) > LONG_CHARS and not cell.fields
    return f'<div class="long" title="{escape(cell.text)}"><div>{html}</div></div>' if is_long else html


def as_csv(rows: Rows, about: Mapping[str, Value] = {}) -> bytes:
    """With a byte-order mark, without which Excel does not read UTF-8."""
    cells = [{title: _cell(value) for title, value in {**row, **about}.items()} for row in rows]
    columns = [
        (title, key)
        for title in (cells[0] if cells else ())
        for key in dict.fromkeys(key for row in cells for key in _fields(row[title])) or [""]
    ]
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_written(f"{title} {key}".strip()) for title, key in columns)
    writer.writerows([_written(_fields(row[title]).get(key)) for title, key in columns] for row in cells)
    return out.getvalue().encode("utf-8-sig", "replace")


def _fields(cell: Cell) -> Mapping[str, Field]:
    return cell.fields or ({"": cell.text} if cell.text else {})


def _written(field: Field) -> object:
    if isinstance(field, datetime):
        return f"{field:%Y-%m-%d %H:%M:%S}"  # Spreadsheets read no zone, so the column's title has it.
    return f"'{field}" if isinstance(field, str) and _NOT_READ_AS_TEXT.match(field) else field


def percentile_cell(figures: Figures | None, level: Level) -> Cell | None:
    """For a column in ms. Put ROUGH under the table."""
    if figures is None:
        return None
    rough = is_rough(figures, level)
    return Cell(number(figures[level]) + "*" * rough, fields={"": figures[level], "is rough": rough})


def duration_cell(ms: float, href: str = "") -> Cell:
    return Cell(duration(ms), href, fields={"ms": ms})


def share_cell(text: str, share: float) -> Cell:
    return Cell(text, fields={"%": round(100 * share, 4)})


def moment_cell(t_ns: int, zone: timezone, href: str = "") -> Cell:
    moment = utc(t_ns).astimezone(zone)
    offset = timezone(zone.utcoffset(None))  # Names such as CST stand for several zones.
    return Cell(f"{moment:%Y-%m-%d %H:%M:%S %Z}", href, fields={f"({offset})": moment})
