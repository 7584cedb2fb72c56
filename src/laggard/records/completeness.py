"""How an answer says that it rests on incomplete data."""

from collections.abc import Sequence

from laggard.records import Json
from laggard.records.times import SECOND

LANDING_NS = 10 * SECOND  # A source that is no further behind than this is keeping up.
SILENT_S = 10
MAX_NAMED = 3
