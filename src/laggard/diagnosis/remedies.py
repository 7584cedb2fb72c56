"""Advice that offers several remedies, of which only some fit the engine and the traffic at hand."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from laggard.records.engines import EngineSettings
from laggard.runtime.units import capital

LONG_PROMPT = 1024  # Tokens. Shorter ones gain nothing from replicas of their own.
IF_ROOM = " if the KV cache has room"
LAST_RESORT = "add replicas"


class Facts(NamedTuple):
    settings: EngineSettings = EngineSettings({})
    longest_prompt: int | None = None  # Of the culprits.

    @property
    def may_be_long(self) -> bool:
        return self.longest_prompt is None or self.longest_prompt >= LONG_PROMPT

    def is_set(self, setting: str) -> bool:
        return (self.settings.value(setting) or "").lower() not in ("", "0", "false", "none", "null")


class Remedy(NamedTuple):
    words: str  # In lower case, with a {setting} for each flag.
    raises: str | None = None  # A setting.
    lowers: str | None = None
    fits: Callable[[Facts], bool] = lambda _: True


class Either(str):
    """As text, it has the remedies that fit when nothing is known."""

    remedies: Sequence[Remedy]

    def __new__(cls, *given: Remedy | str) -> "Either":
        remedies = [Remedy(each) if isinstance(each, str) else each for each in given]
        either = super().__new__(cls, capital(any_of([each.words for each in remedies if each.fits(Facts())])))
        either.remedies = remedies
        return either


def any_of(remedies: Sequence[str]) -> str:
    *others, last = remedies or [LAST_RESORT]
    return f"{', '.join(others)}, or {last}." if others else f"{last}."
