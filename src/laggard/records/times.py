"""Lengths of time in nanoseconds, and those on which several parts must agree."""

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
UNITS_NS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 10**6, "us": 10**3}

DESCRIBED_EVERY = 10 * SECOND  # A live process gets a row this often.
PROCESS_SILENT = DESCRIBED_EVERY * 5 // 2  # After this long without a row, a source counts as silent.
