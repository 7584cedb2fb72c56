"""How every benchmark states a figure."""

import statistics
from collections.abc import Sequence


def spread(values: Sequence[float], form: str) -> str:
    """The median of the rounds, and their range. With 6 or more, that holds the true median 95 times in 100."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def against(met: bool, target: str) -> str:
    return f"{'met' if met else 'MISSED'}: {target}"
