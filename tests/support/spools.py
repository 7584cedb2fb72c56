from unittest.mock import patch

from laggard.agent.spool import queue


def oldest_alone(spool):
    """The oldest batch as it was spooled, without the backlog that would be merged into it."""
    with patch.object(queue, "MAX_MERGED_BATCHES", 1):
        return spool.oldest()
