"""A selection as SQL."""

from laggard.records.selection import NAMES, Selection, stored_as
from laggard.records.shapes import BY_PAYLOAD, OUTPUT_EDGES, PAYLOAD_EDGES, PROMPT_EDGES, UNKNOWN, Shape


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
    return " AND ".join(terms + ["request_bytes IS NULL"] * (shape == (UNKNOWN, UNKNOWN)))
