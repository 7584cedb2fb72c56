"""Says what an answer lacks. Standard library only, like the text report."""

from collections.abc import Sequence

from laggard.records.answers.completeness import Behind, Lacking
from laggard.runtime.units import lasting, several

SILENT_S = 10
MAX_NAMED = 3


def lacking_sentences(found: Lacking) -> str:
    """Empty if nothing is known to be missing."""
    return " ".join(filter(None, (behind_sentence(found["behind"]), lost_sentence(found["dropped_requests"]))))


def behind_sentence(behind: Sequence[Behind]) -> str:
    return f"This is incomplete: {who_is_behind(behind)}." if behind else ""


def lost_sentence(requests: int | None) -> str:
    if not requests:
        return ""
    have = "is" if requests == 1 else "are"
    return f"{several(requests, 'request')} {have} missing because of dropped records, and may be the slowest."


def who_is_behind(behind: Sequence[Behind]) -> str:
    clauses = [_clause(source) for source in behind[:MAX_NAMED]]
    if more := len(behind[MAX_NAMED:]):
        clauses.append(f"{more:,} more {'is' if more == 1 else 'are'} behind")
    return ", and ".join(clauses)


def _clause(source: Behind) -> str:
    late = lasting(source["behind_s"] * 1e9)
    if source["source"] == "join":
        return f"the collector has yet to join some requests that ended up to {late} ago"
    if source["source"] == "spans":
        return f"the spans of the last {late} may not have arrived"
    if source["source"] == "proxy":
        return f"a proxy may still be forwarding answers that the engine finished up to {late} ago"
    on_host = f" on {source['host']}" if source["host"] and source["host"] != source["name"] else ""
    if source["replaced"]:
        return (
            f"an earlier agent {source['name']}{on_host} was killed {late} ago, and its data folder may hold requests"
        )
    if source["silent_s"] >= SILENT_S:
        return f"the agent {source['name']}{on_host} has sent nothing for {lasting(source['silent_s'] * 1e9)}"
    return f"the agent {source['name']}{on_host} is {late} behind"
