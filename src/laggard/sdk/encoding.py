"""Events to a line of JSON."""

import sys

from laggard.records import wire


def line_of(pairs: list[wire.Pair]) -> bytes:
    """vLLM and SGLang have loaded msgspec, which writes JSON several times as fast. It is never imported here."""
    if encode := getattr(sys.modules.get("msgspec.json"), "encode", None):
        try:
            return bytes(encode(pairs)) + b"\n"
        except Exception:  # A NumPy scalar, or a subclass of str.
            pass
    return wire.line_of_pairs(pairs)
