"""What Laggard records, and the arithmetic that every reader of it must share. Standard library only."""

from typing import Any

Json = dict[str, Any]
