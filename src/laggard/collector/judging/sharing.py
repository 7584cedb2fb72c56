"""Shares out the replicas among the collectors of one server, which find each other by their notes in it.

While they do not all know of each other yet, a replica may have two judges or none. So each judges its share again,
from where all were last known to be, when the members change and once more when all agree on them.
"""

import threading
from hashlib import blake2b

import msgspec

from laggard.runtime.background import Repeating
from laggard.store import notes
from laggard.store.database import Database

PREFIX = "judge/"
NOTE_EVERY_S = 10
GONE_AFTER_S = 45
FORGOTTEN_AFTER_S = 3600


class _Note(msgspec.Struct):
    members: list[str]  # As this one saw them when it took its share.
    judged_until_s: int = 0  # Of that share.


class Sharing(Repeating):
    """Its own thread renews its note, since a pass over a long backlog may take longer than the others wait."""

    def __init__(self, database: Database, name: str) -> None:
        """A collector that comes back under its `name` takes its share again at once."""
        super().__init__("sharing", "other collectors may take this one's replicas")
        self._database, self._name = database, PREFIX + name
        self._members, self._others, self._agreed = list[str](), list[_Note](), True
        self._note, self._writing = "", threading.Lock()

    def has_changed(self) -> bool:
        """Looks who else is there. Whether the share must be judged again."""
        members, others = [self._name], []
        for name, value, age_s in [] if self._database.is_embedded else notes.starting_with(self._database, PREFIX):
            if age_s > FORGOTTEN_AFTER_S:
                notes.withdraw(self._database, name)
            elif age_s <= GONE_AFTER_S and name != self._name:
                members.append(name)
                others.append(msgspec.json.decode(value, type=_Note))
        members.sort()
        agreed = all(other.members == members for other in others)
        changed = members != self._members or (agreed and not self._agreed)
        self._members, self._others, self._agreed = members, others, agreed
        return changed

    def is_own(self, replica: str) -> bool:
        """By rendezvous hashing, so that a collector that comes or goes moves only its own share."""
        members = self._members
        return len(members) < 2 or self._name == max(
            members, key=lambda it: blake2b(f"{it} {replica}".encode()).digest()
        )

    def tell(self, judged_until_s: int, at_once: bool = False) -> None:
        self._note = msgspec.json.encode(_Note(self._members, judged_until_s)).decode()
        if at_once:
            self._work(last=False)

    def _work(self, last: bool) -> float:
        if not self._database.is_embedded and not last:
            with self._writing:
                notes.put(self._database, self._name, self._note)
        return NOTE_EVERY_S

    def others_until_s(self) -> list[int] | None:
        """How far each of the others has got. None until all agree on the shares."""
        return [other.judged_until_s for other in self._others] if self._agreed else None

    def leave(self) -> None:
        if not self._database.is_embedded:
            notes.withdraw(self._database, self._name)
