"""How much of the time around a request its verdict needs."""

from laggard.records.times import MINUTE, SECOND

CONTEXT_NS = 10 * SECOND  # A backlog or a lagging rank may have begun before the request did.
MAX_LOOK_BACK_NS = 15 * MINUTE  # The earlier part of a longer request is unexplained.
