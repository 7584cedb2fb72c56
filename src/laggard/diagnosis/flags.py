"""The engine's flags as numbers, and which of two that limit one thing is in force."""

from collections.abc import Mapping

_TIGHTER = {"--max-num-seqs": "--max-num-active-seqs", "--max-num-batched-tokens": "--max-num-scheduled-tokens"}


def in_force(flag: str, settings: Mapping[str, str]) -> str:
    """The flag, or the one that overrides it with a lower value."""
    tighter = _TIGHTER.get(flag, flag)
    own, other = _number(settings.get(flag, "")), _number(settings.get(tighter, ""))
    return tighter if other is not None and (own is None or other < own) else flag


def limit(flag: str, settings: Mapping[str, str]) -> int | None:
    return _number(settings.get(in_force(flag, settings), ""))


def _number(value: str) -> int | None:
    return int(value) if value.isascii() and value.isdigit() and len(value) < 12 else None
