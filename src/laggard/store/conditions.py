"""Conditions for WHERE: on a selection, and on times."""

from collections.abc import Iterable

from laggard.records.rows import TABLES
from laggard.records.selection import NAMES, Selection, stored_as
from laggard.records.shapes import BY_PAYLOAD, OUTPUT_EDGES, PAYLOAD_EDGES, PROMPT_EDGES, UNKNOWN, Shape
from laggard.records.summary import TimeRange

MAX_LISTED = 5000  # A query has room for only so many numbers.


def condition(selection: Selection, table: str = "requests") -> tuple[str, dict[str, object]]:
    """With its parameters. For `requests`, `running`, `verdicts`, and the rollups if `in_rollups`."""
    names = {name: value for name in NAMES if (value := getattr(selection, name))}
    parameters: dict[str, object] = {f"{name}s_chosen": stored_as(name, value) for name, value in names.items()}
    terms = [f"{name} IN {{{name}s_chosen:Array(String)}}" for name in names]
    if selection.shape and table == "verdicts":
        terms.append(_by_lengths(selection.shape))
    elif selection.shape:
        terms.append("prompt_bucket = {:d} AND output_bucket = {:d}".format(*selection.shape))
    for n, (name, value) in enumerate(selection.labels):
        term = f"labels[{{label{n}:String}}] IN {{values{n}:Array(String)}}"
        terms.append(f"(end_ns, id) IN (SELECT end_ns, id FROM requests WHERE {term})" if table == "verdicts" else term)
        parameters |= {f"label{n}": name, f"values{n}": stored_as("labels", value)}
    return " AND ".join(terms) or "1", parameters


def in_rollups(selection: Selection) -> bool:
    """They keep neither tenants nor labels, of which there may be any number."""
    return not selection.tenant and not selection.labels


def _by_lengths(shape: Shape) -> str:
    def bucket(column: str, low: int, edges: tuple[int, ...]) -> str:
        if low == UNKNOWN:
            return f"{column} IS NULL"
        return " AND ".join([f"{column} >= {low}", *[f"{column} < {edge}" for edge in edges if edge > low][:1]])

    if shape[1] == BY_PAYLOAD:
        return f"prompt_tokens IS NULL AND output_tokens IS NULL AND {bucket('request_bytes', shape[0], PAYLOAD_EDGES)}"
    terms = [bucket("prompt_tokens", shape[0], PROMPT_EDGES), bucket("output_tokens", shape[1], OUTPUT_EDGES)]
    if shape == (UNKNOWN, UNKNOWN):
        terms.append("request_bytes IS NULL")
    return " AND ".join(terms)


def within(table: str, time: TimeRange) -> str:
    return f"{TABLES[table].time} >= {time.start_ns:d} AND {TABLES[table].time} < {time.end_ns:d}"


def ended_between(time: TimeRange) -> str:
    """With both of the range's ends."""
    return f"end_ns BETWEEN {time.start_ns:d} AND {time.end_ns:d}"


def at_ends(ends_ns: Iterable[int]) -> list[str]:
    """Conditions that together choose the rows with these ends."""
    ends = sorted(set(ends_ns))
    return [f"end_ns IN {ends[first : first + MAX_LISTED]}" for first in range(0, len(ends), MAX_LISTED)]


def stretches(starts: Iterable[int], length: int, most: int = 200) -> list[tuple[int, int]]:
    """Covers the periods that begin at `starts`. With too many, the shortest gaps between them are covered too."""
    ordered = sorted(set(starts))
    gaps = [n for n in range(1, len(ordered)) if ordered[n] - ordered[n - 1] > length]
    cuts = sorted(sorted(gaps, key=lambda n: ordered[n - 1] - ordered[n])[: most - 1])
    edges = zip([0, *cuts], [*cuts, len(ordered)], strict=True)
    return [(ordered[first], ordered[stop - 1] + length) for first, stop in edges if ordered]


def evenly_spaced(column: str, starts: range, length: int) -> str:
    """Stretches of that length. The index gets a set of pieces that cover them, which is far quicker than many ORs."""
    piece = length // 4 + 1
    pieces = [n for first in starts for n in range(first // piece, (first + length) // piece + 1)]
    exactly = f"positiveModulo({column} - {starts.start:d}, {starts.step:d}) <= {length:d}"
    return f"indexHint(intDiv({column}, {piece:d}) IN {pieces}) AND {exactly}"


def within_any(column: str, spans: Iterable[tuple[int, int]], scale: int = 1) -> str:
    """A condition that the primary index can use."""
    terms = (f"{column} >= {first * scale:d} AND {column} < {below * scale:d}" for first, below in spans)
    return f"({' OR '.join(terms) or 0})"
