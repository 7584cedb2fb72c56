"""Turns what other systems say into records, and joins what several of them saw. No I/O."""
