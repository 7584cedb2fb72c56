"""What a request's chunks held, so that output that was held back can be told without its trace."""

from bisect import bisect_right
from collections.abc import Sequence

from laggard.records.rows import Request

OF_LONGEST_GAP = ("max_gap_tokens", "max_gap_steps")


def note_chunk_sizes(
    request: Request, chunk_ns: Sequence[int], chunk_tokens: Sequence[int], token_ns: Sequence[int] = ()
) -> None:
    """After `latency.note_chunks`. `token_ns` are the ends of the steps that gave it tokens, if all are known."""
    if not chunk_tokens or len(chunk_tokens) != len(chunk_ns):
        return
    request.first_chunk_tokens = chunk_tokens[0]
    if token_ns:
        request.first_chunk_steps = bisect_right(token_ns, chunk_ns[0])
    if request.max_gap_end_ns is not None and len(chunk_ns) > 1:
        last = chunk_ns.index(request.max_gap_end_ns, 1)
        request.max_gap_tokens = chunk_tokens[last]
        if token_ns:
            request.max_gap_steps = bisect_right(token_ns, chunk_ns[last]) - bisect_right(token_ns, chunk_ns[last - 1])
