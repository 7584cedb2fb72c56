"""What a terminal and a page both say of a tuning."""

from laggard.records.answers.replays import Tuning
from laggard.runtime.units import several


def room_sentence(found: Tuning) -> str:
    if found["declined"]:
        return ""
    if not (found["max_load"] or found["replicas"] or found["would_meet"]):
        return "Neither less load nor more replicas would meet them: the requests' own work takes too long."
    load = f"They hold up to {found['max_load']:g} times today's load. " if found["max_load"] else ""
    if not found["replicas"]:
        return load
    return f"{load}Today's load needs {several(found['replicas'], 'replica')}, and has {found['replicas_now']}."
