"""HTML in which text stays text: only what `tag` made is left unescaped."""

from collections.abc import Iterable, Sequence
from html import escape

from laggard.runtime.escaping import plain


class Markup(str):
    """Safe to put in a page as it is."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """`class_` stands for `class`, and `text_anchor` for `text-anchor`."""
    listed = "".join(f' {key.rstrip("_").replace("_", "-")}="{_text(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{listed}>{joined(children)}</{name}>")


def joined(parts: Iterable[str]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else _text(part) for part in parts))


def section(title: str, *parts: str) -> Markup:
    """Nothing, when the parts are empty."""
    return tag("section", tag("h2", title), *parts) if any(parts) else Markup()


def aside(text: str) -> Markup:
    return tag("p", text, class_="dim")


def bullets(lines: Sequence[str]) -> Markup:
    return tag("ul", *(tag("li", line) for line in lines)) if lines else Markup()


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1, kind: str = "wide") -> Markup:
    """On a phone a `wide` one scrolls, and in one of `cards` each row stands alone, with the headings in it."""

    def row(name: str, cells: Sequence[str]) -> Markup:
        def cell(n: int) -> Markup:
            titled = {"data_title": headings[n]} if kind == "cards" else {}
            return tag(name, cells[n], **titled, **{"class_": "t"} if n < text_columns else {})

        return tag("tr", *map(cell, range(len(cells))))

    whole = tag("table", tag("thead", row("th", headings)), tag("tbody", *(row("td", cells) for cells in rows)))
    return tag("div", whole, class_=kind) if rows else Markup()


def _text(text: str) -> str:
    return escape(plain(text))
