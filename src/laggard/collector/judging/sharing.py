"""Shares out the replicas among the collectors of one server, which find each other by their notes in it.

A replica may have two judges for a moment, which is harmless, since both write the same verdicts.
"""

import time
from hashlib import blake2b

import msgspec

from laggard.store import notes
from laggard.store.database import Database

PREFIX = "judge/"
NOTE_EVERY_S = 10
GONE_AFTER_S = 45
FORGOTTEN_AFTER_S = 3600


class _Note(msgspec.Struct):
    members: list[str]  # As this one saw them when it took its share.
    judged_until_s: int = 0  # Of that share.


class Sharing:
    def __init__(self, database: Database, name: str) -> None:
        """A collector that comes back under its `name` takes its share again at once."""
        self._database, self._name = database, PREFIX + name
        self._own, self._others = _Note([]), list[_Note]()
        self._noted_at = float("-inf")

    def has_changed(self) -> bool:
        """Looks who else is there. After a change, its share must be judged from where all were last known to be."""
        members, self._others = [self._name], []
        for name, value, age_s in [] if self._database.is_embedded else notes.starting_with(self._database, PREFIX):
            if age_s > FORGOTTEN_AFTER_S:
                notes.withdraw(self._database, name)
            elif age_s <= GONE_AFTER_S and name != self._name:
                members.append(name)
                self._others.append(msgspec.json.decode(value, type=_Note))
        if changed := sorted(members) != self._own.members:
            self._own, self._noted_at = _Note(sorted(members)), float("-inf")
        return changed

    def is_own(self, replica: str) -> bool:
        """By rendezvous hashing, so that a collector that comes or goes moves only its own share."""
        members = self._own.members
        return len(members) < 2 or self._name == max(
            members, key=lambda it: blake2b(f"{it} {replica}".encode()).digest()
        )

    def tell(self, judged_until_s: int, at_once: bool = False) -> None:
        self._own.judged_until_s = judged_until_s
        if not self._database.is_embedded and (at_once or time.monotonic() - self._noted_at >= NOTE_EVERY_S):
            notes.put(self._database, self._name, msgspec.json.encode(self._own).decode())
            self._noted_at = time.monotonic()

    def others_until_s(self) -> list[int] | None:
        """How far each of the others has got. None until all agree on the shares, since some replica may have none."""
        agree = all(other.members == self._own.members for other in self._others)
        return [other.judged_until_s for other in self._others] if agree else None

    def leave(self) -> None:
        if not self._database.is_embedded:
            notes.withdraw(self._database, self._name)
